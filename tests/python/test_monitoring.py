"""The verdict, the metrics and the trace, on three real servers. Everything stays on loopback."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, pairwise

import pytest
import torch
from conftest import EXECUTABLE, eventually
from test_network import Daemons, two_free_ports

import afdlink

AWKWARD = 'a "quoted" \\ {group}, ü'
WORK = 0.005  # Seconds that each rank spends on an exchange,
PLANTED = 0.05  # and that a straggler adds.


class Relay:
    """Passes connections on, and holds whatever they carry for `delay` seconds."""

    def __init__(self, stack, outside, inside):
        self.delay = 0
        self.passed = []
        listener = stack.enter_context(socket.create_server(outside))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self.accept, args=(listener, inside), daemon=True).start()

    def accept(self, listener, inside):
        with suppress(OSError):
            while True:
                ends = (listener.accept()[0], socket.create_connection(inside))
                self.passed.append(ends[0])
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.copy, args=pair, daemon=True).start()

    def copy(self, source, target):
        with suppress(OSError), source:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                time.sleep(self.delay)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


class Site(Daemons):
    """FFN ranks go on nodes a and b, whose links pass through a relay each, and attention ranks on c."""

    def start_servers(self):
        self.sockets, self.links = {}, {}
        for number, node in enumerate("ab", 1):
            inside, outside = f"127.0.2.{number}", f"127.0.3.{number}"
            port = two_free_ports(inside, outside)
            _, self.links[node] = (Relay(self, (outside, one), (inside, one)) for one in (port, port + 1))
            flags = ["--host", inside, "--advertise", outside, "--port", str(port), "--metrics", "127.0.0.1:0"]
            self.sockets[node] = self.server(node, *flags)
        self.sockets["c"] = self.server("c", "--metrics", "127.0.0.1:0")

    def metrics_address(self, node):
        return re.search(r"metrics are at http://(.*)/metrics", self.log(node))[1]

    def metrics(self, node):
        return get(self.metrics_address(node), "/metrics")

    def status(self, group):
        """The readings of that group's attention ranks, and its verdict."""
        status = json.loads(self.tool("status", "--json").stdout)
        ranks = [rank for node in status["readings"] for rank in node["ranks"]]
        senders = [rank for rank in ranks if (rank["group"], rank["role"]) == (group.name, "attention")]
        return senders, next(verdict for verdict in status["verdicts"] if verdict["group"] == group.name)

    @contextmanager
    def ranks(self, group):
        with ExitStack() as stack:
            attention = [stack.enter_context(afdlink.Attention(group, rank, self.sockets["c"])) for rank in (0, 1)]
            ffn = [stack.enter_context(afdlink.Ffn(group, rank, self.sockets[node])) for rank, node in enumerate("ab")]
            for rank in attention + ffn:
                rank.wait_ready(timeout=60)
            yield attention, ffn

    @contextmanager
    def load(self, group, lockstep=False, slow=None):
        stopped = threading.Event()

        def work(who):
            time.sleep(WORK + PLANTED * (who == slow))

        def attend(attention, rank):
            for step in count():
                stage = step % group.stages
                if step >= group.stages:
                    attention.combine(stage=stage)
                work(f"attention {rank}")
                dispatch(attention, stage)

        def serve(ffn, rank):
            for step in count():
                batch = ffn.receive(stage=step % group.stages if lockstep else None)
                work(f"ffn {rank}")
                ffn.respond(batch, batch.tokens)

        def until_closed(loop, *arguments):
            try:
                loop(*arguments)
            except afdlink.Error:
                if not stopped.is_set():
                    raise

        with ThreadPoolExecutor(4) as pool, self.ranks(group) as roles:
            self.links["b"].delay = PLANTED / 2 * (slow == "link")
            runs = [
                pool.submit(until_closed, loop, one, rank)
                for loop, ranks in zip((attend, serve), roles, strict=True)
                for rank, one in enumerate(ranks)
            ]
            try:
                yield
            finally:
                stopped.set()
                self.links["b"].delay = 0
        for run in runs:
            run.result()


