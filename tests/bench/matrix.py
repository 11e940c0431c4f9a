"""Times afdlink across interfaces, exchanges, layouts, formats, transports and shapes, each cell beside its floor.

The cells vary each axis around a base, and then cover every pair of values of two axes. One thread on one core plays
all attention ranks in turn, and another all FFN ranks, so a round trip is every rank's. cell_floor.h defines the floor.
Each node's server shares its side's core, and UCX runs over TCP. It needs two idle cores.
"""

import argparse
import itertools
import json
import mmap
import multiprocessing
import os
import random
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import compare
import torch
from python_ranks import EXPERTS, lines

import afdlink

# The first value of each is the base's.
AXES = {
    "interface": ["cpp", "c", "python", "socket"],
    "transport": ["shm", "tcp", "ucx"],
    "tokens": [128, 1, 8, 32, 1024, 8192],
    "hidden": [7168, 2048, 2880, 4096],
    "ranks": ["1x1", "2x2", "8x4"],
}
ROUTED_AXES = {
    "layout": ["contiguous", "masked", "tokens"],
    "scales": ["row_major", "column_major"],
    "wire": ["fp8_e4m3", "none", "fp8_e4m3_ue8m0", "fp8_e4m3fnuz", "int8", "mxfp8", "mxfp4", "nvfp4"],
    "topk": [8, 1, 2, 4, 16],
    "routing": ["uniform", "skewed"],
}
BASE = {"exchange": "routed"} | {axis: values[0] for axis, values in (AXES | ROUTED_AXES).items()}
LIGHT_BYTES = 400e6  # A cell takes more memory than this only to cover a pair that cannot be had for less.
MAP_NORESERVE = 0x4000


# ---- Which cells


def ranks_of(cell):
    return tuple(map(int, cell["ranks"].split("x")))


def is_possible(cell):
    if cell["interface"] == "socket" and cell["layout"] == "masked":
        return False  # Every unused row would cross the socket.
    odd_scales = cell["wire"] in ("mxfp8", "mxfp4") and cell["hidden"] % 128 != 0
    return cell["scales"] == "row_major" or not (cell["wire"] == "none" or odd_scales)


def footprint(cell):
    """Roughly, in bytes."""
    attention, ffn = ranks_of(cell)
    rows = 3 + ffn * (1 if cell["transport"] == "shm" else 2)
    rows += 2 * cell["topk"] if cell["exchange"] == "routed" and cell["layout"] != "tokens" else ffn
    return 2 * cell["tokens"] * cell["hidden"] * attention * rows * (2 if cell["interface"] == "socket" else 1)


def cover(exchange, axes):
    """Each axis around the base, and then cells chosen greedily until every possible pair of values is in one."""
    base = BASE | {"exchange": exchange}
    cells = [base | {axis: value} for axis, values in axes.items() for value in values]
    cells += [base | {"interface": interface, "tokens": n} for interface in axes["interface"] for n in (1, 8)]
    cells = [cell for cell in cells if is_possible(cell) and footprint(cell) < 4 * LIGHT_BYTES]

    def pairs_of(cell):
        return {((a, cell[a]), (b, cell[b])) for a, b in itertools.combinations(axes, 2)}

    choices = random.Random(0)
    pairs = [((a, x), (b, y)) for a, b in itertools.combinations(axes, 2) for x in axes[a] for y in axes[b]]
    missing = set(pairs).difference(*map(pairs_of, cells))
    for pair in sorted(pairs, key=lambda pair: -len(axes[pair[0][0]]) * len(axes[pair[1][0]])):
        if pair not in missing:
            continue
        drawn = (
            base | {axis: choices.choice(values) for axis, values in axes.items()} | dict(pair) for _ in range(600)
        )
        if possible := list(filter(is_possible, drawn)):
            limit = max(LIGHT_BYTES, 1.3 * min(map(footprint, possible)))
            cells.append(max((c for c in possible if footprint(c) <= limit), key=lambda c: len(pairs_of(c) & missing)))
            missing -= pairs_of(cells[-1])
    return list({name_of(cell): cell for cell in cells}.values())


