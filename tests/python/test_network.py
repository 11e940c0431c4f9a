"""Daemons with a secret, and with addresses of their own. Everything stays on loopback."""

import base64
import json
import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import torch
from conftest import EXECUTABLE, eventually

import afdlink

GROUP = afdlink.Group("g", 1, 1, 8, 8)


def write_secret(path):
    path.touch(mode=0o600)
    path.write_bytes(base64.b64encode(os.urandom(32)) + b"\n")
    return path


def two_free_ports(*hosts):
    """The first of two consecutive ports that are free on each host."""
    while True:
        with suppress(OSError, OverflowError), ExitStack() as stack:
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for host in hosts:
                for offset in (0, 1):
                    stack.enter_context(socket.create_server((host, port + offset)))
            return port


class Daemons(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.secret = write_secret(folder / "secret")
        port = self.start("scheduler", "scheduler", "--listen", "localhost:0", "--secret-file", self.secret)
        self.scheduler = "localhost:" + port.split(":")[-1]

    def start(self, name, *arguments):
        log = self.enter_context((self.folder / f"{name}.log").open("w"))
        command = [EXECUTABLE, *arguments, "--runtime-dir", self.folder]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True))
        self.callback(process.terminate)
        return process.stdout.readline().split()[-1]

    def server(self, name, *flags, secret=None):
        own = [
            "--node",
            name,
            "--socket",
            self.folder / name,
            "--secret-file",
            self.secret if secret is None else secret,
        ]
        return self.start(name, "server", "--scheduler", self.scheduler, "--transport", "tcp", *own, *flags)

    def tool(self, *arguments, secret=None):
        environment = os.environ | {"AFDLINK_SECRET_FILE": str(self.secret if secret is None else secret)}
        command = [EXECUTABLE, *arguments, "--scheduler", self.scheduler]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def nodes(self):
        return [node["name"] for node in json.loads(self.tool("status", "--json").stdout)["nodes"]]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def pair(self, first, second):
        """Returns a function that makes one exchange between those two sockets, and checks it."""
        attention = self.enter_context(afdlink.Attention(GROUP, 0, first))
        ffn = self.enter_context(afdlink.Ffn(GROUP, 0, second, timeout=30))

        def exchange():
            x = torch.rand(8)
            handle = attention.send([x])
            batch = ffn.receive()
            ffn.respond(batch, batch.tensors)
            assert torch.equal(attention.wait(handle)[0][0], x)

        return exchange


@pytest.fixture
def daemons(tmp_path):
    with Daemons(tmp_path) as running:
        yield running


def test_strangers_are_refused_and_logged_sparingly_and_disturb_nothing(daemons, tmp_path):
    started = time.monotonic()
    port = two_free_ports("127.0.2.1")
    exchange = daemons.pair(daemons.server("a", "--host", "127.0.2.1", "--port", str(port)), daemons.server("b"))
    exchange()

    wrong = write_secret(tmp_path / "wrong-secret")
    for secret, cause in [(wrong, "do not have the same secret"), ("", "only one end has")]:
        refused = daemons.tool("status", secret=secret)
        assert (refused.returncode, cause in refused.stderr) == (1, True)
        eventually(lambda cause=cause: cause in daemons.log("scheduler"))
    daemons.server("wrong", secret=wrong)
    daemons.server("none", secret="")
    for attempt in range(300):  # More than may wait at once.
        for target in (port + 1, port):
            stranger = daemons.enter_context(socket.create_connection(("127.0.2.1", target), timeout=30))
            if attempt % 10 == 0:
                stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
                with suppress(ConnectionResetError):
                    while stranger.recv(4096):  # Until it hangs up.
                        pass
        exchange()

    assert daemons.nodes() == ["a", "b"]
    eventually(lambda: "do not have the same secret" in daemons.log("wrong"))
    eventually(lambda: "only one end has a secret" in daemons.log("none"))
    assert "on the data port: its token" in daemons.log("a")
    assert "is down" not in daemons.log("a") + daemons.log("b")
    for name, ports in [("scheduler", 1), ("a", 2)]:
        assert 0 < daemons.log(name).count("refused") <= ports * (11 + (time.monotonic() - started) / 5)
    said = [daemons.log(name) for name in ("scheduler", "a", "b", "wrong")]
    said += [daemons.tool("status", *flags).stdout for flags in ([], ["--json"])]
    assert daemons.secret.read_text().strip() not in "".join(said)


def forward(stack, outside, inside):
    """Stands in for address translation, and returns the list of connections that it has passed on."""
    listener = stack.enter_context(socket.create_server(outside))
    stack.callback(listener.shutdown, socket.SHUT_RDWR)
    passed = []

    def copy(source, target):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                target.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                passed.append(ends := (listener.accept()[0], socket.create_connection(inside)))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=copy, args=pair, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return passed


def test_nodes_are_reached_at_other_addresses_than_they_bind(daemons):
    sockets, passed = [], []
    for name, inside, outside, used in [("a", "127.0.2.1", "127.0.3.1", 1), ("b", "127.0.2.2", "127.0.3.2", 0)]:
        port = two_free_ports(inside, outside)
        passed.append(forward(daemons, (outside, port + used), (inside, port + used)))  # a dials, and b connects data.
        sockets.append(daemons.server(name, "--host", inside, "--advertise", outside, "--port", str(port)))
    daemons.pair(*sockets)()
    assert all(passed)


def test_doctor_measures_each_pair_and_names_a_node_that_cannot_be_reached(daemons):
    daemons.server("a")
    daemons.server("b", "--host", "::1")
    eventually(lambda: len(daemons.nodes()) == 2)
    report = json.loads(daemons.tool("doctor", "--json").stdout)
    assert [(path["from"], path["to"], path["failure"]) for path in report["paths"]] == [("a", "b", ""), ("b", "a", "")]
    assert all(path["round_trip_us"] > 0 and path["bytes_per_s"] > 0 for path in report["paths"])
    assert all(finding["remedy"] for finding in report["findings"] if finding["level"] != "ok")

    daemons.server("c", "--host", "127.0.2.3", "--advertise", "127.0.3.3")
    eventually(lambda: len(daemons.nodes()) == 3)
    done = daemons.tool("doctor")
    assert done.returncode == 1
    assert "a to c on 127.0.0.1:" in done.stdout
    assert "--advertise" in done.stdout
    assert done.stdout.count("FAILED") == 4
