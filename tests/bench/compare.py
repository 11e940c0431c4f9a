"""Measures afdlink beside its peers and its floors in one run, and prints the tables of docs/performance.md.

Every contestant runs once per round, in turn, so that a slow spell of the machine falls on all of them. A time is the
median over the rounds of each round's median, and a ratio the median of each round's ratio. It needs two idle cores.

Two cores that share a last-level cache ("near") pass a flag back and forth in under 0.33 µs; others ("far") take about
three times as long, and every figure changes with that. A hypervisor may move a machine's cores at any time, so each
round is filed under the distance that was measured both before and after it, or else dropped.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import python_ranks

import afdlink

NEAR_US = 0.33
MPI_SHARED_MEMORY = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
MPI_TCP = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]


def two_cores():
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text(), cpu)
    if len(cores) < 2:
        raise SystemExit("the benchmark needs two cores")
    return list(cores.values())[:2]


class Bench:
    def __init__(self, args, stack):
        self.args = args
        self.stack = stack
        self.cpus = two_cores()
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        # Each "node" is one core: its server shares it with its rank, so afdlink gets no more cores than its peers.
        scheduler, _ = self.daemon("scheduler", self.cpus[0], "--listen=127.0.0.1:0")
        servers = [
            self.daemon(f"node{node}", cpu, f"--scheduler={scheduler}", f"--node=node{node}", "--transport=tcp")
            for node, cpu in enumerate(self.cpus)
        ]
        self.sockets, self.server_pids = zip(*servers, strict=True)

    def daemon(self, name, cpu, *flags):
        command = [self.args.bin / "afdlink", "scheduler" if name == "scheduler" else "server", *flags]
        command += [f"--runtime-dir={self.folder}/{name}", f"--cpus={cpu}", "--log-level=error"]
        environment = {key: value for key, value in os.environ.items() if key != "AFDLINK_SOCKET"}
        process = self.stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        )
        self.stack.callback(process.terminate)
        return process.stdout.readline().split()[-1], process.pid

    def native(self, program, case, *extra, launcher=(), **environment):
        command = [*launcher, self.args.bin / f"bench_{program}", case]
        return lambda tokens: figures([*command, tokens, self.args.hidden, *extra], environment)

    def mpi(self, case, flags):
        launcher = [
            "mpirun",
            "--allow-run-as-root",
            "-n",
            "2",
            "--bind-to",
            "none",
            "--mca",
            "oob_tcp_if_include",
            "lo",
        ]
        return self.native("mpi", case, launcher=launcher + flags)

    def python(self, case):
        return lambda tokens: python_ranks.run(case, self.cpus, tokens, self.args.hidden, self.sockets[0])

    def distance(self):
        return "near" if self.native("floor", "flag")(1)[0] < NEAR_US else "far"

    def sections(self):
        """Title -> (contestants, targets)."""
        here, apart = (self.sockets[0],) * 2, self.sockets
        return {
            "Dense, one node": (
                {
                    "Floor: in place": self.native("floor", "in-place"),
                    "afdlink, in place": self.native("afdlink", "in-place", *here),
                    "afdlink, request copied in": self.native("afdlink", "copy-request", *here),
                    "Floor: one copy": self.native("floor", "copy"),
                    "afdlink, both copied in": self.native("afdlink", "copy", *here),
                    "Open MPI": self.mpi("dense", MPI_SHARED_MEMORY),
                    "UCX": self.native("ucx", "dense", UCX_TLS="sm,self"),
                },
                [
                    speed_up("both copied in", "afdlink, both copied in", ["Open MPI", "UCX"], lambda _: 2),
                    speed_up("request copied in", "afdlink, request copied in", ["Open MPI", "UCX"], lambda _: 2),
                    speed_up("in place", "afdlink, in place", ["Open MPI", "UCX"], lambda t: 3.5 if t == 128 else 2.5),
                ],
            ),
            "Routed, one node": (
                {
                    "Floor: memcpy": self.native("floor", "routed"),
                    "afdlink": self.native("afdlink", "routed", *here),
                    "MPI_Alltoallv and loops": self.mpi("routed", MPI_SHARED_MEMORY),
                },
                [speed_up("over MPI", "afdlink", ["MPI_Alltoallv and loops"], lambda _: 2.5)],
            ),
            "Python, one node": (
                {
                    "afdlink, routed": self.python(python_ranks.afdlink_routed),
                    "PyTorch and gloo, routed": self.python(python_ranks.gloo_routed),
                    "afdlink, dense": self.python(python_ranks.afdlink_dense),
                    "gloo, dense": self.python(python_ranks.gloo_dense),
                },
                [speed_up("routed", "afdlink, routed", ["PyTorch and gloo, routed"], lambda _: 2.5)],
            ),
            "Dense, two nodes over TCP": (
                {
                    "Floor: bare socket": self.native("floor", "tcp"),
                    "afdlink, in place": self.native("afdlink", "in-place", *apart),
                    "afdlink, both copied in": self.native("afdlink", "copy", *apart),
                    "Open MPI": self.mpi("dense", MPI_TCP),
                },
                [socket_margin("in place"), socket_margin("both copied in")],
            ),
        }

    def idle_server(self, seconds=5):
        """With a DeepSeek-sized group attached across both nodes."""
        group = afdlink.Group("idle", 2, 2, 7168, 128, moe=afdlink.Moe(256, 8, "fp8_e4m3"))
        pid = self.server_pids[0]
        with ExitStack() as stack:
            roles = (afdlink.Attention, afdlink.Ffn)
            ranks = [stack.enter_context(role(group, rank, self.sockets[rank])) for role in roles for rank in (0, 1)]
            for rank in ranks:
                rank.wait_ready(10)
            time.sleep(0.2)
            before = cpu_seconds(pid)
            time.sleep(seconds)
            share = (cpu_seconds(pid) - before) / seconds
            status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        megabytes = {key: int(status[key].split()[0]) * 1024 / 1e6 for key in ("RssAnon", "RssFile", "RssShmem")}
        own = megabytes["RssAnon"] + megabytes["RssFile"]
        return {"core_percent": 100 * share, "own_mb": own, "shared_mb": megabytes["RssShmem"]}


def cpu_seconds(pid):
    return sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def figures(command, environment):
    output = subprocess.check_output(list(map(str, command)), text=True, env=os.environ | environment, timeout=600)
    return tuple(map(float, output.split()))


@dataclass
class Target:
    """A ratio of one round's times, which is at least `wanted(tokens)` if the target is met."""

    label: str
    ratio: Callable
    wanted: Callable


