import os
import re
import time
from pathlib import Path

import pytest

import afdlink

ROOT = Path(__file__).parents[2]
EXECUTABLE = Path(afdlink.__file__).parent / "bin" / "afdlink"
DEVICE = os.environ.get("AFDLINK_TEST_DEVICE", "emulated32")


@pytest.fixture(scope="session", params=[1, 2], ids=["one_node", "two_nodes"])
def cluster(request):
    with afdlink.local_cluster(nodes=request.param) as running:
        yield running


@pytest.fixture
def name(request):
    """A group name that no other test uses."""
    return re.sub(r"\W", "_", request.node.name)[-100:]


def readme_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        os.sched_yield()
    return result


def pytest_sessionfinish(session):
    """Nothing here has a reason to be skipped, so a skip fails the run."""
    if session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
