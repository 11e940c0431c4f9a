"""Every layout and wire format, on the CPU and the GPU, against a reference in plain PyTorch."""

import itertools

import pytest
import torch
from conftest import DEVICE

import afdlink

E4M3 = torch.float8_e4m3fn
FUSED = [None, "fp8_e4m3", "fp8_e4m3_ue8m0", "fp8_e4m3fnuz", "int8"]
# Values per byte, their dtype, values per scale, and the scales' dtype.
GIVEN = {
    "mxfp8": (1, E4M3, 32, torch.uint8),
    "mxfp4": (2, torch.uint8, 32, torch.uint8),
    "nvfp4": (2, torch.uint8, 16, E4M3),
}
EXPERTS, TOPK, MAX_TOKENS = 7, 3, 37


@pytest.fixture(scope="module")
def socket():
    with afdlink.local_cluster() as running:
        yield running.sockets[0]


def raw(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8).tolist()


def quantise(x, wire):
    """Returns the values and scales that travel."""
    if wire is None:
        return x, None
    tokens, hidden = x.shape
    size = hidden if wire == "int8" else 128
    groups = torch.nn.functional.pad(x.float(), (0, -hidden % size)).unflatten(1, (-1, size))
    finite = groups.isfinite().all(2, keepdim=True)
    a = groups.abs().amax(2, keepdim=True).clamp(min=1e-4)
    if wire == "int8":
        values = (groups * (torch.tensor(127.0) / a)).round().where(finite, 0).to(torch.int8)
        scales = (a / torch.tensor(127.0)).where(finite, torch.nan)
    elif wire == "fp8_e4m3_ue8m0":
        exponents = (a * (1 / 448)).double().log2().ceil().where(finite, 0)
        values = (groups.double() / 2**exponents).float().where(finite, torch.nan).to(E4M3)
        codes = (exponents + 127).where(finite, 255).to(torch.uint8).squeeze(2)
        padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 4), value=127)
        scales = padded.flatten().view(torch.int32).view(tokens, padded.shape[1] // 4)
    else:
        top, dtype = (448.0, E4M3) if wire == "fp8_e4m3" else (224.0, torch.float8_e4m3fnuz)
        values = (groups * (torch.tensor(top) / a)).where(finite, torch.nan).to(dtype)
        scales = (a * (1 / top)).where(finite, torch.nan)
    return values.flatten(1)[:, :hidden].contiguous(), scales.flatten(1)


def make_input(tokens, hidden, wire, random):
    """Returns what is dispatched, and what travels."""
    if wire in GIVEN:
        per_byte, dtype, group, scale_dtype = GIVEN[wire]
        values = torch.randint(256, (tokens, hidden // per_byte), dtype=torch.uint8, generator=random).view(dtype)
        scales = torch.randint(256, (tokens, hidden // group), dtype=torch.uint8, generator=random).view(scale_dtype)
        return (values, scales), (values, scales)
    x = torch.randn(tokens, hidden, generator=random) * 10.0 ** torch.randint(-7, 5, (tokens, 1), generator=random)
    x[:1] = 0
    x[1:2, 130], x[2:3, -1], x[3:4, :9] = torch.nan, torch.inf, -1e-30
    return (x.bfloat16(), None), quantise(x.bfloat16(), wire)


def arrange(picks, layout, align, experts, senders):
    """picks: (local expert, sender, token). Returns the rows as such, with None for padding and ... where unused."""
    if layout == "tokens":
        rows = [(None, *source) for source in sorted({pick[1:] for pick in picks})]
        return rows + [None] * (-len(rows) % align)
    rows = []
    for expert in range(experts):
        own = sorted(pick for pick in picks if pick[0] == expert)
        own += [None] * (-len(own) % align)
        slab = senders * MAX_TOKENS + -(senders * MAX_TOKENS) % align
        rows += own + [...] * (slab - len(own) if layout == "masked" else 0)
    return rows


def unit_scales(scales):
    if scales.dtype == torch.float32:
        return raw(torch.ones(scales.shape[1]))
    return [0x38 if scales.dtype == E4M3 else 127] * (scales.shape[1] * scales.element_size())


def serve(ffn, inputs, routes, options, random):
    """Checks one batch, answers it with arbitrary outputs, and returns each (sender, token)'s reply."""
    local = {expert: index for index, expert in enumerate(ffn.group.experts(ffn.rank))}
    picks = {
        (local[expert], sender, token): weights[token, k]
        for sender, (ids, weights) in enumerate(routes)
        for token, k in itertools.product(*map(range, ids.shape))
        if (expert := int(ids[token, k])) in local
    }
    layout = options["layout"]
    rows = arrange(picks, layout, options["align"], len(local), len(inputs))
    batch = ffn.receive(**options)
    assert batch.counts.tolist() == [sum(pick[0] == expert for pick in picks) for expert in range(len(local))]
    assert (batch.tokens.dtype, batch.tokens.ndim) == (inputs[0][0].dtype, 3 if layout == "masked" else 2)
    tokens = batch.tokens.view(torch.uint8).flatten(0, -2)
    scales = batch.scales
    if scales is not None and options["scales"] == "column_major":
        assert scales.stride(-2) == 1
        assert scales.stride(-1) % 4 == 0 or scales.shape[-1] == 1
    assert (scales is None) == (inputs[0][1] is None)
    for row, source in enumerate(rows):
        if source is ...:
            continue
        values, own_scales = (
            (None, None) if source is None else (t if t is None else t[source[2]] for t in inputs[source[1]])
        )
        assert raw(tokens[row]) == ([0] * tokens.shape[1] if source is None else raw(values))
        if scales is not None:
            expected = unit_scales(inputs[0][1]) if source is None else raw(own_scales)
            assert (
                raw(
                    scales[divmod(row, scales.shape[1]) if layout == "masked" else row].clone(
                        memory_format=torch.contiguous_format
                    )
                )
                == expected
            )
    spare = len(tokens) - len(rows)  # A GPU's batch has room for more.
    if layout == "contiguous":
        assert batch.m_indices.tolist() == [-1 if row is None else row[0] for row in rows] + [-1] * spare
    if layout == "tokens":
        ids = [[-1] * TOPK if r is None else [local.get(e, -1) for e in routes[r[1]][0][r[2]].tolist()] for r in rows]
        assert batch.topk_ids.tolist() == ids + [[-1] * TOPK] * spare
        for row, k in itertools.product(range(len(rows)), range(TOPK)):
            assert batch.topk_weights[row, k] == (0 if ids[row][k] < 0 else picks[ids[row][k], *rows[row][1:]])
    else:
        firsts = [
            next((i for i, row in enumerate(rows) if row not in (None, ...) and row[0] == e), None)
            for e in range(len(local))
        ]
        assert all(first in (None, offset) for first, offset in zip(firsts, batch.offsets.tolist(), strict=True))

    y = torch.randn(len(tokens), ffn.group.hidden, generator=random).bfloat16()
    ffn.respond(batch, y.view(*batch.tokens.shape[:-1], ffn.group.hidden).to(ffn.device))
    if layout == "tokens":
        return {source[1:]: y[row] for row, source in enumerate(rows) if source is not None}
    replies = {}
    for sender, token in {pick[1:] for pick in picks}:
        total = torch.zeros(ffn.group.hidden)
        for expert in routes[sender][0][token].tolist():
            if (pick := (local.get(expert), sender, token)) in picks:
                total += picks[pick] * y[rows.index(pick)].float()
        replies[sender, token] = total.bfloat16()
    return replies


@pytest.mark.parametrize("wire", FUSED + list(GIVEN))
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_every_layout_of_a_format(socket, name, device, wire):
    hidden = 640 if wire in GIVEN else 650
    group = afdlink.Group(name, 2, 2, hidden, MAX_TOKENS, moe=afdlink.Moe(EXPERTS, TOPK, wire))
    senders = [afdlink.Attention(group, rank, socket, device) for rank in range(2)]
    servers = [afdlink.Ffn(group, rank, socket, device, timeout=30) for rank in range(2)]
    for rank in senders + servers:
        rank.wait_ready()
    random = torch.Generator().manual_seed(0)
    cases = itertools.product(
        ["contiguous", "masked", "tokens"], [(1, "row_major"), (6, "row_major"), (3, "column_major")]
    )
    for number, (layout, (align, order)) in enumerate(cases):
        inputs, routes = [], []
        for sender, tokens in zip(senders, [(MAX_TOKENS, 0), (5, 9)][number % 2], strict=True):
            (x, scales), travels = make_input(tokens, hidden, wire, random)
            if scales is None and number % 3 == 2:
                x, scales = travels  # Quantised already.
            ids = torch.rand(tokens, EXPERTS + 2, generator=random).argsort()[:, :TOPK].sub(2).clamp(min=-1)
            inputs.append(travels)
            routes.append((ids, torch.rand(tokens, TOPK, generator=random)))
            x, ids, weights, scales = (t if t is None else t.to(sender.device) for t in (x, *routes[-1], scales))
            sender.dispatch(x, ids, weights, scales=scales)
        options = {"stage": 0, "layout": layout, "align": align, "scales": order}
        replies = [serve(ffn, inputs, routes, options | {"on_host": ffn.rank == 1}, random) for ffn in servers]
        for sender in senders:
            for token, result in enumerate(sender.combine(stage=0).cpu()):
                parts = [own[sender.rank, token].float() for own in replies if (sender.rank, token) in own]
                assert raw(result) == raw((sum(parts[1:], parts[0]) if parts else torch.zeros(hidden)).bfloat16())
    for rank in senders + servers:
        rank.close()


@pytest.fixture(params=["cpu", DEVICE])
def attach(request, socket, name):
    ranks = []

    def both(hidden=256, dtype="bfloat16", **moe):
        group = afdlink.Group(name, 1, 1, hidden, 8, dtype=dtype, moe=afdlink.Moe(**{"experts": 4, "topk": 2} | moe))
        ranks.extend(
            [afdlink.Attention(group, 0, socket, request.param), afdlink.Ffn(group, 0, socket, request.param, 30)]
        )
        for rank in ranks:
            rank.wait_ready()
        return ranks

    yield both
    for rank in ranks:
        rank.close()


def dispatch(attention, x, ids=((0, 3), (3, -1), (-1, -1), (2, 0)), **options):
    ids = torch.tensor(ids)[: len(x)]
    weights = 1 / torch.arange(3.0, 3 + ids.numel()).view(ids.shape)
    return attention.dispatch(*(tensor.to(attention.device) for tensor in (x, ids, weights)), **options)


def test_zeros_get_a_finite_power_of_two_scale(attach):
    attention, ffn = attach(hidden=128, wire="fp8_e4m3_ue8m0")
    dispatch(attention, torch.zeros(1, 128).bfloat16())
    batch = ffn.receive()
    assert raw(batch.scales[0]) == [127 - 22, 127, 127, 127]  # 1e-4 / 448, rounded up.
    assert set(raw(batch.tokens[:2])) == {0}


@pytest.mark.parametrize("layout", ["contiguous", "masked", "tokens"])
def test_gemm_over_padding_makes_no_nan(attach, layout):
    attention, ffn = attach(wire="fp8_e4m3")
    for tokens in (4, 1):
        handle = dispatch(attention, torch.randn(tokens, 256).bfloat16())
        batch = ffn.receive(layout=layout, align=4)
        rows = batch.tokens.float() * batch.scales.repeat_interleave(128, -1)
        used = len(rows) if batch.m_indices is None else int(batch.offsets[-1]) + 4
        assert (rows[:used] @ torch.ones(256, 2, device=rows.device)).isfinite().all()
        ffn.respond(batch, rows.bfloat16())
        attention.combine(handle)


def test_ranks_cannot_disagree_on_the_format(attach, socket):
    attention, _ = attach(wire="fp8_e4m3")
    other = afdlink.Group(attention.group.name, 1, 1, 256, 8, moe=afdlink.Moe(4, 2, "fp8_e4m3fnuz"))
    with pytest.raises(afdlink.SpecMismatch, match="wire is fp8_e4m3fnuz here and fp8_e4m3"):
        afdlink.Ffn(other, 0, socket)


def test_column_major_scales_go_into_out(attach):
    attention, ffn = attach(wire="fp8_e4m3")
    x = torch.randn(4, 256).bfloat16()
    dispatch(attention, x)
    tokens = torch.empty(20, 256, dtype=E4M3, device=ffn.device)
    with pytest.raises(afdlink.InvalidArgument, match="contiguous"):
        ffn.receive(scales="column_major", out=(tokens, torch.empty(20, 2, device=ffn.device)))
    scales = torch.empty(2, 20, device=ffn.device).T
    batch = ffn.receive(scales="column_major", out=(tokens, scales))
    assert (batch.scales.data_ptr(), batch.scales.stride()) == (scales.data_ptr(), (1, 20))
    assert torch.equal(scales[:5].cpu(), quantise(x, "fp8_e4m3")[1][[0, 3, 3, 0, 1]])


def test_rows_that_must_come_quantised_are_checked(attach):
    attention, ffn = attach(hidden=96, wire="mxfp4")
    with pytest.raises(afdlink.InvalidArgument, match="must come as mxfp4"):
        dispatch(attention, torch.zeros(1, 96).bfloat16())
    scales = torch.full((1, 3), 5, dtype=torch.uint8, device=attention.device).view(torch.float8_e8m0fnu)
    dispatch(attention, torch.full((1, 48), 7, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), scales=scales)
    with pytest.raises(afdlink.InvalidArgument, match="four bytes at a time, and a row has 3"):
        ffn.receive(scales="column_major")
    with pytest.raises(afdlink.InvalidArgument, match="choose from contiguous, masked, tokens"):
        ffn.receive(layout="ragged")
    batch = ffn.receive()
    assert (raw(batch.tokens[0]), raw(batch.scales[0])) == ([7] * 48, [5] * 3)
    with pytest.raises(afdlink.InvalidArgument, match="multiple of 16"):
        afdlink.Group("odd", 1, 1, 40, 8, moe=afdlink.Moe(4, 2, "nvfp4"))


# ---- The dispatch plan


@pytest.mark.parametrize("layout", ["contiguous", "masked", "tokens"])
def test_plan_has_both_maps_and_they_are_the_public_allocators(attach, layout):
    attention, ffn = attach(dtype="float32")
    dispatch(attention, torch.randn(4, 256))
    batch = ffn.receive(layout=layout, align=2, gather=False, max_tokens=4, stage=0)
    plan = ffn.plan(batch)
    assert plan.format == ffn.group.row_format() == (1024, 1024, 0, 1024, 1024)
    assert plan.tokens.tolist() == [4]
    assert plan.local_ids[0, :4].tolist() == [[0, 3], [3, -1], [-1, -1], [2, 0]]
    assert plan.reply_rows[0, :4].tolist() == [0, 1, -1, 2]
    local_ids = torch.full_like(plan.local_ids, -1, device="cpu")
    local_ids[0, :4] = plan.local_ids[0, :4]
    expected = afdlink.allocate_offsets(local_ids, 4, layout, align=2)
    assert torch.equal(plan.token_offsets[0, :4].cpu(), expected.token_offsets[0, :4])
    assert torch.equal(batch.offsets.cpu(), expected.offsets)
    for token, k in (plan.local_ids[0, :4] >= 0).nonzero().tolist():
        row = int(plan.token_offsets[0, token, k])
        assert plan.sources[row].tolist() == expected.sources[row].tolist() == [0, token]
    if layout == "contiguous":
        assert expected.sources[:, 1].tolist() == [0, 3, 3, -1, 0, 1]


def test_allocator_refuses_ids_that_would_overrun():
    for ids, message in (([0, 4], "is 4"), ([1, 1], "twice")):
        with pytest.raises(afdlink.InvalidArgument, match=message):
            afdlink.allocate_offsets(torch.tensor([[ids]], dtype=torch.int32), 4)


def test_replies_written_through_the_plan_have_the_same_bits(attach):
    attention, ffn = attach(dtype="float32")
    x = torch.randn(4, 256)
    handle = dispatch(attention, x)
    batch = ffn.receive()
    with pytest.raises(afdlink.InvalidArgument, match="plan"):
        ffn.commit(batch)
    ffn.respond(batch, batch.tokens * (batch.m_indices[:, None] + 1))
    expected = attention.combine(handle)

    handle = dispatch(attention, x)
    batch = ffn.receive(gather=False)
    plan = ffn.plan(batch)
    if ffn.device.type != "cpu":
        with pytest.raises(afdlink.InvalidArgument, match="only the GPU"):
            plan.rows(0)
        return
    rows, reply = plan.rows(0).view(torch.float32), plan.reply(0).view(torch.float32)
    for token, place in enumerate(plan.reply_rows[0, :4].tolist()):
        if place >= 0:
            terms = zip(plan.local_ids[0, token].tolist(), plan.weights[0, token], strict=True)
            reply[place] = sum(weight * (rows[token] * (expert + 1)) for expert, weight in terms if expert >= 0)
    ffn.commit(batch)
    assert torch.equal(attention.combine(handle), expected)
