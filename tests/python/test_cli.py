import json
import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from conftest import EXECUTABLE, eventually

import afdlink

CPUS = sorted(os.sched_getaffinity(0))


def run(*arguments, **options):
    return subprocess.run([EXECUTABLE, *arguments], capture_output=True, text=True, timeout=300, **options)


def status(scheduler):
    return json.loads(run("status", "--json", "--scheduler", scheduler).stdout)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.fixture
def start(tmp_path):
    """Starts a daemon, and returns it with the address that it listens on."""
    with ExitStack() as stack:

        def start_daemon(*arguments):
            command = [EXECUTABLE, *arguments, "--runtime-dir", tmp_path]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            return process, process.stdout.readline().split()[-1]

        yield start_daemon


def test_default_demo_checks_every_result_and_leaves_nothing(tmp_path):
    done = run("demo", "--json", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["exchanges"], report["wrong"]) == (2 * 61 * 3, 0)
    assert 0 < report["link_bytes"] < report["expert_bytes"] / 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("victim", ["ctrl_c", "rank", "server"])
def test_demo_that_is_cut_short_fails_and_leaves_nothing(tmp_path, victim):
    command = [EXECUTABLE, "demo", "--layers", "10000"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, process_group=0) as demo:
        processes = eventually(lambda: len(found := children(demo.pid)) == 7 and found)
        if victim == "ctrl_c":
            os.killpg(demo.pid, signal.SIGINT)
        else:
            os.kill(processes[-1 if victim == "rank" else 1], signal.SIGKILL)
        assert "afdlink: " in demo.communicate(timeout=60)[1]
    assert demo.returncode == 1
    assert [pid for pid in processes if Path(f"/proc/{pid}").exists()] == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_daemons_keep_to_disjoint_cores_in_either_order(start, scheduler_first):
    probe, address = start("scheduler", "--listen", "127.0.0.1:0")
    probe.terminate()
    probe.wait()
    commands = [("scheduler", "--listen", address), ("server", "--scheduler", address)]
    processes = [start(*command)[0] for command in (commands if scheduler_first else commands[::-1])]
    first, second = (
        set().union(*(os.sched_getaffinity(int(task.name)) for task in Path(f"/proc/{p.pid}/task").iterdir()))
        for p in processes
    )
    assert not first & second
    cluster = eventually(lambda: (found := status(address))["nodes"] and found)
    assert cluster["scheduler_cpus"] != cluster["nodes"][0]["cpus"] != ""


def test_overlapping_cpus_are_refused_with_both_owners(start, tmp_path):
    scheduler, address = start("scheduler", "--listen", "127.0.0.1:0", "--cpus", str(CPUS[0]))
    refused = run("server", "--scheduler", address, "--node", "n", "--cpus", str(CPUS[0]), "--runtime-dir", tmp_path)
    assert refused.returncode == 1
    assert "server n (pid" in refused.stderr
    assert f"scheduler (pid {scheduler.pid})" in refused.stderr


def test_second_server_for_a_node_is_refused(start, tmp_path):
    _, address = start("scheduler", "--listen", "127.0.0.1:0")
    start("server", "--scheduler", address)
    eventually(lambda: status(address)["nodes"])
    refused = run("server", "--scheduler", address, "--socket", tmp_path / "other", "--runtime-dir", tmp_path)
    assert refused.returncode == 1
    assert "already has a server" in refused.stderr


def test_status_shows_nodes_links_and_ranks():
    group = afdlink.Group('a "quoted" {group}', 2, 1, 8, 8)
    with (
        afdlink.local_cluster(nodes=2) as cluster,
        afdlink.Attention(group, 1, cluster.sockets[0]),
        afdlink.Ffn(group, 0, cluster.sockets[1]),
    ):

        def links():
            return [[link["node"] for link in node["links"]] for node in status(cluster.scheduler)["nodes"]]

        eventually(lambda: links() == [["node1"], ["node0"]])
        text = run("status", "--scheduler", cluster.scheduler).stdout
    assert 'group a "quoted" {group}\n  attention  0 vacant, 1 on node0\n  ffn        0 on node1\n' in text
    assert not Path(cluster.sockets[0]).parent.exists()
    gone = run("status", "--scheduler", cluster.scheduler)
    assert (gone.returncode, cluster.scheduler in gone.stderr) == (1, True)