def spec(name, stages=2):
    return afdlink.Group(name, 2, 2, 8, 4, stages=stages, dtype="float32", moe=afdlink.Moe(experts=4, topk=2))


def dispatch(attention, stage=0):
    """Expert 0 gets three tokens, expert 2 two, and expert 3 one."""
    ids = torch.tensor([[0, 2], [0, 2], [0, 3]])
    return attention.dispatch(torch.ones(3, 8), ids, torch.ones(3, 2), stage=stage, layer=7)


def exchange(attention, ffn):
    handle = dispatch(attention)
    for one in ffn:
        batch = one.receive(timeout=60)
        one.respond(batch, batch.tokens)
    attention.combine(handle)


def get(address, path):
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def values(text, name):
    """By the value of each series' last label."""
    return {label: float(value) for label, value in re.findall(rf'^{name}(?:.*="(\w*)"}})? (\S+)$', text, re.MULTILINE)}


def named(verdict):
    return [(one["cause"], one["text"].split(":")[0]) for one in verdict["stragglers"]]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as running:
        running.start_servers()
        yield running


@pytest.mark.parametrize("lockstep", [False, True], ids=["on_arrival", "lockstep"])
@pytest.mark.parametrize(
    ("slow", "expected"),
    [
        ("ffn 1", [("compute", "ffn 1 on b")]),
        ("attention 0", [("own", "attention 0 on c")]),
        ("link", [("wire", "the link between b and c")]),
        (None, []),
    ],
    ids=["ffn", "attention", "link", "nobody"],
)
def test_verdict_names_the_planted_delay(site, name, lockstep, slow, expected):
    group = spec(name)

    def verdict_on_enough_samples():
        senders, verdict = site.status(group)
        return len(senders) == 2 and min(rank["samples"] for rank in senders) >= 20 and verdict

    with site.load(group, lockstep, slow):
        verdict = eventually(verdict_on_enough_samples)
        text = site.tool("status").stdout
    assert (verdict["measured"], named(verdict)) == (True, expected), text
    assert f"verdict: {expected[0][1] if expected else 'nobody stands out'}" in text


def test_status_shows_who_waits_on_whom_and_who_is_stuck(site, name):
    group = spec(name)

    def sees(*words):
        return eventually(lambda: all(word in site.tool("status").stdout for word in words))

    with site.ranks(group) as (attention, ffn):
        sees("too few exchanges")
        dispatch(attention[1], stage=1)
        sees("  ffn 0-1 for ", "verdict: attention 0 on c: has sent nothing")
        batch = ffn[0].receive()
        ffn[0].respond(batch, batch.tokens)
        sees("  ffn 1 for ", "verdict: ffn 1 on b: has not taken a request")
        batch = ffn[1].receive()
        sees("verdict: ffn 1 on b: has taken a request and not answered")
        senders, _ = site.status(group)
        waits = [[(wait["stage"], wait["layer"], wait["awaited"]) for wait in rank["waits"]] for rank in senders]
        assert waits == [[], [(1, 7, [1])]]
        ffn[1].respond(batch, batch.tokens)
        eventually(lambda: not site.status(group)[0][1]["waits"])


def test_nobody_waits_on_a_rank_whose_reduce_group_has_answered_for_it(site, name):
    moe = afdlink.Moe(experts=4, topk=2, reduce_groups=[[0, 1]])
    group = afdlink.Group(name, 1, 2, 8, 4, dtype="float32", moe=moe)

    def serve(ffn):
        batch = ffn.receive(timeout=60)
        ffn.respond(batch, batch.tokens)

    def sums():
        return sum(values(site.metrics("a"), "afdlink_reduce_sums_total").values())

    with ExitStack() as stack:
        attention = stack.enter_context(afdlink.Attention(group, 0, site.sockets["c"]))
        ffn = [stack.enter_context(afdlink.Ffn(group, rank, site.sockets["a"])) for rank in (0, 1)]
        pool = stack.enter_context(ThreadPoolExecutor(2))
        attention.wait_ready()

        def summed():
            before, handle = sums(), dispatch(attention)
            eventually(lambda: [wait["awaited"] for wait in site.status(group)[0][0]["waits"]] == [[0, 1]])
            list(pool.map(serve, ffn))
            eventually(lambda: not site.status(group)[0][0]["waits"])
            attention.combine(handle)
            return sums() > before

        eventually(summed)


