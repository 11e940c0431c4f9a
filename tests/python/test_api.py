import enum
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from conftest import readme_example

import afdlink


@contextmanager
def pair(cluster, group):
    with (
        afdlink.Attention(group, 0, cluster.sockets[0]) as attention,
        afdlink.Ffn(group, 0, cluster.sockets[-1], timeout=30) as ffn,
    ):
        attention.wait_ready()
        yield attention, ffn


def small(name, **moe):
    return afdlink.Group(name, 1, 1, hidden=4, max_tokens=8, dtype="float32", moe=afdlink.Moe(4, 2, **moe))


def quantise(x):
    groups = [group.float() for group in x.split(128, dim=1)]
    largest = [group.abs().amax(dim=1, keepdim=True).clamp(min=1e-4) for group in groups]
    values = torch.cat([group * (torch.tensor(448.0) / a) for group, a in zip(groups, largest, strict=True)], dim=1)
    return values.to(torch.float8_e4m3fn), torch.cat(largest, dim=1) * torch.tensor(1 / 448)


def same_bits(a, b):
    return (
        a.dtype == b.dtype and a.shape == b.shape and torch.equal(*(t.contiguous().view(torch.uint8) for t in (a, b)))
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("wire", [None, "fp8_e4m3", "quantised already"])
def test_routed_exchange_matches_pytorch_bit_for_bit(cluster, name, dtype, wire):
    torch.manual_seed(0)
    tokens, hidden, topk = 33, 1000, 3
    moe = afdlink.Moe(experts=7, topk=topk, wire=wire and "fp8_e4m3")
    x = (torch.randn(tokens, hidden) * torch.logspace(-6, 3, tokens)[:, None]).to(dtype)
    ids = torch.rand(tokens, 7).topk(topk).indices
    weights = torch.rand(tokens, topk).to(dtype)
    values, scales = quantise(x) if wire else (x, None)
    order = ids.flatten().argsort(stable=True)

    with pair(cluster, afdlink.Group(name, 1, 1, hidden, 64, dtype=dtype, moe=moe)) as (attention, ffn):
        if wire == "quantised already":
            attention.dispatch(values, ids.int(), weights.float(), stage=2, layer=5, scales=scales)
        else:
            attention.dispatch(x, ids, weights, stage=2, layer=5)
        batch = ffn.receive()
        assert (batch.kind, batch.layer, batch.senders, batch.stages) == ("routed", 5, [0], [2])
        assert batch.experts.tolist() == list(range(7))
        assert torch.equal(batch.counts, ids.flatten().bincount(minlength=7))
        assert torch.equal(batch.offsets, batch.counts.cumsum(0) - batch.counts)
        assert same_bits(batch.tokens.view(torch.uint8), values.view(torch.uint8)[order // topk])
        assert same_bits(batch.scales, scales[order // topk]) if wire else batch.scales is None

        y = torch.randn(tokens * topk, hidden).to(dtype)
        ffn.respond(batch, y)
        expected = torch.zeros(tokens, hidden)
        for k, rows in enumerate(order.argsort().view(tokens, topk).T):
            expected += weights[:, k, None].float() * y[rows].float()
        assert same_bits(attention.combine(stage=2), expected.to(dtype))


def test_batch_larger_than_the_cache_is_gathered_whole(cluster, name):
    group = afdlink.Group(name, 1, 1, 2881, 1024, stages=1, moe=afdlink.Moe(16, 4))
    x = torch.randn(1024, 2881).bfloat16()
    ids = torch.rand(1024, 16).topk(4).indices
    with pair(cluster, group) as (attention, ffn):
        attention.dispatch(x, ids, torch.ones(1024, 4))
        assert torch.equal(ffn.receive().tokens, x[ids.flatten().argsort(stable=True) // 4])


def test_no_tokens(cluster, name):
    with pair(cluster, small(name, wire="fp8_e4m3")) as (attention, ffn):
        handle = attention.dispatch(torch.empty(0, 4), torch.empty(0, 2, dtype=torch.int64), torch.empty(0, 2))
        batch = ffn.receive()
        assert (batch.tokens.shape, batch.scales.shape) == ((0, 4), (0, 1))
        ffn.respond(batch, torch.empty(0, 4))
        assert attention.combine(handle).shape == (0, 4)


def test_dense_takes_any_dlpack_tensor(cluster, name):
    frozen = np.arange(6.0)
    frozen.flags.writeable = False
    tensors = [
        torch.arange(24).view(4, 6).T,
        torch.tensor(True),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.randn(5, requires_grad=True),
        torch.ones(2, 0, 3, dtype=torch.float8_e5m2),
        torch.ones(1).expand(4, 2),
        np.arange(12, dtype=np.int16).reshape(3, 4)[::-1, ::2],
        frozen,
    ]
    with pair(cluster, small(name)) as (attention, ffn):
        handle = attention.send(tensors)
        batch = ffn.receive()
        assert batch.kind == "dense"
        ffn.respond(batch, batch.tensors)
        for sent, back in zip(tensors, attention.wait(handle)[0], strict=True):
            expected = sent if isinstance(sent, torch.Tensor) else torch.from_numpy(sent.copy())
            assert (back.dtype, back.shape, back.tolist()) == (expected.dtype, expected.shape, expected.tolist())


def test_returned_tensors_are_the_callers_own(cluster, name):
    kept = []
    with pair(cluster, afdlink.Group(name, 1, 1, 8192, 8, dtype="float32", moe=afdlink.Moe(1, 1))) as (attention, ffn):
        x = torch.empty(8, 8192)
        for value in range(4):
            handle = attention.dispatch(x.fill_(value), torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1))
            x.fill_(-1)
            batch = ffn.receive()
            ffn.respond(batch, batch.tokens)
            kept += [batch.tokens, attention.combine(handle)]
            handle = attention.send([x.fill_(value)])
            batch = ffn.receive()
            ffn.respond(batch, batch.tensors)
            kept += [batch.tensors[0][0], attention.wait(handle)[0][0]]
    del attention, ffn, batch
    gc.collect()
    assert [tensor.add_(1).unique().item() for tensor in kept] == [value + 1 for value in range(4) for _ in range(4)]


def test_borrowed_and_in_place_tensors_outlive_their_ranks(cluster, name):
    with pair(cluster, small(name)) as (attention, ffn):
        (request,) = attention.reserve([((3,), torch.int16)])
        handle = attention.send([request.fill_(7)])
        batch = ffn.receive(copy=False)
        (reply,) = ffn.reserve(batch, 0, [((3,), torch.int16)])
        ffn.respond(batch, {0: [torch.add(batch.tensors[0][0], 1, out=reply)]})
        views = [request, batch.tensors[0][0], reply, attention.wait(handle, copy=False)[0][0]]
    del attention, ffn, batch
    gc.collect()
    assert [view.tolist() for view in views] == [[7] * 3, [7] * 3, [8] * 3, [8] * 3]


def test_wrong_out_is_refused_and_nothing_is_lost(cluster, name):
    group = small(name)
    with pair(cluster, group) as (attention, ffn):
        handle = attention.dispatch(torch.ones(3, 4), torch.tensor([[0, 1]] * 3), torch.ones(3, 2))
        for wrong in (torch.empty(7, 4), torch.empty(8, 4, dtype=torch.float16), torch.empty(4, 8).T, {0: []}):
            with pytest.raises(afdlink.InvalidArgument):
                ffn.receive(align=4, out=wrong)
        rows = torch.empty(group.capacity(0, align=4), 4)
        batch = ffn.receive(align=4, out=rows)
        assert batch.tokens.data_ptr() == rows.data_ptr()
        assert batch.tokens[:, 0].tolist() == [1, 1, 1, 0] * 2
        with pytest.raises(ValueError, match=r"y must be float32 \[8, 4\], not float32 \[6, 4\]"):
            ffn.respond(batch, torch.ones(6, 4))
        ffn.respond(batch, batch.tokens)
        with pytest.raises(afdlink.InvalidArgument, match="contiguous"):
            attention.combine(handle, out=torch.empty(4, 3).T)
        out = torch.empty(3, 4)
        assert attention.combine(handle, out=out) is out
        assert out.unique().item() == 2

        handle = attention.send([torch.ones(2)])
        with pytest.raises(afdlink.InvalidArgument, match=r"float32 \[2\], not float32 \[3\]"):
            ffn.receive(out={0: [torch.empty(3)]})
        batch = ffn.receive(out={0: [torch.empty(2)]})
        ffn.respond(batch, batch.tensors)
        with pytest.raises(afdlink.InvalidArgument, match="1 tensors for rank 0"):
            attention.wait(handle, out={})
        target = np.zeros(2, dtype=np.float32)
        attention.wait(handle, out={0: [target]})
        assert target.tolist() == [1, 1]


def test_errors_are_typed(cluster, name):
    group = small(name)
    with pair(cluster, group) as (attention, ffn):
        with pytest.raises(afdlink.InvalidArgument, match="list of tensors"):
            attention.send(torch.ones(2, 2))
        with pytest.raises(afdlink.InvalidArgument, match="not list"):
            attention.send([[1, 2]])
        with pytest.raises(afdlink.InvalidArgument, match="9 dimensions"):
            attention.send([torch.ones([1] * 9)])
        with pytest.raises(afdlink.InvalidArgument, match="stage is 1099511627776"):
            attention.send([], stage=1 << 40)
        with pytest.raises(afdlink.InvalidArgument, match="timeout is nan"):
            ffn.receive(timeout=float("nan"))
        with pytest.raises(afdlink.SpecMismatch, match="activation is gelu here and silu"):
            afdlink.Ffn(small(name, activation="gelu"), 0, cluster.sockets[0])
        with pytest.raises(afdlink.Unavailable, match="cuda:99"):
            afdlink.Ffn(group, 0, device="cuda:99")

        handle = attention.send([], layer=3)
        with pytest.raises(TimeoutError, match="ffn 0"):
            attention.wait(handle, timeout=0.01)
        batch = ffn.receive()
        assert ffn.pending() == [(0, 0, 3)]
        ffn.fail(batch, "!" + "é" * 400)
        with pytest.raises(afdlink.RemoteError, match="!éé"):
            attention.wait(handle)
        handle = attention.send([])
        ffn.close()
        with pytest.raises(afdlink.PeerLost, match="ffn 0"):
            attention.wait(handle)
    with pytest.raises(afdlink.Unavailable, match="closed"):
        attention.send([])


def test_missing_server_is_named(tmp_path):
    with pytest.raises(afdlink.Unavailable, match=r"none\.sock.*afdlink up"):
        afdlink.Attention(small("g"), 0, tmp_path / "none.sock")


def test_group_is_a_checked_value():
    activations = enum.Enum("Activations", {"SILU": "silu"})
    group = afdlink.Group("g", 1, 2, 8, 4, dtype=torch.float16, moe=afdlink.Moe(3, 2, activation=activations.SILU))
    assert pickle.loads(pickle.dumps(group)) == afdlink.Group("g", 1, 2, 8, 4, dtype="float16", moe=afdlink.Moe(3, 2))
    assert (group.experts(0), group.experts(1), group.capacity(1)) == ([0, 1], [2], 4)
    with pytest.raises(afdlink.InvalidArgument, match="dtype is 'int8'; choose from bfloat16"):
        afdlink.Group("g", 1, 1, 8, 4, dtype="int8")
    with pytest.raises(afdlink.InvalidArgument, match="ffn_ranks is 65; it must be from 1 to 64"):
        afdlink.Group("g", 1, 65, 8, 4)


def test_waits_release_the_gil_and_yield_to_ctrl_c(cluster, name):
    with pair(cluster, small(name)) as (attention, ffn):
        server = threading.Thread(target=lambda: ffn.respond(ffn.receive(), {0: []}))
        server.start()
        assert attention.wait(attention.send([])) == {0: []}
        server.join()

        handle = attention.send([])
        interrupter = threading.Thread(target=lambda: (ffn.receive(), os.kill(os.getpid(), signal.SIGINT)))
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            (interrupter.start(), attention.wait(handle, timeout=3600))
        signal.signal(signal.SIGINT, previous)
        interrupter.join()
        attention.cancel(handle)


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120, check=True)


def test_forked_child_and_waiting_daemon_thread_do_not_disturb_an_exit(cluster, name):
    script = f"""
import afdlink, os, sys, threading
group = afdlink.Group({name!r}, 1, 1, 4, 4)
attention = afdlink.Attention(group, 0, {cluster.sockets[0]!r})
if os.fork() == 0:
    with attention:
        sys.exit()
assert os.wait()[1] == 0
ffn = afdlink.Ffn(group, 0, {cluster.sockets[-1]!r})
handle = attention.send([])
ffn.respond(ffn.receive(), {{0: []}})
print(attention.wait(handle))
threading.Thread(target=ffn.receive, daemon=True).start()
"""
    assert run_python("-c", script).stdout == "{0: []}\n"


def test_readme_example_runs():
    assert run_python("-c", readme_example()).stdout == "tensor([[2., 2., 2., 2., 2., 2., 2., 2.]])\n"
