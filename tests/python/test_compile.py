"""The calls under torch.compile. Most tests stop short of Inductor, which takes seconds for each graph."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from conftest import DEVICE

import afdlink
from afdlink.ops import TracedFfn

HIDDEN = 256
BACKEND = os.environ.get("AFDLINK_TEST_COMPILER", "aot_eager")
on_each_device = pytest.mark.parametrize("device", ["cpu", DEVICE])


@pytest.fixture(scope="module")
def socket():
    with afdlink.local_cluster() as running:
        yield running.sockets[0]


@pytest.fixture
def attach(socket, name):
    """Gives a new group's first attention rank and its FFN rank."""
    torch.compiler.reset()
    with ExitStack() as ranks:

        def both(device="cpu", wire=None, attention_ranks=1):
            group = afdlink.Group(name, attention_ranks, 1, HIDDEN, 16, moe=afdlink.Moe(experts=4, topk=2, wire=wire))
            attention = ranks.enter_context(afdlink.Attention(group, 0, socket, device))
            ffn = ranks.enter_context(afdlink.Ffn(group, 0, socket, device, timeout=30))
            attention.wait_ready()
            return attention, ffn

        yield both


def compiled(function, backend=BACKEND, **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def inputs(tokens, device):
    random = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, HIDDEN, generator=random).bfloat16()
    ids = torch.randint(-1, 4, (tokens, 2), generator=random)
    return [tensor.to(device) for tensor in (x, ids, torch.rand(tokens, 2, generator=random))]


def experts(batch):
    """Expert e multiplies by e + 1."""
    rows = torch.arange(len(batch.tokens), device=batch.tokens.device)
    owner = (rows[:, None] >= batch.offsets + batch.counts).sum(1, keepdim=True)
    x = batch.tokens.float() if batch.scales is None else batch.tokens.float() * batch.scales.repeat_interleave(128, 1)
    return (x * (owner + 1)).bfloat16()


def serve(ffn, stage=0):
    batch = ffn.receive(stage, [0])
    ffn.respond(batch, experts(batch))
    return batch.layer


def eagerly(attention, ffn, *arguments):
    handle = attention.dispatch(*arguments)
    serve(ffn)
    return attention.combine(handle)


