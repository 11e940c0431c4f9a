import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ._errors import InvalidArgument, Unavailable

EXECUTABLE = Path(__file__).parent / "bin" / "afdlink"


@dataclass(frozen=True)
class Cluster:
    scheduler: str
    """HOST:PORT, for `afdlink status --scheduler`."""
    sockets: list[str]
    """One per node."""


@contextmanager
def local_cluster(nodes: int = 1, transport: str = "tcp") -> Iterator[Cluster]:
    """Runs a scheduler and `nodes` servers on this machine, for tests and examples. They end with this process too."""
    command = [str(EXECUTABLE), "up", "--private", "--json", "--log-level=error"]
    command += [f"--nodes={nodes}", f"--transport={transport}"]
    # In a process group of its own, so that Ctrl-C in a notebook or a REPL leaves it running.
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            assert process.stdout is not None
            line = process.stdout.readline()
            if not line:
                error = InvalidArgument if process.wait() == 2 else Unavailable
                raise error(f"cannot start {nodes} nodes over {transport}; the reason is on standard error")
            yield Cluster(**json.loads(line))
        finally:
            process.terminate()
