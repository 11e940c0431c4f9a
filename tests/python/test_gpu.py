"""GPU ranks through Python: on the emulation, or with AFDLINK_TEST_DEVICE=cuda on the first GPU."""

import math
import os
import signal
import subprocess

import numpy as np
import pytest
import torch
from conftest import DEVICE, EXECUTABLE

import afdlink

ON_GPU = not DEVICE.startswith("emulated")


def make_group(name, attention_ranks=1, **fields):
    fields = {"hidden": 256, "max_tokens": 16, "moe": afdlink.Moe(experts=8, topk=2)} | fields
    return afdlink.Group(name, attention_ranks, 1, **fields)


@pytest.fixture
def attach(cluster):
    """Gives a group's first attention rank and its FFN rank, ready, and closes them afterwards."""
    ranks = []

    def both(group, device=DEVICE):
        memory = "device" if len(cluster.sockets) == 1 and device != "cpu" else "auto"
        ranks.append(afdlink.Attention(group, 0, cluster.sockets[0], device, memory=memory))
        ranks.append(afdlink.Ffn(group, 0, cluster.sockets[-1], device, timeout=30, memory=memory))
        ranks[-2].wait_ready()
        if group.attention_ranks == 1:
            ranks[-1].wait_ready()
        return ranks[-2:]

    yield both
    for rank in ranks:
        rank.close()


def inputs(tokens, device, seed=0):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, 256, generator=random).bfloat16()
    ids = torch.randint(-1, 8, (tokens, 2), generator=random)
    return [tensor.to(device) for tensor in (x, ids, torch.rand(tokens, 2, generator=random))]


def experts(batch):
    """Expert e multiplies by e + 1. It never asks the host, so it can be captured."""
    rows = torch.arange(len(batch.tokens), device=batch.tokens.device)
    owner = torch.searchsorted(batch.offsets + batch.counts, rows, right=True)
    x = batch.tokens.float() if batch.scales is None else batch.tokens.float() * batch.scales.repeat_interleave(128, 1)
    return (x * (owner[:, None] + 1)).bfloat16()


def exchange(attention, ffn, arguments, **options):
    handle = attention.dispatch(*arguments, stage=1, layer=5)
    batch = ffn.receive(**options)
    ffn.respond(batch, experts(batch))
    return batch, attention.combine(handle)


def replayable(function):
    if not ON_GPU:
        return function  # PyTorch cannot capture the emulation; the C++ tests replay it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def settle(rank):
    if ON_GPU:
        torch.cuda.synchronize()
    rank.check()


@pytest.mark.parametrize("wire", [None, "fp8_e4m3"])
@pytest.mark.parametrize("options", [{}, {"stage": 1, "align": 4}, {"stage": 1, "on_host": True}], ids=str)
def test_routed_exchange_has_the_bits_of_the_cpu(attach, name, wire, options):
    moe = afdlink.Moe(experts=8, topk=2, wire=wire)
    on_cpu, ranks = attach(make_group("cpu" + name, moe=moe), "cpu"), attach(make_group(name, moe=moe))
    for tokens in (0, 1, 16):
        expected_batch, expected = exchange(*on_cpu, inputs(tokens, "cpu"), **options)
        batch, result = exchange(*ranks, inputs(tokens, ranks[0].device), **options)
        assert result.device == batch.counts.device == ranks[0].device
        assert torch.equal(result.cpu(), expected)
        assert (batch.kind, batch.layer, batch.senders, batch.stages) == ("routed", 5, [0], [1])
        for field in ("experts", "offsets", "counts", "live", "layer_tensor"):
            assert torch.equal(getattr(batch, field).cpu(), getattr(expected_batch, field))


def test_thousand_replays_with_changing_inputs(attach, name):
    on_cpu, (attention, ffn) = attach(make_group("cpu" + name), "cpu"), attach(make_group(name))
    arguments = inputs(3, attention.device)
    result = torch.empty_like(arguments[0])
    exchange(attention, ffn, arguments, stage=1)  # PyTorch wants its kernels loaded before a capture.
    step = replayable(lambda: result.copy_(exchange(attention, ffn, arguments, stage=1, layer=5, max_tokens=3)[1]))
    for seed in range(1000 if ON_GPU else 50):
        fresh = inputs(3, "cpu", seed)
        for target, source in zip(arguments, fresh, strict=True):
            target.copy_(source)
        step()
        assert torch.equal(result.cpu(), exchange(*on_cpu, fresh)[1])
    settle(attention)


