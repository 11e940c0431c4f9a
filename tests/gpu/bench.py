"""Times the GPU kernels against the device's copy bandwidth, and against the same steps in PyTorch.

    python tests/gpu/bench.py [--device cuda:0]

Everything is replayed from graphs, PyTorch's steps too. A kernel's time is its median in PyTorch's profiler. With
--device emulated32 it is a dry run at a small shape, which times whole calls on the host and means nothing.
"""

import argparse
import statistics
import time
from contextlib import ExitStack, nullcontext

import torch

import afdlink

EXPERTS, TOPK = 256, 8
# Each step, with the arguments of its kernels. A waiting kernel belongs to no step, and counts in the round trip.
STEPS = {"pack": ["Pack"], "permute": ["Plan", "Permute"], "reduce": ["Reduce"], "combine": ["Combine"]}


class Timer:
    def __init__(self, on_gpu):
        self.on_gpu = on_gpu
        self.repeats = 20 if on_gpu else 1

    def graph(self, function, stream=None):
        """Returns a function that runs `function` self.repeats times."""
        if not self.on_gpu:
            return function
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(self.repeats):
                function()

        def replay():
            with torch.cuda.stream(stream) if stream else nullcontext():
                graph.replay()

        return replay

    def settle(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def replay_us(self, *graphs):
        """The median time of one repeat."""
        times = []
        for _ in range(15 if self.on_gpu else 1):
            self.settle()
            start = time.perf_counter()
            for _ in range(self.repeats // 2 or 1):
                for graph in graphs:
                    graph()
            self.settle()
            times.append((time.perf_counter() - start) / (self.repeats // 2 or 1))
        return statistics.median(times) / self.repeats * 1e6

    def us(self, function):
        function()
        return self.replay_us(self.graph(function))

    def step_us(self, calls):
        """`calls` are the four of an exchange."""
        if not self.on_gpu:
            return {step: self.replay_us(call) for step, call in zip(STEPS, calls, strict=True)}
        graph = self.graph(lambda: [call() for call in calls])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            graph()
            self.settle()

        def kernel_us(name):
            return statistics.median(e.device_time for e in profile.events() if f"afdlink::gpu::{name}>" in e.name)

        return {step: sum(map(kernel_us, names)) for step, names in STEPS.items()}


def torch_pack(x, quantised):
    if not quantised:
        return x.clone(), None
    groups = x.float().unflatten(1, (-1, 128))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-4)
    rows = (groups * (largest.new_full((), 448.0) / largest)).to(torch.float8_e4m3fn)
    return rows.flatten(1).view(torch.uint8), largest.squeeze(2) * (1 / 448)


def torch_permute(rows, scales, ids):
    experts, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(EXPERTS + 1, device=ids.device))
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    source = order // TOPK
    return rows[source], None if scales is None else scales[source], offsets, places


def torch_reduce(y, places, weights):
    return (y[places].unflatten(0, weights.shape).float() * weights[..., None]).sum(1).to(y.dtype)


def torch_steps(timer, x, ids, weights, y, quantised, wrap):
    """Returns each step's time and the whole's, and the result. With one FFN rank, combine is a copy."""
    pack, permute, reduce = map(wrap, (torch_pack, torch_permute, torch_reduce))
    packed = pack(x, quantised)
    places = permute(*packed, ids)[3]
    reply = reduce(y, places, weights)
    calls = [lambda: pack(x, quantised), lambda: permute(*packed, ids), lambda: reduce(y, places, weights), reply.clone]
    times = {step: timer.us(call) for step, call in zip(STEPS, calls, strict=True)}
    return times | {"round trip": timer.us(lambda: [call() for call in calls])}, reply


def afdlink_steps(timer, attention, ffn, x, ids, weights, y):
    batches, result = [], torch.empty_like(x)
    calls = [
        lambda: attention.dispatch(x, ids, weights),
        lambda: batches.append(ffn.receive(stage=0, layer=0)),
        lambda: ffn.respond(batches.pop(), y),
        lambda: attention.combine(stage=0, out=result),
    ]
    times = timer.step_us(calls)
    times["round trip"] = timer.us(lambda: [call() for call in calls])
    if timer.on_gpu:
        ask = timer.graph(lambda: [calls[0](), calls[3]()], torch.cuda.Stream())
        answer = timer.graph(lambda: [calls[1](), calls[2]()], torch.cuda.Stream())
        times["on two streams"] = timer.replay_us(ask, answer)
    attention.check()
    ffn.check()
    return times, result


def measure(timer, socket, device, hidden, tokens, wire, copy_rate):
    group = afdlink.Group(f"{tokens} {wire}", 1, 1, hidden, tokens, stages=1, moe=afdlink.Moe(EXPERTS, TOPK, wire))
    with ExitStack() as stack:
        attention = stack.enter_context(afdlink.Attention(group, 0, socket, device, timeout=10, memory="device"))
        ffn = stack.enter_context(afdlink.Ffn(group, 0, socket, device, timeout=10, memory="device"))
        attention.wait_ready()
        ffn.wait_ready()
        x = torch.randn(tokens, hidden, device=attention.device).bfloat16()
        weights, ids = torch.rand(tokens, EXPERTS, device=x.device).topk(TOPK)
        y = torch.randn(tokens * TOPK, hidden, device=x.device).bfloat16()
        ours, result = afdlink_steps(timer, attention, ffn, x, ids, weights, y)
    eager, expected = torch_steps(timer, x, ids, weights, y, wire is not None, lambda function: function)
    torch.compiler.reset()
    compiled, _ = torch_steps(timer, x, ids, weights, y, wire is not None, lambda f: torch.compile(f, dynamic=False))
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=2e-2)

    plain, sent = 2 * hidden * tokens, (hidden + hidden // 32 if wire else 2 * hidden) * tokens
    moved = {"pack": plain + sent, "permute": sent * (1 + TOPK), "reduce": plain * (TOPK + 1), "combine": 2 * plain}
    print(f"\n{tokens} tokens of {hidden}, top-{TOPK}, {wire or 'bfloat16'} out and bfloat16 back")
    print(f"{'µs':<16}{'afdlink':>10}{'of copy':>9}{'eager':>10}{'compiled':>10}{'lead':>8}")
    for step, us in ours.items():
        share = moved.get(step, sum(moved.values())) / us / copy_rate
        theirs = [times.get(step, times["round trip"]) for times in (eager, compiled)]
        print(f"{step:<16}{us:>10.1f}{share:>9.0%}{theirs[0]:>10.1f}{theirs[1]:>10.1f}{min(theirs) / us:>7.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    device = parser.parse_args().device
    timer = Timer(on_gpu=not device.startswith("emulated"))
    if timer.on_gpu:
        torch.cuda.set_device(torch.device(device.replace("hip", "cuda")).index or 0)
    source = torch.zeros(
        1 << 29 if timer.on_gpu else 1 << 20, dtype=torch.uint8, device="cuda" if timer.on_gpu else "cpu"
    )
    target = torch.empty_like(source)
    copy_rate = 2 * len(source) / timer.us(lambda: target.copy_(source))  # Bytes read and written per µs.
    name = torch.cuda.get_device_name() if timer.on_gpu else "A dry run on the emulation"
    print(f"{name}: a copy moves {copy_rate / 1e3:.0f} GB/s, reads plus writes")
    hidden, sizes = (7168, (128, 4096)) if timer.on_gpu else (256, (16,))
    with afdlink.local_cluster() as cluster:
        for tokens in sizes:
            for wire in ("fp8_e4m3", None):
                measure(timer, cluster.sockets[0], device, hidden, tokens, wire, copy_rate)


if __name__ == "__main__":
    main()
