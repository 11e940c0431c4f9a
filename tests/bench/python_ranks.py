"""The Python contestants: afdlink's package, and PyTorch ops over gloo. They measure as harness.h does."""

import multiprocessing
import os
import tempfile
import time

import torch
import torch.distributed as dist

import afdlink

EXPERTS, TOPK, FP8_GROUP = 256, 8, 128


def repeats(tokens):
    timed = max(12, min(2000, 4000 // tokens))
    return timed // 4, timed


def repeat(tokens, step):
    for _ in range(sum(repeats(tokens))):
        step()


def measure(tokens, round_trip):
    stamps = [time.perf_counter()]
    repeat(tokens, lambda: (round_trip(), stamps.append(time.perf_counter())))
    times = torch.tensor(stamps, dtype=torch.float64).diff()[repeats(tokens)[0] :] * 1e6
    return times.median().item(), times.quantile(0.99, interpolation="lower").item()


def lines(tensor):
    """A byte of each cache line."""
    return tensor.view(torch.uint8).view(-1)[::64].numpy()


def inputs(tokens, hidden):
    ids = torch.rand(tokens, EXPERTS).topk(TOPK).indices
    return torch.randn(tokens, hidden).bfloat16(), ids, torch.rand(tokens, TOPK)


def expert_outputs(tokens, hidden):
    return torch.ones(tokens * TOPK, hidden, dtype=torch.bfloat16)


def afdlink_routed(side, tokens, hidden, socket):
    group = afdlink.Group(f"routed{tokens}", 1, 1, hidden, tokens, 1, moe=afdlink.Moe(EXPERTS, TOPK, "fp8_e4m3"))
    if side == 1:
        y = expert_outputs(tokens, hidden)
        with afdlink.Ffn(group, 0, socket) as ffn:
            return repeat(tokens, lambda: ffn.respond(ffn.receive(), y))
    x, ids, weights = inputs(tokens, hidden)
    dirty = lines(x)

    def round_trip():
        dirty[:] = 1
        lines(attention.combine(attention.dispatch(x, ids, weights))).max()

    with afdlink.Attention(group, 0, socket) as attention:
        return measure(tokens, round_trip)


def afdlink_dense(side, tokens, hidden, socket):
    group = afdlink.Group(f"dense{tokens}", 1, 1, hidden, tokens, 1)
    own = torch.zeros(tokens, hidden, dtype=torch.bfloat16 if side else torch.uint8)
    dirty = lines(own)

    def round_trip():
        dirty[:] = 1
        lines(rank.wait(rank.send([own]), copy=False)[0][0]).max()

    def serve():
        batch = rank.receive(copy=False)
        lines(batch.tensors[0][0]).max()
        dirty[:] = 1
        rank.respond(batch, {0: [own]})

    with (afdlink.Ffn if side else afdlink.Attention)(group, 0, socket) as rank:
        return repeat(tokens, serve) if side else measure(tokens, round_trip)


def gloo_dense(side, tokens, hidden, _):
    buffers = [torch.zeros(tokens, hidden, dtype=dtype) for dtype in (torch.uint8, torch.bfloat16)]
    outgoing, incoming = lines(buffers[side]), lines(buffers[1 - side])

    def send():
        outgoing[:] = 1
        dist.send(buffers[side], 1 - side)

    def receive():
        dist.recv(buffers[1 - side], 1 - side)
        incoming.max()

    return repeat(tokens, lambda: (receive(), send())) if side else measure(tokens, lambda: (send(), receive()))


def gloo_routed(side, tokens, hidden, _):
    """One message each way, with a row per token, and even the token count known in advance."""
    groups = hidden // FP8_GROUP
    sizes = [tokens * TOPK * 8, tokens * TOPK * 4, tokens * groups * 4, tokens * hidden]
    request = torch.empty(sum(sizes), dtype=torch.uint8)
    dtypes = [torch.int64, torch.float32, torch.float32, torch.float8_e4m3fn]
    ids, weights, scales, values = (
        p.view(d).view(tokens, -1) for p, d in zip(request.split(sizes), dtypes, strict=True)
    )
    reply = torch.empty(tokens, hidden, dtype=torch.bfloat16)
    x, own_ids, own_weights = inputs(tokens, hidden)
    dirty = lines(x)
    y = expert_outputs(tokens, hidden)
    gathered = torch.empty(tokens * TOPK, hidden, dtype=torch.uint8)

    def round_trip():
        dirty[:] = 1
        grouped = x.view(tokens, groups, FP8_GROUP)
        largest = grouped.abs().amax(dim=2).float().clamp(min=1e-4)
        values.copy_((grouped * (448 / largest)[:, :, None]).view(tokens, hidden))
        torch.mul(largest, 1 / 448, out=scales)
        ids.copy_(own_ids)
        weights.copy_(own_weights)
        dist.send(request, 1)
        dist.recv(reply, 1)
        lines(reply).max()

    def serve():
        dist.recv(request, 0)
        order = ids.view(-1).argsort(stable=True)
        torch.bincount(ids.view(-1), minlength=EXPERTS)
        torch.index_select(values.view(torch.uint8), 0, order // TOPK, out=gathered)
        scales.index_select(0, order // TOPK)
        rows = order.argsort().view(tokens, TOPK)
        summed = torch.nn.functional.embedding_bag(rows, y, per_sample_weights=weights.bfloat16(), mode="sum")
        dist.send(summed, 0)

    return repeat(tokens, serve) if side else measure(tokens, round_trip)


def run_side(case, side, cpu, rendezvous, arguments):
    os.sched_setaffinity(0, [cpu])
    torch.set_num_threads(1)
    if case not in (gloo_dense, gloo_routed):
        return case(side, *arguments)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=side, world_size=2)
    result = case(side, *arguments)
    dist.destroy_process_group()
    return result


def run(case, cpus, *arguments):
    """Returns the median and the 99th percentile in microseconds. The sides are forks, to import PyTorch only once."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(2) as pool:
        sides = [(case, side, cpu, f"{folder}/rendezvous", arguments) for side, cpu in enumerate(cpus)]
        return pool.starmap_async(run_side, sides, chunksize=1).get(timeout=600)[0]