def name_of(cell):
    """As --cell takes it."""
    return " ".join(f"{axis}={value}" for axis, value in cell.items() if value != BASE[axis]) or "exchange=routed"


def setting(text):
    axis, _, value = text.partition("=")
    if axis not in BASE:
        raise argparse.ArgumentTypeError(f"there is no axis {axis!r}; choose from {', '.join(BASE)}")
    known = (AXES | ROUTED_AXES | {"exchange": ["routed", "dense"]})[axis]
    if axis not in ("tokens", "hidden", "topk", "ranks") and value not in known:
        raise argparse.ArgumentTypeError(f"{axis} cannot be {value!r}; choose from {', '.join(known)}")
    return axis, type(BASE[axis])(value)


# ---- The Python contestant, which does what matrix.cc's do. Its tensors are those that the calls return.


def huge_pages(shape, dtype):
    memory = mmap.mmap(-1, max(1, shape.numel()) * dtype.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[: shape.numel()].view(shape)


def python_input(cell, group):
    """(x, scales)"""
    tokens, hidden, wire = cell["tokens"], cell["hidden"], cell["wire"]
    if cell["exchange"] == "dense":
        return huge_pages(torch.Size([tokens, hidden]), torch.uint8), None
    if wire not in ("mxfp8", "mxfp4", "nvfp4"):
        return huge_pages(torch.Size([tokens, hidden]), torch.bfloat16).copy_(torch.randn(hidden)), None
    row = group.row_format()
    x = huge_pages(torch.Size([tokens, row.value_bytes]), torch.float8_e4m3fn if wire == "mxfp8" else torch.uint8)
    return x, torch.ones(tokens, row.scale_bytes).to(torch.float8_e4m3fn if wire == "nvfp4" else torch.uint8)


def python_attention(cell, group, socket, routing, seconds):
    senders = []
    for rank, line in enumerate(routing):
        ids = torch.tensor(list(map(int, line.split())), dtype=torch.int32).view(cell["tokens"], -1)
        x, scales = python_input(cell, group)
        senders.append((afdlink.Attention(group, rank, socket), lines(x), x, ids, torch.rand(ids.shape), scales))
    for attention, *_ in senders:
        attention.wait_ready()
    routed = cell["exchange"] == "routed"
    stamps = []
    while len(stamps) < 8 or stamps[-1] < stamps[0] + seconds:
        handles = []
        for attention, dirty, x, ids, weights, scales in senders:
            dirty[:] = 1
            handle = attention.dispatch(x, ids, weights, scales=scales) if routed else attention.send([x])
            handles.append((attention, handle))
        for attention, handle in handles:
            for (result,) in [[attention.combine(handle)]] if routed else attention.wait(handle, copy=False).values():
                lines(result).max()
        stamps.append(time.perf_counter())
    times = sorted((end - start) * 1e6 for start, end in itertools.pairwise(stamps[len(stamps) // 5 :]))
    return [times[(len(times) - 1) * percent // 100] for percent in (50, 99)]


def python_outputs(cell, batch):
    if batch.kind == "dense":
        own = huge_pages(torch.Size([cell["tokens"], cell["hidden"]]), torch.bfloat16)
        return lines(own), {sender: [own] for sender in batch.senders}
    y = huge_pages(torch.Size([*batch.tokens.shape[:-1], cell["hidden"]]), torch.bfloat16)
    for rows in [slab[:count] for slab, count in zip(y, batch.counts, strict=True)] if y.ndim == 3 else [y]:
        rows.fill_(0.75)
    return None, y


def python_ffn(cell, group, socket):
    ranks = [afdlink.Ffn(group, rank, socket) for rank in range(group.ffn_ranks)]
    for ffn in ranks:
        ffn.wait_ready()
    outputs, layout, scales = {}, cell["layout"], cell["scales"]
    for ffn in itertools.cycle(ranks):
        batch = ffn.receive(0, layout=layout, scales=scales, copy=False)
        if ffn not in outputs:
            outputs[ffn] = python_outputs(cell, batch)
        dirty, y = outputs[ffn]
        if dirty is not None:
            for (request,) in batch.tensors.values():
                lines(request).max()
            dirty[:] = 1
        ffn.respond(batch, y)
        del batch  # So that the next one can have its memory.


def on_core(cpu, function, *arguments):
    os.sched_setaffinity(0, [cpu])
    torch.set_num_threads(1)
    return function(*arguments)


def through_python(cell, cpus, sockets, routing, seconds):
    moe = afdlink.Moe(EXPERTS, cell["topk"], None if cell["wire"] == "none" else cell["wire"])
    group = afdlink.Group(f"matrix{time.time_ns()}", *ranks_of(cell), cell["hidden"], cell["tokens"], 1, moe=moe)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(on_core, (cpus[1], python_ffn, cell, group, sockets[1]), error_callback=print)
        return pool.apply_async(on_core, (cpus[0], python_attention, cell, group, sockets[0], routing, seconds)).get(
            600
        )


# ---- Running them


def measure(bench, sockets, cell, args):
    attention, ffn = ranks_of(cell)
    fields = cell | {"attention": attention, "ffn": ffn, "seconds": args.seconds}
    fields |= {"attention-socket": sockets[0], "ffn-socket": sockets[1]}
    flags = [cell["tokens"], cell["hidden"], *itertools.chain(*((f"--{key}", value) for key, value in fields.items()))]
    program = args.bin / "bench_matrix"

    def ours():
        if cell["interface"] != "python":
            return compare.figures([*shlex.split(args.launcher), program, "afdlink", *flags], {})
        routing = subprocess.check_output(list(map(str, [program, "routing", *flags])), text=True).splitlines()
        return through_python(cell, bench.cpus, sockets, routing, args.seconds)

    for _ in range(2):  # Once more if the hypervisor moved the cores meanwhile.
        before = bench.distance()
        times, floor = ours(), compare.figures([program, "floor", *flags], {})
        if steady := bench.distance() == before:
            break
    return {
        "cell": cell,
        "us": times,
        "floor_us": floor,
        "ratio": times[0] / floor[0],
        "cores": before if steady else "moved",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The base is {BASE}.")
    parser.add_argument("bin", type=Path, help="the folder with afdlink and the bench_ programs")
    settings = {"type": setting, "nargs": "+", "metavar": "AXIS=VALUE"}
    parser.add_argument("--where", **settings, default=[], help="only the cells with these; repeat an axis for either")
    parser.add_argument("--cell", **settings, action="append", help="in place of the matrix: the base with these")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each cell, and again for its floor")
    parser.add_argument("--launcher", default="", help="runs the C++, C or socket ranks, as in 'perf record -g'")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()

    cells = [BASE | dict(given) for given in args.cell or []] or cover("routed", AXES | ROUTED_AXES) + cover(
        "dense", AXES
    )
    cells = [cell for cell in cells if all((axis, cell[axis]) in args.where for axis, _ in args.where)]
    results = []
    with ExitStack() as stack:
        bench = compare.Bench(args, stack)
        sockets = {"shm": (bench.sockets[0],) * 2, "tcp": bench.sockets}
        if any(cell["transport"] == "ucx" for cell in cells):
            sockets["ucx"], _ = bench.cluster("ucx", "--interface=lo", UCX_TLS="tcp")
        for number, cell in enumerate(cells, 1):
            print(f"{number} of {len(cells)}: {name_of(cell)}", file=sys.stderr)
            results.append(measure(bench, sockets[cell["transport"]], cell, args))

    results.sort(key=lambda result: -result["ratio"])
    print("| Over the floor | Tokens | p50, µs | p99 | Floor's p50 | p99 | Cores | Differs from the base in |")
    print("|--:|--:|--:|--:|--:|--:|---|---|")
    for one in results:
        times = " | ".join(f"{us:.1f}" for us in (*one["us"], *one["floor_us"]))
        print(f"| {one['ratio']:.2f} | {one['cell']['tokens']} | {times} | {one['cores']} | {name_of(one['cell'])} |")
    large = [one["ratio"] for one in results if one["cell"]["tokens"] >= 32]
    print(
        f"\nFrom 32 tokens up, {sum(ratio > 2 for ratio in large)} of {len(large)} cells take over twice their floor."
    )
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
