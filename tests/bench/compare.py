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
MPI_CROWDED = ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
MPI_EAGER = ["--mca", "btl_tcp_eager_limit", "4194304", "--mca", "btl_tcp_max_send_size", "4194304"]
PLOTTED = ["Dense, one node", "Routed, one node", "Dense, two nodes over TCP"]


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
        self.sockets, self.server_pids = self.cluster("tcp")

    def cluster(self, transport, *flags, **environment):
        """Each "node" is one core: its server shares it with its rank, so afdlink gets no more cores than its peers."""
        scheduler, _ = self.daemon(transport, self.cpus[0], ["scheduler", "--listen=127.0.0.1:0"], {})
        server = ["server", f"--scheduler={scheduler}", f"--transport={transport}", *flags]
        servers = [
            self.daemon(f"{transport}{node}", cpu, [*server, f"--node=node{node}"], environment)
            for node, cpu in enumerate(self.cpus)
        ]
        return tuple(zip(*servers, strict=True))

    def daemon(self, name, cpu, arguments, environment):
        command = [self.args.bin / "afdlink", *arguments]
        command += [f"--runtime-dir={self.folder}/{name}", f"--cpus={cpu}", "--log-level=error"]
        environment = {key: value for key, value in os.environ.items() if key != "AFDLINK_SOCKET"} | environment
        process = self.stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        )
        self.stack.callback(process.terminate)
        return process.stdout.readline().split()[-1], process.pid

    def native(self, program, case, *extra, launcher=(), **environment):
        command = [*launcher, self.args.bin / f"bench_{program}", case]
        return lambda tokens: figures([*command, tokens, self.args.hidden, *extra], environment)

    def mpi(self, case, flags, *extra, processes=2):
        launcher = ["mpirun", "--allow-run-as-root", "-n", processes, "--bind-to", "none"]
        return self.native("mpi", case, *extra, launcher=[*launcher, "--mca", "oob_tcp_if_include", "lo", *flags])

    def python(self, case):
        return lambda tokens: python_ranks.run(case, self.cpus, tokens, self.args.hidden, self.sockets[0])

    def distance(self):
        return "near" if figures([self.args.bin / "bench_floor", "flag", 1, 1], {})[0] < NEAR_US else "far"

    def sections(self):
        """Title -> (contestants, targets), and the sizes if it has its own."""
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
            "Fan-out to 8 FFN ranks over TCP": self.fan_out(),
            "Spread, one node": (
                self.beside_floors("many"),
                [t for e in ("dense", "routed") for t in spreads(e)],
                [128],
            ),
            "Growth, one node": (
                {
                    label: (lambda tokens, run=run, factor=factor: run(factor * tokens))
                    for name, run in self.beside_floors().items()
                    for label, factor in ((name, 1), (f"{name}, ten times the tokens", 10))
                },
                [target for exchange in ("dense", "routed") for target in growths(exchange)],
                [8, 32, 128],
            ),
        }

    def beside_floors(self, *extra):
        here = (self.sockets[0],) * 2
        return {
            "Floor, dense": self.native("floor", "in-place", *extra),
            "afdlink, dense": self.native("afdlink", "in-place", *here, *extra),
            "Floor, routed": self.native("floor", "routed", *extra),
            "afdlink, routed": self.native("afdlink", "routed", *here, *extra),
        }

    def fan_out(self):
        """Pinned, the FFN ranks share one core as a node's would. Free, the kernel spreads all nine over both."""
        contestants = {}
        for place in ("pinned", "free"):
            contestants |= {
                f"afdlink, {place}": self.native("afdlink", "fan-out", *self.sockets, place),
                f"afdlink, reduce group, {place}": self.native("afdlink", "fan-out-reduced", *self.sockets, place),
                f"Open MPI, {place}": self.mpi("fan-out", MPI_TCP + MPI_CROWDED, place, processes=9),
                f"Open MPI, eager, {place}": self.mpi("fan-out", MPI_TCP + MPI_CROWDED + MPI_EAGER, place, processes=9),
            }
        reduced = "afdlink, reduce group, pinned"

        def best(times, start):
            return min(times[name] for name in contestants if name.startswith(start))

        targets = [
            Target(f"MB on the wire: {name}", lambda times, name=name: times[name, "bytes"] / 1e6, lambda _: 0)
            for name in ("afdlink, pinned", reduced, "Open MPI, pinned")
        ]
        for label, key, wanted in (("rank", "bytes", 5), ("expert", "bytes by expert", 7)):
            targets.append(
                Target(
                    f"Fewer bytes than a copy per {label}",
                    lambda times, key=key: times["Open MPI, pinned", key] / times[reduced, "bytes"],
                    lambda _, wanted=wanted: wanted,
                )
            )
        targets.append(
            Target("Speed-up, best over best", lambda t: best(t, "Open") / best(t, "afdlink, reduce"), lambda _: 2)
        )
        return contestants, targets, [128]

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


