"""Measures afdlink beside its peers and its floors in one run, and prints the tables of docs/performance.md.

Every contestant runs once per round, in turn, so that a slow spell of the machine falls on all of them. A figure is the
median over the rounds of each round's median. It needs two otherwise idle cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import afdlink

HERE = Path(__file__).parent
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
        process = self.stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment))
        self.stack.callback(process.terminate)
        return process.stdout.readline().split()[-1], process.pid

    def native(self, program, case, *extra, launcher=(), **environment):
        def run():
            for tokens in self.args.tokens:
                command = [*launcher, self.args.bin / f"bench_{program}", case, tokens, self.args.hidden, *extra]
                yield from figures(command, environment)

        return run

    def mpi(self, case, flags):
        launcher = ["mpirun", "--allow-run-as-root", "-n", "2", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
        return self.native("mpi", case, launcher=launcher + flags)

    def python(self, case):
        tokens = ",".join(map(str, self.args.tokens))
        script = HERE / "python_ranks.py"
        return lambda: figures([sys.executable, script, case, self.args.hidden, tokens, self.sockets[0], *self.cpus], {})

    def sections(self):
        """Title -> (contestants, targets). A target is (label, figure from the contestants' times, check)."""
        here, apart = (self.sockets[0],) * 2, self.sockets
        return {
            "Dense, one node": (
                {
                    "Floor: in place": self.native("floor", "in-place"),
                    "afdlink, in place": self.native("afdlink", "in-place", *here),
                    "Floor: one copy": self.native("floor", "copy"),
                    "afdlink, copied in": self.native("afdlink", "copy", *here),
                    "Open MPI": self.mpi("dense", MPI_SHARED_MEMORY),
                    "UCX": self.native("ucx", "dense", UCX_TLS="sm,self"),
                },
                [
                    speed_up("copied in", "afdlink, copied in", ["Open MPI", "UCX"], lambda _: 2),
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
                    "afdlink, routed": self.python("afdlink_routed"),
                    "PyTorch and gloo, routed": self.python("gloo_routed"),
                    "afdlink, dense": self.python("afdlink_dense"),
                    "gloo, dense": self.python("gloo_dense"),
                },
                [speed_up("routed", "afdlink, routed", ["PyTorch and gloo, routed"], lambda _: 2.5)],
            ),
            "Dense, two nodes over TCP": (
                {
                    "Floor: bare socket": self.native("floor", "tcp"),
                    "afdlink, in place": self.native("afdlink", "in-place", *apart),
                    "afdlink, copied in": self.native("afdlink", "copy", *apart),
                    "Open MPI": self.mpi("dense", MPI_TCP),
                },
                [within_socket("in place"), within_socket("copied in")],
            ),
        }

    def idle_server(self, seconds=5):
        """With a DeepSeek-sized group attached across both nodes. Shared memory is the ranks' blocks and the mirrors."""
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
    return [tuple(map(float, line.split())) for line in output.splitlines()]


def speed_up(label, ours, peers, wanted):
    def cell(times, tokens):
        ratio = min(times[peer] for peer in peers) / times[ours]
        return f"{ratio:.2f}x", ratio >= wanted(tokens)

    return f"Speed-up, {label}", cell


def within_socket(label):
    def cell(times, _):
        ours, floor = times[f"afdlink, {label}"], times["Floor: bare socket"]
        return f"{ours / floor:.2f}x", ours <= 1.15 * floor + 12

    return f"Time over the socket's, {label}", cell


def print_section(title, token_counts, medians, targets):
    print(f"\n### {title}\n\n| Tokens | " + " | ".join(map(str, token_counts)) + " |\n|---|" + "--:|" * len(token_counts))
    for name, times in medians.items():
        print(f"| {name} | " + " | ".join(f"{t:.{2 if t < 10 else 1 if t < 100 else 0}f}" for t in times) + " |")
    for label, cell in targets:
        cells = [cell({name: t[i] for name, t in medians.items()}, tokens) for i, tokens in enumerate(token_counts)]
        print(f"| **{label}** | " + " | ".join(text if met else f"{text} (missed)" for text, met in cells) + " |")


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
            print("### Idle server\n\n{core_percent:.2f}% of a core; {own_mb:.1f} MB of its own, ".format(**idle), end="")
            print("and {shared_mb:.1f} MB of mirrors and ranks' blocks".format(**idle))
        for title, (contestants, targets) in bench.sections().items():
            if args.only not in title:
                continue
            rounds = record[title] = [{name: list(run()) for name, run in contestants.items()} for _ in range(args.rounds)]
            medians = {
                name: [statistics.median(one[name][i][0] for one in rounds) for i in range(len(args.tokens))]
                for name in contestants
            }
            print_section(title, args.tokens, medians, targets)
    if args.json:
        args.json.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
