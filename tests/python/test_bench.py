import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import EXECUTABLE, eventually

import afdlink

SMALL = ["--hidden", "256", "--tokens", "1,16", "--seconds", "0.01"]


def bench(*arguments, **options):
    return subprocess.run([EXECUTABLE, "bench", *arguments], capture_output=True, text=True, timeout=300, **options)


def results(*arguments, **options):
    done = bench(*SMALL, "--json", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["results"]


@pytest.fixture(scope="module")
def sockets():
    with afdlink.local_cluster(nodes=2, transport="tcp") as cluster:
        yield cluster.sockets


def test_sweep_reports_each_size_of_both_exchanges_and_leaves_nothing(tmp_path):
    rows = results("--nodes", "2", "--transport", "tcp", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert [(row["exchange"], row["tokens"]) for row in rows] == [(e, t) for e in ("dense", "routed") for t in (1, 16)]
    for row in rows:
        assert row["round_trips"] > 0
        assert 0 < row["p50_us"] <= row["p99_us"]
        assert row["result_bytes"] == row["tokens"] * 256 * 2
        assert row["link_bytes"] == pytest.approx(row["request_bytes"] + row["result_bytes"], rel=0.4)
    assert list(tmp_path.iterdir()) == []


def test_table_has_a_row_for_each_size_and_one_node_uses_no_link():
    done = bench(*SMALL, "--exchange", "routed", "--attention", "3", "--ffn", "2")
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith(("routed", "dense"))]
    assert [(row[0], row[1], row[-1]) for row in rows] == [("routed", "1", "0"), ("routed", "16", "0")]


@pytest.mark.parametrize("wire", ["none", "fp8_e4m3_ue8m0", "fp8_e4m3fnuz", "int8", "mxfp8", "mxfp4", "nvfp4"])
def test_each_wire_passes_its_check_on_a_running_cluster(sockets, name, wire):
    rows = results("--exchange", "routed", "--wire", wire, "--ffn", "2", "--group", name, "--socket", *sockets)
    assert [row["link_bytes"] > 0 for row in rows] == [True, True]


def test_reduce_sends_fewer_bytes(sockets, name):
    flags = ["--exchange", "routed", "--ffn", "4", "--socket", *sockets]
    plain = results(*flags, "--group", name)[-1]
    reduced = results(*flags, "--group", f"{name}_reduced", "--reduce")[-1]
    assert reduced["link_bytes"] < plain["link_bytes"] / 2


def test_the_roles_run_apart_and_the_ffn_side_ends_with_the_other(sockets, name):
    flags = ["--attention", "2", "--ffn", "2", "--group", name]
    command = [EXECUTABLE, "bench", *SMALL, *flags, "--role", "ffn"]
    with subprocess.Popen(command, env=os.environ | {"AFDLINK_SOCKET": str(sockets[1])}) as ffn:
        try:
            assert len(results(*flags, "--role", "attention", "--socket", sockets[0])) == 4
            assert ffn.wait(60) == 0
        finally:
            ffn.terminate()


def test_a_wrong_result_fails_the_run(sockets, name):
    group = afdlink.Group(name, 1, 1, 256, 16, stages=1, moe=afdlink.Moe(256, 8, "fp8_e4m3"))
    command = [EXECUTABLE, "bench", *SMALL, "--group", name, "--role", "attention", "--socket", sockets[0]]
    with afdlink.Ffn(group, 0, sockets[1]) as ffn, subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        batch = ffn.receive(timeout=60)
        [request] = batch.tensors[0]
        ffn.respond(batch, {0: [request, request + 1]})
        assert "wrong result for 1 tokens" in run.communicate(timeout=60)[1]
    assert run.returncode == 1


def test_ctrl_c_leaves_nothing(tmp_path):
    command = [EXECUTABLE, "bench", *SMALL[:4], "--seconds", "600", "--nodes", "2"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, process_group=0) as run:
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children")
        processes = eventually(lambda: len(found := children.read_text().split()) == 5 and found)
        os.killpg(run.pid, signal.SIGINT)
        assert "interrupted" in run.communicate(timeout=60)[1]
    assert run.returncode == 1
    assert [pid for pid in processes if Path(f"/proc/{pid}").exists()] == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--tokens", "8,0"], 2, "a size in --tokens"),
        (["--tokens", ",".join(["1"] * 65)], 2, "the number of sizes"),
        (["--wire", "fp7"], 2, "fp7"),
        (["--ffn", "65"], 2, "ffn_ranks"),
        (["--nodes", "0", "--reduce"], 2, "the number of nodes"),
        (["--socket", "a.sock", "--nodes", "2"], 2, "for a private cluster"),
        (["--socket", "a.sock", "a.sock"], 2, "twice"),
        (["--socket", "a.sock", "b.sock", "--role", "ffn"], 2, "one --socket"),
        (["--socket", "a.sock"], 1, "a.sock"),
    ],
)
def test_bad_flags_are_named(tmp_path, arguments, status, message):
    done = bench(*arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