def speed_up(label, ours, peers, wanted):
    return Target(f"Speed-up, {label}", lambda times: min(times[peer] for peer in peers) / times[ours], wanted)


def socket_margin(label):
    def ratio(times):
        return (1.15 * times["Floor: bare socket"] + 12) / times[f"afdlink, {label}"]

    return Target(f"1.15 x socket + 12 µs, over {label}", ratio, lambda _: 1)


def print_section(title, rounds_by_tokens, targets):
    def row(label, cell):
        medians = {
            n: [{name: t[0] for name, t in one.items()} for one in rounds] for n, rounds in rounds_by_tokens.items()
        }
        print(
            f"| {label} | " + " | ".join(cell(tokens, rounds) for tokens, rounds in medians.items()) + " |", flush=True
        )

    def time_of(name, _, rounds):
        median = statistics.median(times[name] for times in rounds)
        return f"{median:.{2 if median < 10 else 1 if median < 100 else 0}f}"

    def ratio_of(target, tokens, rounds):
        median = statistics.median(map(target.ratio, rounds))
        return f"{median:.2f}" + ("" if median >= target.wanted(tokens) else " (missed)")

    print(f"\n### {title}\n")
    row("Tokens", lambda tokens, _: str(tokens))
    print("|---|" + "--:|" * len(rounds_by_tokens))
    row("Rounds", lambda _, rounds: str(len(rounds)))
    for name in next(iter(rounds_by_tokens.values()))[0]:
        row(name, partial(time_of, name))
    for target in targets:
        row(f"**{target.label}**", partial(ratio_of, target))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder with afdlink and the bench_ programs")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 1024])
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the sections whose titles hold this text")
    parser.add_argument("--json", type=Path, help="also write every round's (median, p99) here")
    args = parser.parse_args()

    record = {}
    with ExitStack() as stack:
        bench = Bench(args, stack)
        if args.only in "Idle server":
            idle = record["Idle server"] = bench.idle_server()
            print(
                "### Idle server\n\n{core_percent:.2f}% of a core; {own_mb:.1f} MB of its own, ".format(**idle), end=""
            )
            print("and {shared_mb:.1f} MB of mirrors and ranks' blocks".format(**idle))
        for title, (contestants, targets) in bench.sections().items():
            if args.only not in title:
                continue
            record[title] = {"near": {n: [] for n in args.tokens}, "far": {n: [] for n in args.tokens}}
            for _, tokens in itertools.product(range(args.rounds), args.tokens):
                before = bench.distance()
                times = {name: run(tokens) for name, run in contestants.items()}
                if bench.distance() == before:
                    record[title][before][tokens].append(times)
            for distance, rounds in record[title].items():
                if any(rounds.values()):
                    print_section(f"{title}, {distance} cores", {n: r for n, r in rounds.items() if r}, targets)
    if args.json:
        args.json.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
