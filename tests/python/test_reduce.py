"""Reduce groups and timings, through Python and the inline socket."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from inline_client import Error, Rank, Tensor

import afdlink

SPEC = {"attention_ranks": 1, "ffn_ranks": 3, "hidden": 256, "max_tokens": 16}
MOE = {"experts": 3, "topk": 3, "reduce_groups": [[2, 0]]}


def serve(ffn):
    batch = ffn.receive()
    ffn.respond(batch, batch.tokens)


@pytest.fixture
def serving(cluster, name):
    """The group, whose FFN ranks answer one request with the tokens themselves."""
    group = afdlink.Group(name, **SPEC, moe=afdlink.Moe(**MOE))
    ranks = [afdlink.Ffn(group, rank, cluster.sockets[-1], timeout=60, sum_wait=60) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        served = pool.map(serve, ranks)
        yield group
        list(served)


def inputs():
    return torch.randn(16, 256).bfloat16(), torch.arange(3).repeat(16, 1), torch.rand(16, 3)


def expected(x, weights):
    replies = [(x.float() * weights[:, [k]]).bfloat16().float() for k in range(3)]
    return ((replies[0] + replies[2]).bfloat16().float() + replies[1]).bfloat16()


def test_a_group_is_added_and_rounded_first(cluster, serving):
    x, ids, weights = inputs()
    with afdlink.Attention(serving, 0, cluster.sockets[0]) as attention:
        handle = attention.dispatch(x, ids, weights)
        with pytest.raises(afdlink.InvalidArgument, match="no timings"):
            attention.timings(handle)
        assert torch.equal(attention.combine(handle), expected(x, weights))
        timings = attention.timings(handle)
    assert sorted(timings.ffn) == [0, 1, 2]
    assert 0 < timings.pack + timings.ffn[2].compute + timings.combine < timings.total


def test_the_same_on_the_inline_socket(cluster, name, serving):
    x, _, weights = arguments = inputs()
    attention = Rank(cluster.sockets[0], SPEC | {"name": name, "moe": MOE}, "attention", 0)
    with pytest.raises(Error, match="has had no request"):
        attention.call("timings")
    attention.call(
        "dispatch", [Tensor(str(t.dtype)[6:], t.shape, t.view(torch.uint8).numpy().tobytes()) for t in arguments]
    )
    (result,) = attention.call("combine")["tensors"]
    assert torch.equal(torch.frombuffer(result.data, dtype=torch.bfloat16), expected(x, weights).flatten())
    timings = attention.call("timings")
    assert [pair["rank"] for pair in timings["ffn"]] == [0, 1, 2]
    assert 0 < timings["ffn"][1]["compute"] < timings["total"]
    attention.close()


@pytest.mark.parametrize(("groups", "message"), [([[0, 1], [1, 2]], "lists ffn 1 twice"), ([[0, 3]], "is 3")])
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(afdlink.InvalidArgument, match=message):
        afdlink.Group("g", **SPEC, moe=afdlink.Moe(3, 3, reduce_groups=groups))


def test_ranks_must_agree_on_the_groups(cluster, name):
    def attach(rank, groups):
        group = afdlink.Group(name, **SPEC, moe=afdlink.Moe(3, 3, reduce_groups=groups))
        return afdlink.Ffn(group, rank, cluster.sockets[0])

    with attach(0, [[0, 2]]), attach(1, [[1], [2, 0]]), pytest.raises(afdlink.SpecMismatch, match="reduce_groups"):
        attach(2, [[0, 1]])


def test_a_group_says_what_memory_it_takes():
    group = afdlink.Group("g", attention_ranks=64, ffn_ranks=32, hidden=7168, max_tokens=128)
    block = 128 * 7168 * 2 + 65536
    assert 3 * block < group.mirror_bytes("ffn") < 1.05 * 3 * block
    assert 64 * 3 * block < group.outbox_bytes("ffn") < 1.05 * 64 * 3 * block
    assert group.mirror_bytes("attention") < group.outbox_bytes("attention") < 1.1 * 3 * block
    with pytest.raises(afdlink.InvalidArgument, match="role"):
        group.outbox_bytes("experts")
