"""The vLLM connector's own logic, without vLLM. test_vllm.py drives it through the real packages."""

import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import EntryPoint

import pytest
import torch
from conftest import DEVICE, ROOT

import afdlink
from afdlink._vllm_links import AttentionLink, Deployment, FfnLink, Options

HIDDEN, EXPERTS = 24, 5
micro_batch = threading.local()


@pytest.fixture(scope="module")
def socket():
    with afdlink.local_cluster() as running:
        yield running.sockets[0]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as threads:
        yield threads


@pytest.fixture
def connect(socket, name, pool):
    """Gives each role's links, open."""
    links = []

    def all_links(attention_ranks, ffn_ranks, device="cpu"):
        deployment = deploy(attention_ranks, ffn_ranks, name)
        options = Options(socket=str(socket), device=device, timeout=30)
        for rank in range(attention_ranks):
            links.append(AttentionLink(deployment, options, rank, lambda: micro_batch.stage))
        links.extend(FfnLink(deployment, options, rank) for rank in range(ffn_ranks))
        list(pool.map(lambda link: link.open(), links))
        return links[:attention_ranks], links[attention_ranks:]

    yield all_links
    for link in links:
        link.close()


def deploy(attention_ranks, ffn_ranks, name="vllm"):
    return Deployment(name, attention_ranks, ffn_ranks, HIDDEN, torch.bfloat16, EXPERTS, max_tokens=8)


def randn(*shape, device="cpu"):
    return torch.randn(shape, device="cuda" if device == "cuda" else "cpu")


@pytest.mark.parametrize("device", ["cpu", DEVICE])
@pytest.mark.parametrize(
    ("attention_ranks", "ffn_ranks", "steps"),
    [
        (1, 1, [{0: [8]}, {0: [0]}, {0: [3], 1: [2]}]),
        (3, 2, [{0: [1, 8, 3]}, {0: [4, 0, 0], 1: [0, 2, 8]}, {0: [0, 0, 0]}]),
        (4, 1, [{0: [5, 2], 1: [0, 7]}]),  # Two tensor-parallel ranks share each count.
    ],
    ids=["1x1", "3x2", "4x1"],
)
def test_each_rank_gets_its_own_rows_back(connect, pool, device, attention_ranks, ffn_ranks, steps):
    attentions, ffns = connect(attention_ranks, ffn_ranks, device)

    def attend(rank, link):
        for number, counts in enumerate(steps):
            link.expect(counts)
            link.announce(b"%d" % number)
            for layer in range(2):
                sent = {}
                for stage, own in counts.items():
                    tokens = own[rank * len(own) // attention_ranks]
                    x, logits = randn(tokens, HIDDEN, device=device).bfloat16(), randn(tokens, EXPERTS, device=device)
                    link.send(x, logits if layer else None, stage, layer)
                    sent[stage] = (x * logits[:, -1:]).bfloat16() if layer else x * 2
                for stage, expected in sent.items():
                    out = expected.new_empty(expected.shape[::-1]).T if layer else torch.empty_like(expected)
                    link.wait(out, stage)
                    assert torch.equal(out, expected)

    def serve(link):
        for number, counts in enumerate(steps):
            assert link.next_step() == b"%d" % number
            link.expect(counts)
            for layer in range(2):
                for stage in counts:
                    received = link.receive(stage, (EXPERTS, torch.float32) if layer else None)
                    x, logits = received.hidden_states, received.router_logits
                    link.respond(received, (x * logits[:, -1:]).bfloat16() if layer else x * 2)

    work = [pool.submit(attend, *own) for own in enumerate(attentions)] + [pool.submit(serve, link) for link in ffns]
    for future in work:
        future.result()


def test_one_compiled_graph_serves_both_micro_batches(connect, pool):
    (attention,), (ffn,) = connect(1, 1)
    both_sent = threading.Barrier(2, timeout=30)

    def send(x):
        attention.send(x + 1, None, 0, 0)

    def wait(x):
        attention.wait(x, 0)
        return x * 3

    def run(stage, x, meet=both_sent.wait):
        micro_batch.stage = stage
        send(x)
        meet()
        return wait(x.clone())

    def exchange(counts, **options):
        inputs = {stage: randn(own[0], HIDDEN).bfloat16() for stage, own in counts.items()}
        attention.expect(counts)
        ffn.expect(counts)
        results = {stage: pool.submit(run, stage, x, **options) for stage, x in inputs.items()}
        for stage in counts:
            received = ffn.receive(stage)
            ffn.respond(received, received.hidden_states * (stage + 2))
        for stage, x in inputs.items():
            assert torch.equal(results[stage].result(), (x + 1) * (stage + 2) * 3)

    send, wait = (torch.compile(own, fullgraph=True, backend="aot_eager", dynamic=True) for own in (send, wait))
    exchange({0: [4]}, meet=lambda: None)
    with torch.compiler.set_stance("fail_on_recompile"):
        exchange({0: [3], 1: [5]})


def test_every_attention_rank_has_one_ffn_rank_and_the_loads_are_even():
    for attention_ranks in range(1, 20):
        for ffn_ranks in range(1, attention_ranks + 1):
            deployment = deploy(attention_ranks, ffn_ranks)
            runs = [deployment.senders(rank) for rank in range(ffn_ranks)]
            assert [sender for run in runs for sender in run] == list(range(attention_ranks))
            assert all(deployment.ffn_of(sender) == rank for rank, run in enumerate(runs) for sender in run)
            assert max(map(len, runs)) - min(map(len, runs)) <= 1


def test_tensor_parallel_ffn_ranks_must_get_the_same_tokens():
    assert deploy(3, 2).rows_across_ffn_dp([4, 0, 2], tp_size=1) == [5, 2]
    assert deploy(4, 4).rows_across_ffn_dp([4, 3], tp_size=2) == [4, 3]
    with pytest.raises(afdlink.InvalidArgument, match="FFN ranks 0 and 1 are tensor-parallel"):
        deploy(4, 2).rows_across_ffn_dp([4, 4], tp_size=2)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"sockets": "/s"}, "has 'sockets'; afdlink takes group, socket"),
        ({"max_tokens": 1.5}, "not a positive integer"),
        ({"timeout": 0}, "not a positive number"),
        ({"timeout": "5"}, "not a positive number"),
        ({"device": 0}, "not a string"),
    ],
)
def test_bad_options_are_named(raw, message):
    with pytest.raises(afdlink.InvalidArgument, match=message):
        Options.parse(raw)