@on_each_device
def test_inductor_keeps_every_exchange_in_order_and_gives_the_same_bits(attach, device):
    attention, ffn = attach(device)

    def step(x, ids, weights):
        first = attention.dispatch(x, ids, weights, stage=0, layer=0)
        second = attention.dispatch(x, ids, weights, stage=1, layer=1)
        y = attention.combine(first)
        third = attention.dispatch(x, ids, weights, stage=0, layer=2)  # Only the order ties it to the first.
        attention.combine(second)  # Nothing uses its result.
        return attention.combine(attention.dispatch(y, ids, weights, stage=1, layer=3)), attention.combine(third)

    def run(function, tokens):
        def serve_all():
            ffn.wait_ready()
            return [serve(ffn, stage) for stage in (0, 1, 0, 1)]

        function_inputs = inputs(tokens, attention.device)
        with ThreadPoolExecutor(1) as pool:
            layers = pool.submit(serve_all)
            results = function(*function_inputs)
        assert layers.result() == [0, 1, 2, 3]
        return results

    fast = compiled(step, "inductor", dynamic=True)
    for tokens in (5, 16):
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            torch.testing.assert_close(run(fast, tokens), run(step, tokens), rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("wire", [None, "fp8_e4m3"])
def test_both_roles_of_a_routed_exchange_compile(attach, device, wire):
    attention, ffn = attach(device, wire)
    traced = TracedFfn(ffn)
    rows = ffn.group.capacity(0, align=4)

    def step(x, ids, weights):
        handle = attention.dispatch(x, ids, weights, stage=2, layer=7)
        tokens = x.new_empty((rows, HIDDEN), dtype=torch.float8_e4m3fn if wire else x.dtype)
        batch = traced.receive(2, (tokens, weights.new_empty(rows, 2)) if wire else tokens, align=4)
        padded = (batch.counts + 3) // 4 * 4
        traced.respond(batch, experts(batch))
        return attention.combine(handle), batch.layer_tensor, batch.counts, batch.offsets + padded, batch.experts

    for tokens in (9, 0):
        arguments = inputs(tokens, attention.device)
        y, layer, counts, ends, ids = compiled(step)(*arguments)
        assert torch.equal(y, eagerly(attention, ffn, *arguments))
        assert (layer.item(), ids.tolist()) == (7, [0, 1, 2, 3])
        assert counts.tolist() == [(arguments[1] == expert).any(1).sum() for expert in range(4)]
        assert torch.equal(ends, ((counts + 3) // 4 * 4).cumsum(0))


@on_each_device
def test_both_roles_of_a_dense_exchange_compile(attach, device):
    attention, ffn = attach(device, attention_ranks=2)
    traced = TracedFfn(ffn)

    def step(a, b):
        handle = attention.send([a.T, b], stage=1, layer=3, to=[0])
        places = {sender: [a.new_ones(3, 2), torch.ones_like(b)] for sender in (0, 1)}
        batch = traced.receive(1, places, senders=[0])
        traced.respond(batch, {sender: [own[0] * 2] for sender, own in batch.tensors.items()})
        return attention.wait(handle, {0: [a.new_empty(3, 2)]}), batch.tensors, batch.live, batch.layer_tensor

    a = torch.arange(6.0, device=attention.device, requires_grad=True).view(2, 3)
    b = torch.arange(4, device=attention.device)
    replies, tensors, live, layer = compiled(step)(a, b)
    torch.testing.assert_close(replies, {0: [a.T * 2]})
    torch.testing.assert_close(tensors, {0: [a.T, b], 1: [a.T * 0, b * 0]})
    assert (live.tolist(), layer.item()) == ([1, 0], 3)


@on_each_device
def test_a_request_may_begin_or_end_outside_compiled_code(attach, device):
    attention, ffn = attach(device)
    arguments = inputs(6, attention.device)
    expected = eagerly(attention, ffn, *arguments)
    dispatch = compiled(lambda *own: attention.dispatch(*own, stage=1, layer=4))
    out = torch.empty_like(expected)
    by_handle = compiled(lambda handle: attention.combine(handle))
    by_stage = compiled(lambda _: attention.combine(stage=1))
    into_out = compiled(lambda _: attention.combine(stage=1, out=out))

    def dispatch_eagerly(*own):
        return attention.dispatch(*own, stage=1, layer=4)

    for begin, end in [
        (dispatch, attention.combine),
        (dispatch, by_handle),
        (dispatch_eagerly, by_stage),
        (dispatch_eagerly, into_out),
    ]:
        handle = begin(*arguments)
        assert (handle.stage, handle.layer, handle.tokens) == (1, 4, 6)
        serve(ffn, 1)
        assert torch.equal(end(handle), expected)
    assert torch.equal(out, expected)

    attention.cancel(dispatch(*arguments))
    assert ffn.pending() == []


def test_what_cannot_be_traced_runs_eagerly_without_fullgraph(attach):
    attention, ffn = attach()

    def step(x, ids, weights):
        handle = attention.dispatch(x * 2, ids, weights)
        torch.compiler.disable(serve)(ffn)
        handle = attention.send([attention.combine(handle)])
        batch = torch.compiler.disable(ffn.receive)()
        torch.compiler.disable(ffn.respond)(batch, batch.tensors)
        return attention.wait(handle)[0][0] + 1

    arguments = inputs(4, "cpu")
    assert torch.equal(torch.compile(step, backend=BACKEND)(*arguments), step(*arguments))


def test_errors_in_compiled_code_keep_their_types(attach):
    attention, ffn = attach(wire="fp8_e4m3")
    traced = TracedFfn(ffn)
    arguments = inputs(3, "cpu")
    with pytest.raises(afdlink.Timeout, match="from ffn 0"):
        compiled(lambda *own: attention.combine(attention.dispatch(*own), timeout=0.01))(*arguments)
    with pytest.raises(afdlink.InvalidArgument, match=r"out must be \(tokens, scales\)"):
        compiled(lambda out: traced.receive(0, out))(torch.empty(32, HIDDEN, dtype=torch.float8_e4m3fn))
    with pytest.raises(afdlink.RemoteError, match="the wire is quantised"):
        compiled(lambda: attention.combine(stage=0))()
    with pytest.raises(Exception, match="pass stage in its place"):
        compiled(lambda handle: attention.combine(handle))(attention.dispatch(*arguments, stage=1))
    with pytest.raises(Exception, match="pass out to wait"):
        compiled(lambda x: attention.wait(attention.send([x])))(arguments[0])


def test_the_ops_do_not_keep_a_rank_attached(socket, name):
    attention = afdlink.Attention(afdlink.Group(name, 1, 1, HIDDEN, 16), 0, socket)
    alive = weakref.ref(attention)
    gc.disable()
    try:
        del attention
        assert alive() is None
    finally:
        gc.enable()