def test_drain_waits_for_open_requests_spares_last_replicas_and_can_be_undone():
    group = afdlink.Group("g", 1, 2, 4, 8, dtype="float32", moe=afdlink.Moe(2, 1, placement=[[0, 1], [0]]))
    with (
        afdlink.local_cluster(nodes=2) as cluster,
        afdlink.Attention(group, 0, cluster.sockets[0]) as attention,
        afdlink.Ffn(group, 0, cluster.sockets[0]) as stays,
        afdlink.Ffn(group, 1, cluster.sockets[1]) as leaves,
    ):

        def drain(*flags):
            return run("drain", "--scheduler", cluster.scheduler, *flags)

        def dispatch():
            return attention.dispatch(torch.ones(8, 4), torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1))

        def serve(ffn):
            batch = ffn.receive(timeout=60)
            ffn.respond(batch, batch.tokens)
            return len(batch.tokens)

        def shared_again():
            handle = dispatch()
            shared = serve(stays) == 4 and serve(leaves) == 4
            attention.cancel(handle)
            return shared

        attention.wait_ready()
        refused = drain("--group", "g", "--rank", "0")
        assert (refused.returncode, "last replica of expert 1" in refused.stderr) == (1, True)

        dispatch()
        waiting = drain("--node", "node1", "--timeout", "0.5")
        assert (waiting.returncode, "attention 0 may still wait on ffn 1" in waiting.stderr) == (1, True)
        assert (serve(stays), serve(leaves), attention.combine().sum()) == (4, 4, 32)
        done = drain("--node", "node1", "--json")
        assert json.loads(done.stdout) == [{"group": "g", "rank": 1, "node": "node1", "drained": True}]
        assert "1 on node1 (drained)" in run("status", "--scheduler", cluster.scheduler).stdout

        dispatch()
        assert (serve(stays), attention.combine().sum(), leaves.pending()) == (8, 32, [])
        assert drain("--group", "g", "--rank", "1", "--undo").returncode == 0
        eventually(shared_again)


def test_up_restarts_a_killed_server_under_live_ranks():
    group = afdlink.Group("g", 1, 1, 8, 8)
    with (
        afdlink.local_cluster(nodes=2) as cluster,
        afdlink.Attention(group, 0, cluster.sockets[0]) as attention,
        afdlink.Ffn(group, 0, cluster.sockets[1], timeout=60) as ffn,
    ):
        killed = status(cluster.scheduler)["nodes"][1]["pid"]
        os.kill(killed, signal.SIGKILL)
        handle = attention.send([torch.tensor(7)])
        batch = ffn.receive()
        ffn.respond(batch, batch.tensors)
        assert attention.wait(handle) == {0: [7]}
        assert status(cluster.scheduler)["nodes"][1]["pid"] != killed


def test_private_cluster_ends_when_nothing_reads_its_output():
    with subprocess.Popen([EXECUTABLE, "up", "--private", "--json"], stdout=subprocess.PIPE) as up:
        socket = Path(json.loads(up.stdout.readline())["sockets"][0])
        assert socket.exists()
        up.stdout.close()
        assert up.wait(timeout=60) == 0
    assert not socket.parent.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Subcommands"),
        (["serve"], "serve"),
        (["demo", "--ffn", "65"], "from 1 to 64"),
        (["demo", "--nodes", "0"], "nodes is 0"),
        (["demo", "--transport", "pigeon"], "pigeon"),
        (["scheduler", "--listen", "0.0.0.0:7447"], "head -c 32 /dev/urandom"),
        (["scheduler", "--listen", "::1:7447"], "[IPV6]:PORT"),
        (["server", "--host", "::"], "--secret-file"),
        (["server", "--advertise", "192.0.2.1"], "--secret-file"),
        (["server", "--secret-file", "/nonexistent"], "head -c 32 /dev/urandom"),
        (["server", "--transport", "verbs", "--service-level", "16"], "--service-level"),
        (["drain", "--group", "g"], "--rank"),
        (["server", "--node", "a\nb"], "control character"),
    ],
)
def test_wrong_usage_exits_with_2_and_names_the_cause(arguments, cause):
    done = run(*arguments)
    assert done.returncode == 2
    assert cause in done.stderr


def test_executable_has_no_pause_instruction():
    listing = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", EXECUTABLE], text=True)
    assert "\tcall" in listing
    assert "\tpause" not in listing