def test_bad_steps_are_refused(connect):
    with pytest.raises(afdlink.InvalidArgument, match="each of the 3 FFN ranks needs an attention rank"):
        deploy(2, 3)
    (attention,), (ffn,) = connect(1, 1)
    for counts, message in [({0: [9]}, "max_tokens is 8"), ({2: [1]}, "micro-batch 2"), ({0: [1, 1]}, "do not divide")]:
        with pytest.raises(afdlink.InvalidArgument, match=message):
            attention.expect(counts)
    x = randn(3, HIDDEN).bfloat16()
    attention.expect({0: [3]})
    ffn.expect({0: [3]})
    with pytest.raises(afdlink.InvalidArgument, match="has 2 tokens, and the step announced 3"):
        attention.send(x[:2], None, 0, 0)
    with pytest.raises(afdlink.InvalidArgument, match="no token counts for micro-batch 1"):
        attention.send(x, None, 1, 0)
    attention.send(x, None, 0, 0)
    with pytest.raises(afdlink.InvalidArgument, match=r"output is torch.float32 \[3, 24\]"):
        ffn.respond(ffn.receive(0), x.float())
    attention.close()
    with pytest.raises(afdlink.Unavailable, match="closed"):
        attention.send(x, None, 0, 0)


def test_servers_that_disagree_do_not_start(connect, socket):
    (attention,), (ffn,) = connect(1, 1)
    attention.close()
    other = AttentionLink(replace(ffn.deployment, max_tokens=4), Options(socket=str(socket)), 0, int)
    with pytest.raises(afdlink.SpecMismatch, match="max_tokens"):
        other.open()
    assert not other.is_open


def test_senders_that_announce_different_steps_all_fail(connect, pool):
    attentions, (ffn,) = connect(2, 1)
    announced = [pool.submit(link.announce, b"%d" % rank) for rank, link in enumerate(attentions)]
    with pytest.raises(afdlink.InvalidArgument, match="announce different steps"):
        ffn.next_step()
    assert [type(future.exception()) for future in announced] == [afdlink.RemoteError] * 2


def test_a_step_without_one_of_its_senders_fails(connect, pool):
    (survivor, lost), (ffn,) = connect(2, 1)
    lost.close()
    announced = pool.submit(survivor.announce, b"step")
    with pytest.raises(afdlink.PeerLost, match=r"attention ranks \[1\] are lost"):
        ffn.next_step()
    assert isinstance(announced.exception(), afdlink.RemoteError)


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_the_ffn_side_waits_through_a_restart_between_steps_until_it_is_closed(connect, pool, device):
    (attention,), (ffn,) = connect(1, 1, device)
    attention.expect({0: [2]})
    ffn.expect({0: [2]})
    for message in (b"first life", b"second life"):
        step = pool.submit(ffn.next_step)
        attention.open()
        attention.announce(message)
        assert step.result() == message
        x = randn(2, HIDDEN, device=device).bfloat16()
        attention.send(x, None, 0, 0)
        received = ffn.receive(0)
        ffn.respond(received, -received.hidden_states)
        attention.wait(y := torch.empty_like(x), 0)
        assert torch.equal(y, -x)
        attention.close()
    step = pool.submit(ffn.next_step)
    ffn.close()
    assert isinstance(step.exception(), afdlink.Unavailable)


def test_the_entry_point_does_nothing_without_the_plugin():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    entry = EntryPoint("afdlink", declared["afdlink"], "vllm.general_plugins")
    program = (
        f"import sys; sys.modules['afd_plugin'] = None; import {entry.module} as own; own.{entry.attr}();"
        "assert 'vllm' not in sys.modules and 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
