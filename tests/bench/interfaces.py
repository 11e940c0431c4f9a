"""Measures what each interface adds to the C++ calls, and what each layout and format costs per byte.

Every contestant runs once per round, in turn. A time is the median over the rounds of each round's median, and a ratio
the median of each round's ratio. It needs two idle cores.
"""

import argparse
import mmap
import os
import statistics
import subprocess
import time
from pathlib import Path

import torch

import afdlink

HIDDEN, EXPERTS, TOPK = 7168, 256, 8
WIRES = ["none", "fp8_e4m3", "fp8_e4m3_ue8m0", "fp8_e4m3fnuz", "int8", "mxfp8", "mxfp4", "nvfp4"]


def python_calls(socket, routed, tokens):
    """Both roles on one thread, as in interfaces.cc."""
    group = afdlink.Group("bench", 1, 1, HIDDEN, tokens, stages=1, moe=afdlink.Moe(EXPERTS, TOPK, "fp8_e4m3"))
    x = torch.randn(tokens, HIDDEN).bfloat16()
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOPK)
    ids = ids.int()
    memory = mmap.mmap(-1, 2 * tokens * TOPK * HIDDEN, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)  # As the C++ contestant's expert outputs are.
    y = torch.frombuffer(memory, dtype=torch.bfloat16).view(-1, HIDDEN).fill_(0.75)
    with afdlink.Attention(group, 0, socket) as attention, afdlink.Ffn(group, 0, socket) as ffn:
        attention.wait_ready()
        cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cpus)})
        times = []
        for _ in range(8000 // tokens + 50):
            start = time.perf_counter()
            if routed:
                handle = attention.dispatch(x, ids, weights)
                ffn.respond(ffn.receive(), y)
                attention.combine(handle)
            else:
                handle = attention.send([x])
                ffn.respond(ffn.receive(copy=False), {0: [x]})
                attention.wait(handle, copy=False)
            times.append(time.perf_counter() - start)
        os.sched_setaffinity(0, cpus)
    return statistics.median(times) * 1e6


def bytes_moved(wire, layout):
    """Read and written for each token by pack, permute, reduce and combine."""
    row = afdlink.Group("bench", 1, 1, HIDDEN, 1, moe=afdlink.Moe(EXPERTS, TOPK, wire)).row_format()
    sent, plain, copies = row.value_bytes + row.scale_bytes, row.reply_row_bytes, 1 if layout == "tokens" else TOPK
    given = sent if wire.endswith(("fp4", "mxfp8")) else plain
    return given + sent + (1 + copies) * (sent + plain) + 2 * plain


def table(title, sizes, rounds, contestants, derived):
    """contestants: name -> function of tokens. derived: name -> function of one round's times and the tokens."""
    results = {n: [{name: run(n) for name, run in contestants.items()} for _ in range(rounds)] for n in sizes}
    print(f"\n| {title} | {' | '.join(map(str, sizes))} |\n|---|{'--:|' * len(sizes)}")
    for name, value in derived.items():
        cells = [f"{statistics.median(value(times, n) for times in results[n]):,.2f}" for n in sizes]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["calls", "inline", "formats"])
    args = parser.parse_args()
    with afdlink.local_cluster() as cluster:
        socket = cluster.sockets[0]

        def native(case, *extra):
            command = [args.bin / "bench_interfaces", case]
            return lambda n: float(subprocess.check_output([*command, str(n), str(HIDDEN), socket, *extra]).split()[0])

        for exchange in ("dense", "routed") if args.only in (None, "calls") else ():
            contestants = {"C++": native(f"cpp-{exchange}"), "C": native(f"c-{exchange}")}
            contestants["Python"] = lambda n, routed=exchange == "routed": python_calls(socket, routed, n)
            derived = {"Four C++ calls, µs": lambda t, _: t["C++"]}
            derived |= {
                f"{name} adds, µs per call": lambda t, _, k=name: (t[k] - t["C++"]) / 4 for name in ("C", "Python")
            }
            table(f"{exchange.title()}, tokens", [1, 8, 128], args.rounds, contestants, derived)

        if args.only in (None, "inline"):
            contestants = {
                case: native(case) for case in ("bare-blocking", "bare-polling", "inline-attention", "inline-ffn")
            }

            def bare(times, _):
                return min(times["bare-blocking"], times["bare-polling"])

            derived = {
                "Bare Unix socket, µs": bare,
                "Target: 2.5 times that, plus 30": lambda t, n: 2.5 * bare(t, n) + 30,
            }
            derived |= {
                f"Inline {role} rank, µs": lambda t, _, k=role: t[f"inline-{k}"] for role in ("attention", "ffn")
            }
            table("Dense round trip, tokens", [1, 8, 32, 128, 1024], args.rounds, contestants, derived)

        if args.only in (None, "formats"):
            cases = [(wire, "contiguous", "row_major") for wire in WIRES]
            cases += [(wire, layout, "row_major") for layout in ("masked", "tokens") for wire in WIRES[:2]]
            cases += [("fp8_e4m3", layout, "column_major") for layout in ("contiguous", "masked")]

            def per_byte(case):
                return lambda t, _: t[case] / bytes_moved(*case[:2]) / (t[cases[0]] / bytes_moved(*cases[0][:2]))

            derived = {"The default, µs": lambda t, _: t[cases[0]]}
            derived |= {", ".join(case).removesuffix(", row_major"): per_byte(case) for case in cases[1:]}
            contestants = {case: native("routed", *case) for case in cases}
            table("Time per byte over the default's, tokens", [8, 128, 512], args.rounds, contestants, derived)


if __name__ == "__main__":
    main()