def spreads(exchange):
    def spread(times, who):
        return times[f"{who}, {exchange}", "p99"] / times[f"{who}, {exchange}"]

    return [
        *(
            Target(f"p99 / p50: {who}, {exchange}", partial(spread, who=who), lambda _: 0)
            for who in ("Floor", "afdlink")
        ),
        Target(
            f"1.5 or the floor's spread, over afdlink's, {exchange}",
            lambda times: max(1.5, spread(times, "Floor")) / spread(times, "afdlink"),
            lambda _: 1,
        ),
    ]


def growths(exchange):
    def growth(times, who):
        return times[f"{who}, {exchange}, ten times the tokens"] / times[f"{who}, {exchange}"]

    return [
        *(Target(f"Growth: {who}, {exchange}", partial(growth, who=who), lambda _: 0) for who in ("Floor", "afdlink")),
        Target(
            f"1.2 x the floor's growth, over afdlink's, {exchange}",
            lambda times: 1.2 * growth(times, "Floor") / growth(times, "afdlink"),
            lambda _: 1,
        ),
    ]


def labelled(one_round):
    """A contestant's median is under its name, and whatever else it printed under (name, what)."""
    return {
        (name, what) if what else name: value
        for name, values in one_round.items()
        for what, value in zip((None, "p99", "bytes", "bytes by expert"), values, strict=False)
    }


def print_section(title, rounds_by_tokens, targets):
    def row(label, cell):
        medians = {tokens: list(map(labelled, rounds)) for tokens, rounds in rounds_by_tokens.items()}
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
    parser.add_argument("--only", nargs="+", default=[""], help="run the sections whose titles hold one of these")
    parser.add_argument("--json", type=Path, help="also write every round's (median, p99) here")
    parser.add_argument("--plot", type=Path, help="also draw the times against the sizes here, as SVG or PNG")
    args = parser.parse_args()

    record, plotted = {}, {}
    with ExitStack() as stack:
        bench = Bench(args, stack)
        if any(text in "Idle server" for text in args.only):
            idle = record["Idle server"] = bench.idle_server()
            print(
                "### Idle server\n\n{core_percent:.2f}% of a core; {own_mb:.1f} MB of its own, ".format(**idle), end=""
            )
            print("and {shared_mb:.1f} MB of mirrors and ranks' blocks".format(**idle))
        for title, (contestants, targets, *own_sizes) in bench.sections().items():
            if not any(text in title for text in args.only):
                continue
            sizes = own_sizes[0] if own_sizes else args.tokens
            record[title] = {"near": {n: [] for n in sizes}, "far": {n: [] for n in sizes}}
            for _, tokens in itertools.product(range(args.rounds), sizes):
                before = bench.distance()
                times = {name: run(tokens) for name, run in contestants.items()}
                if bench.distance() == before:
                    record[title][before][tokens].append(times)
            tables = {
                f"{title}, {distance} cores": {n: r for n, r in rounds.items() if r}
                for distance, rounds in record[title].items()
                if any(rounds.values())
            }
            for heading, rounds in tables.items():
                print_section(heading, rounds, targets)
            if title in PLOTTED and tables:
                fullest = max(tables, key=lambda heading: sum(map(len, tables[heading].values())))
                plotted[fullest] = tables[fullest]
    if args.json:
        args.json.write_text(json.dumps(record))
    if args.plot:
        if not plotted:
            raise SystemExit(f"--plot needs a round of one of these sections: {'; '.join(PLOTTED)}")
        import plot  # Only this needs Matplotlib.

        plot.draw(plotted, args.plot)


if __name__ == "__main__":
    main()
