"""The package's contents, and what the daemons tell systemd. tests/package runs them under a real one."""

import ctypes
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import EXECUTABLE

BUILD = EXECUTABLE.resolve().parents[1]
COMMANDS = {"scheduler", "server", "up", "demo", "status", "trace", "bench", "drain", "doctor", "check-config"}
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    run("dpkg-deb", "--raw-extract", *folder.glob("*.deb"), folder / "root")
    return folder / "root"


def test_package_has_the_library_and_needs_no_gpu_runtime(package):
    assert all((package / "usr" / path).exists() for path in ["lib/libafdlink.so.1", "include/afdlink/afdlink.h"])
    depends = re.search("^Depends: (.*)", (package / "DEBIAN/control").read_text(), re.MULTILINE)[1]
    assert "libsystemd0" in depends
    assert not re.search("hip|cuda|ucx", depends)


@pytest.mark.parametrize("name", ["afdlink-scheduler.service", "afdlink-server.service"])
def test_systemd_accepts_the_unit_and_finds_it_tight(package, tmp_path, name):
    # It checks that the executable is there, and the package is not installed.
    unit = tmp_path / name
    unit.write_text((package / "usr/lib/systemd/system" / name).read_text().replace("=/usr/", f"={package}/usr/"))
    assert run("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", unit) == ""
    report = run("systemd-analyze", "security", "--offline=yes", unit)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 2.5


def test_manual_has_every_command_with_its_flags(package):
    page = run("zcat", package / "usr/share/man/man1/afdlink.1.gz").replace("\\-", "-")
    assert set(re.findall(r"^\.SS afdlink (\S+)", page, re.MULTILINE)) == COMMANDS
    assert "--gid-index" in page


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("", COMMANDS | {"--help", "--version"}),
        ("server --so", {"--socket"}),
        ("server --transport ", {"auto", "verbs", "ucx", "tcp"}),
        ("server --config ", set()),
    ],
)
def test_completion_offers_commands_flags_and_choices(package, line, choices):
    script = """
        . "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _afdlink "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"
    """
    completion = package / "usr/share/bash-completion/completions/afdlink"
    assert set(run("bash", "-c", script, completion, package / "usr/bin/afdlink", *line.split(" ")).split()) == choices


def test_watchdog_is_fed_by_a_poller_that_sleeps_and_not_by_one_that_hangs(tmp_path):
    def trace(request, thread):
        assert ctypes.CDLL(None).ptrace(request, thread, None, None) == 0

    def until(start):
        """A bounded number of notices, so that the wrong ones do not keep it waiting for ever."""
        assert any(manager.recv(4096).startswith(start) for _ in range(500))

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, socket.socket() as no_scheduler:
        manager.bind(f"{tmp_path}/notify")
        manager.settimeout(60)
        no_scheduler.bind(("127.0.0.1", 0))
        command = [EXECUTABLE, "server", "--transport=tcp", f"--runtime-dir={tmp_path}"]
        command.append(f"--scheduler=127.0.0.1:{no_scheduler.getsockname()[1]}")
        environment = os.environ | {"NOTIFY_SOCKET": f"{tmp_path}/notify", "WATCHDOG_USEC": "400000"}
        with subprocess.Popen(command, env=environment) as server:
            try:
                assert manager.recv(4096).startswith(b"READY=1")
                for _ in range(3):
                    until(b"WATCHDOG=1")
                threads = Path(f"/proc/{server.pid}/task").iterdir()
                (poller,) = [int(one.name) for one in threads if (one / "comm").read_text() == "afdlink-poller\n"]
                trace(PTRACE_SEIZE, poller)
                trace(PTRACE_INTERRUPT, poller)
                os.waitpid(poller, WAIT_FOR_THREADS)
                try:
                    # In a row, which outlasts a pulse from before the stop.
                    stalled = b"STATUS=poller 0 has stalled"
                    assert any(all(manager.recv(4096) == stalled for _ in range(5)) for _ in range(100))
                finally:
                    trace(PTRACE_DETACH, poller)
                until(b"WATCHDOG=1")
                server.terminate()
                until(b"STOPPING=1")
            finally:
                server.terminate()
