"""The connector inside the real vLLM and afd-plugin. These tests exist only where both are installed."""

import json
import os
import subprocess
import sys
import tomllib
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
from conftest import DEVICE, ROOT

import afdlink

MISSING = [package for package in ("vllm", "afd_plugin") if find_spec(package) is None]
__test__ = not MISSING
if MISSING:
    warnings.warn(f"test_vllm.py is not collected: it needs {' and '.join(MISSING)}; see docs/vllm.md", stacklevel=1)


@pytest.fixture
def environment(tmp_path):
    """With the entry point that an installed afdlink has and a build tree lacks, and with no traffic off loopback."""
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    info = tmp_path / "afdlink-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: afdlink\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\nafdlink = {entries['afdlink']}\n")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(afdlink.__file__).parents[1])]),
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_USE_V2_MODEL_RUNNER": "0",
        "HF_HUB_OFFLINE": "1",
    }


@pytest.mark.parametrize(
    "scenario",
    [
        {"attention": 3, "ffn": 2, "device": "cpu", "gate": False, "compile": False},
        {"attention": 2, "ffn": 1, "device": DEVICE, "gate": True, "compile": False},
        {"attention": 1, "ffn": 1, "device": "cpu", "gate": True, "compile": True},
    ],
    ids=["3x2", "2x1_on_a_device_with_logits", "1x1_compiled"],
)
def test_the_plugins_runners_serve_through_the_connector(scenario, environment, tmp_path):
    with afdlink.local_cluster(nodes=2) as cluster:
        scenario = scenario | {"sockets": list(map(str, cluster.sockets)), "folder": str(tmp_path)}
        command = [sys.executable, Path(__file__).with_name("vllm_workers.py"), json.dumps(scenario)]
        for _ in range(2 if scenario["compile"] else 1):  # The second start takes the graph from vLLM's cache.
            subprocess.run(command, env=environment, check=True, timeout=600)
            passed = [path.unlink() for path in tmp_path.glob("*.passed")]
            assert len(passed) == scenario["attention"] + scenario["ffn"]


def test_every_moe_activation_of_vllm_is_accepted():
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    for member in MoEActivation:
        group = afdlink.Group("g", 1, 1, 8, 8, moe=afdlink.Moe(experts=2, topk=1, activation=member))
        assert group.moe.activation == member.value