def test_status_repeats_until_interrupted_and_outlasts_a_frozen_server():
    with afdlink.local_cluster() as cluster, afdlink.Attention(spec("g"), 0, cluster.sockets[0]):
        command = [EXECUTABLE, "status", "--watch", "--json", "--scheduler", cluster.scheduler]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watch, ExitStack() as stack:
            stack.callback(watch.send_signal, signal.SIGINT)
            first = json.loads(watch.stdout.readline())
            assert [len(node["ranks"]) for node in first["readings"]] == [1]
            os.kill(first["nodes"][0]["pid"], signal.SIGSTOP)
            stack.callback(os.kill, first["nodes"][0]["pid"], signal.SIGCONT)
            eventually(lambda: "no answer came" in json.loads(watch.stdout.readline())["readings"][0]["trouble"])
            stack.close()
            watch.stdout.read()
    assert watch.returncode == 0


def test_metrics_count_exactly_and_pass_promtool(site):
    with site.ranks(spec(AWKWARD)) as (attention, ffn):
        for _ in range(5):
            exchange(attention[1], ffn)
        with pytest.raises(afdlink.Timeout):
            attention[0].combine(dispatch(attention[0]), timeout=0.01)
        before = values(site.metrics("c"), "afdlink_refusals_total")
        with pytest.raises(afdlink.SpecMismatch):
            afdlink.Attention(spec(AWKWARD, stages=1), 0, site.sockets["c"])
        node = next(node for node in json.loads(site.tool("status", "--json").stdout)["nodes"] if node["name"] == "c")
        with suppress(OSError):
            get(node["address"], "/")  # It has no secret.
        eventually(lambda: values(site.metrics("c"), "afdlink_round_trip_seconds_count") == {"0": 0, "1": 5})
        texts = {node: site.metrics(node) for node in "bc"}

    for text in texts.values():
        assert 'group="a \\"quoted\\" \\\\ {group}, ü"' in text
        checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stderr
    assert values(texts["b"], "afdlink_expert_tokens_total") == {"2": 10, "3": 5}
    assert values(texts["c"], "afdlink_exchanges_total") == {"0": 0, "1": 5}
    for span in ("wire", "queue", "compute"):
        assert values(texts["c"], f"afdlink_{span}_seconds_count") == {"0": 5, "1": 5}
    assert values(texts["c"], "afdlink_reply_bytes_total")["1"] >= 5 * 2 * 3 * 8 * 4
    assert 'attention="0",error="Timeout"} 1\n' in texts["c"]
    assert values(texts["c"], "afdlink_refusals_total") == before | {
        scope: before[scope] + 1 for scope in ("node", "cluster")
    }
    eventually(lambda: "quoted" not in site.metrics("c"))


def test_metrics_count_a_dropped_link_its_retry_and_a_lost_rank(site, name):
    def counts():
        text = site.metrics("b")
        return [values(text, f"afdlink_{one}_total")[""] for one in ("link_drops", "link_dials", "rank_losses")]

    with site.ranks(spec(name)) as (attention, ffn):
        exchange(attention[0], ffn)
        drops, dials, losses = counts()
        site.links["b"].passed[-1].shutdown(socket.SHUT_RDWR)
        exchange(attention[0], ffn)
    eventually(lambda: (now := counts())[0] > drops and now[1] > dials and now[2] == losses + 1)