def test_dense_exchange_with_and_without_out(attach, name):
    attention, ffn = attach(make_group(name, moe=None))
    device = attention.device
    sent = [torch.arange(6, device=device).reshape(2, 3).t(), torch.ones(5, dtype=torch.bfloat16, device=device)]
    handle = attention.send(sent)
    batch = ffn.receive(stage=0)
    assert batch.kind == "dense"
    assert all(map(torch.equal, batch.tensors[0], sent))
    (reply,) = ffn.reserve(batch, 0, [((4,), torch.float16)])
    ffn.respond(batch, {0: [reply.fill_(3)]})
    assert attention.wait(handle)[0][0].tolist() == [3] * 4

    (request,) = attention.reserve([((7,), torch.int32)])
    held, result = torch.zeros_like(request), torch.zeros_like(request)

    def step():
        attention.send([request])
        batch = ffn.receive(stage=0, out={0: [held]})
        ffn.respond(batch, {0: [held + 1]})
        attention.wait(stage=0, out={0: [result]})

    step()
    replay = replayable(step)
    for value in range(3):
        request.fill_(value)
        replay()
        assert result.tolist() == [value + 1] * 7


def test_failure_on_the_device_gives_nan_and_is_raised_once(attach, name):
    attention, ffn = attach(make_group(name))
    arguments = inputs(2, attention.device)
    handle = attention.dispatch(*arguments)
    assert attention.combine(handle, timeout=0.01).isnan().all()
    with pytest.raises(afdlink.Timeout, match="ffn 0"):
        attention.check()
    ffn.fail(ffn.receive(), "no room")
    attention.combine(handle)
    with pytest.raises(afdlink.RemoteError, match="no room"):
        settle(attention)

    assert ffn.receive(stage=2, timeout=0.01).counts.sum() == 0
    with pytest.raises(afdlink.Timeout, match="stage 2"):
        ffn.check()
    assert not exchange(attention, ffn, arguments)[1].isnan().any()


def test_wrong_arguments_are_refused_and_lose_no_request(attach, name):
    attention, ffn = attach(make_group(name))
    x, ids, weights = inputs(2, attention.device)
    with pytest.raises(afdlink.InvalidArgument, match="is on meta"):
        attention.dispatch(x.to("meta"), ids, weights)
    with pytest.raises(afdlink.InvalidArgument, match="DLPack"):
        attention.dispatch([[0.0]], ids, weights)
    with pytest.raises(afdlink.InvalidArgument, match="list of tensors"):
        attention.send(x)
    handle = attention.dispatch(x, ids if ON_GPU else np.asarray(ids), weights)
    with pytest.raises(afdlink.InvalidArgument, match="does not suit"):
        ffn.receive(out={0: [x]})
    with pytest.raises(afdlink.InvalidArgument, match="tokens"):
        ffn.receive(stage=0, out=x[:1])
    with pytest.raises(afdlink.InvalidArgument, match="pass stage"):
        ffn.receive(layer=0)
    assert ffn.pending() == [(0, 0, 0)]
    batch = ffn.receive(out=x.new_empty(40, 256))
    ffn.respond(batch, batch.tokens)
    assert attention.combine(handle, out=x) is x


def test_ctrl_c_ends_a_wait_on_the_host(attach, name):
    _, ffn = attach(make_group(name))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(KeyboardInterrupt):
        ffn.receive(timeout=math.inf)
    signal.signal(signal.SIGALRM, previous)


def test_status_shows_each_ranks_memory_and_why(cluster, name):
    with afdlink.Attention(make_group(name), 0, cluster.sockets[0], DEVICE, memory="host"):
        command = [EXECUTABLE, "status", "--scheduler", cluster.scheduler]
        status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "with its blocks in host memory: memory is host" in status


def test_server_loads_no_gpu_runtime():
    linked = subprocess.run(["ldd", os.fspath(EXECUTABLE)], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in linked
    assert not [name for name in ("cuda", "amdhip", "hsa") if name in linked]