def test_prometheus_scrapes_it(site, tmp_path):
    job = {"job_name": "afdlink", "scrape_interval": "1s", "static_configs": [{"targets": [site.metrics_address("c")]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{two_free_ports()}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]

    def stored():
        time.sleep(0.05)  # Leaves it the CPU while it starts.
        with suppress(OSError, ValueError):
            results = json.loads(get(address, "/api/v1/query?query=afdlink_exchanges_total%3E0"))["data"]["result"]
            return [(one["metric"]["group"], one["metric"]["attention"], one["value"][1]) for one in results]

    with site.ranks(spec(AWKWARD + "2")) as (attention, ffn):
        exchange(attention[1], ffn)
        with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path) as prometheus:
            try:
                assert eventually(stored) == [(AWKWARD + "2", "1", "1")]
            finally:
                prometheus.kill()


def test_scrapers_that_stall_do_not_hold_the_server_up(site, name):
    host, port = site.metrics_address("c").split(":")
    with ExitStack() as stack:
        for request in [b"GET /metrics HTTP/1.1\r\n\r\n", b"\xff" * 1000, b"GET /metr", b""] * 4:
            stack.enter_context(socket.create_connection((host, port))).sendall(request)
        with site.ranks(spec(name)) as (attention, ffn):  # Attaching needs the control thread.
            exchange(attention[0], ffn)
    assert values(site.metrics("c"), "afdlink_scheduler_connected") == {"": 1}


def test_metrics_port_that_is_taken_is_named(site):
    command = [
        EXECUTABLE,
        "server",
        "--node",
        "d",
        "--metrics",
        site.metrics_address("c"),
        "--scheduler",
        site.scheduler,
    ]
    refused = subprocess.run([*command, "--runtime-dir", site.folder], capture_output=True, text=True, timeout=60)
    assert (refused.returncode, f"metrics on {site.metrics_address('c')}" in refused.stderr) == (1, True)


def test_trace_has_every_span_in_order_and_the_delay_where_it_is(site, tmp_path):
    output = tmp_path / "trace.json"
    group = spec(AWKWARD + "3")

    def trace():
        done = site.tool("trace", "--seconds", "1", "--group", group.name, "--output", output, "--json")
        assert done.returncode == 0, done.stderr
        return (report := json.loads(done.stdout))["exchanges"] >= 8 and report

    with site.load(group, lockstep=True, slow="ffn 1"), site.ranks(spec("other")):
        report = eventually(trace)
    assert (report["missed"], report["full"]) == (0, False)
    events = json.loads(output.read_text())["traceEvents"]
    processes = {one["pid"]: one["args"]["name"] for one in events if one["name"] == "process_name"}
    ranks = ["attention 0 on c", "attention 1 on c", "ffn 0 on a", "ffn 1 on b"]
    assert sorted(processes.values()) == [f"{group.name}: {rank}" for rank in ranks]
    spans = [one for one in events if one["ph"] == "X"]
    each = {"pack": 1, "wait": 1, "combine": 1, "wire": 4, "queue": 2, "compute": 2}
    assert Counter(one["name"] for one in spans) == {name: n * report["exchanges"] for name, n in each.items()}
    tracks = defaultdict(list)
    for one in spans:
        tracks[one["pid"], one["tid"]].append(one)
        assert one["ts"] >= 0
        if one["name"] == "compute" and "ffn 1" in processes[one["pid"]]:
            assert one["dur"] >= PLANTED * 1e6
    for track in tracks.values():
        assert all(first["ts"] + first["dur"] <= second["ts"] + 1e-4 for first, second in pairwise(track))


def test_trace_says_why_it_cannot_record(site, name, tmp_path):
    with site.ranks(spec(name)):
        for flags, cause in [(["--group", "absent"], "of group 'absent'"), (["--output", tmp_path], "Is a directory")]:
            refused = site.tool("trace", *flags)
            assert (refused.returncode, cause in refused.stderr) == (1, True)
