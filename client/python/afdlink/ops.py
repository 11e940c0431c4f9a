"""Both exchanges and both roles as PyTorch custom ops, for `torch.compile`.

The ops write into tensors that the traced code has made, so the compiler knows every shape.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, cast

import torch
from torch import Tensor

from ._errors import InvalidArgument
from ._ffn import Batch, Ffn
from ._library import Registry, custom_op, order_on
from ._native import Handle
from ._tensors import OutByRank, TensorLike, TensorsByRank

if TYPE_CHECKING:
    from ._attention import Attention

__all__ = ["TracedBatch", "TracedFfn", "TracedHandle"]

_ByRank: TypeAlias = Mapping[int, Sequence[Tensor]]

_attentions: Registry["Attention"] = Registry()
_ffns: Registry["TracedFfn"] = Registry()


def _flatten(by_rank: _ByRank) -> tuple[list[Tensor], list[int], list[int]]:
    """As an op's arguments: the tensors, the ranks, and how many tensors each rank has."""
    return [t for own in by_rank.values() for t in own], list(by_rank), [len(own) for own in by_rank.values()]


def _by_rank(tensors: list[Tensor], ranks: list[int], lengths: list[int]) -> TensorsByRank:
    rest = iter(tensors)
    return {rank: [next(rest) for _ in range(length)] for rank, length in zip(ranks, lengths, strict=True)}


def _tensor(tensor: TensorLike) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InvalidArgument("compiled calls take only PyTorch's own tensors")
    return tensor


def _detached(tensors: Iterable[TensorLike]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise InvalidArgument("a dense exchange takes a list of tensors, not a tensor")
    return [_tensor(tensor).detach() for tensor in tensors]


# ---- Attention


@custom_op("order")
def _dispatch(
    order: Tensor, key: str, x: Tensor, ids: Tensor, weights: Tensor, stage: int, layer: int, scales: Tensor | None
) -> None:
    _attentions[key].dispatch(x, ids, weights, stage, layer, scales)


@custom_op("order", "out")
def _combine(order: Tensor, key: str, stage: int, out: Tensor, timeout: float | None) -> None:
    _attentions[key].combine(None, out, timeout, stage=stage)


def _unknown_rows(order: Tensor, key: str, stage: int, hidden: int, dtype: torch.dtype, _: float | None) -> Tensor:
    return order.new_empty((torch.library.get_ctx().new_dynamic_size(), hidden), dtype=dtype)


@custom_op("order", fake=_unknown_rows)
def _combine_unsized(
    order: Tensor, key: str, stage: int, hidden: int, dtype: torch.dtype, timeout: float | None
) -> Tensor:
    return _attentions[key].combine(None, None, timeout, stage=stage)


@custom_op("order")
def _send(order: Tensor, key: str, tensors: list[Tensor], stage: int, layer: int, to: list[int] | None) -> None:
    _attentions[key].send(tensors, stage, layer, to)


@custom_op("order", "out")
def _wait(
    order: Tensor, key: str, stage: int, out: list[Tensor], ranks: list[int], lengths: list[int], timeout: float | None
) -> None:
    replies = _attentions[key].wait(None, _by_rank(out, ranks, lengths), timeout, stage=stage)
    if unasked := set(ranks) - set(replies):  # The traced code returns all of `out`.
        raise InvalidArgument(f"out has tensors for FFN ranks {sorted(unasked)}, which were not sent to")


@dataclass(frozen=True)
class TracedHandle:
    """What `dispatch` and `send` return in compiled code: a `Handle` for whichever request is open on its stage."""

    stage: int
    layer: int
    tokens: int


AnyHandle: TypeAlias = Handle | TracedHandle


def stage_of(handle: AnyHandle | None, stage: int | None) -> int:
    if handle is None:
        return stage or 0
    if stage is not None and stage != handle.stage:
        raise InvalidArgument(f"the handle is for stage {handle.stage}, not {stage}")
    return handle.stage


def _traced_stage(handle: AnyHandle | None, stage: int | None) -> int:
    if isinstance(handle, Handle):
        raise InvalidArgument("the compiler cannot read a handle from eager code; pass stage in its place")
    return stage_of(handle, stage)


class TracedAttention:
    """What an `Attention` hands its calls to while they are traced."""

    def __init__(self, attention: "Attention") -> None:
        group = attention.group
        self._key = _attentions.add(f"{group.name}/attention/{attention.rank}", attention)
        self._order = order_on(attention.device)
        self._hidden = group.hidden
        self._dtype: torch.dtype = getattr(torch, str(group.dtype))

    def dispatch(
        self, x: TensorLike, ids: TensorLike, weights: TensorLike, stage: int, layer: int, scales: TensorLike | None
    ) -> Handle:
        x, ids, weights = _detached([x, ids, weights])
        _dispatch(self._order, self._key, x, ids, weights, stage, layer, None if scales is None else _tensor(scales))
        return cast(Handle, TracedHandle(stage, layer, x.shape[0]))

    def combine(
        self, handle: AnyHandle | None, stage: int | None, out: TensorLike | None, timeout: float | None
    ) -> Tensor:
        stage = _traced_stage(handle, stage)
        if out is None:
            if handle is None:
                return _combine_unsized(self._order, self._key, stage, self._hidden, self._dtype, timeout)
            out = self._order.new_empty((handle.tokens, self._hidden), dtype=self._dtype)
        _combine(self._order, self._key, stage, _tensor(out), timeout)
        return _tensor(out)

    def send(self, tensors: Iterable[TensorLike], stage: int, layer: int, to: Iterable[int] | None) -> Handle:
        _send(self._order, self._key, _detached(tensors), stage, layer, None if to is None else list(to))
        return cast(Handle, TracedHandle(stage, layer, 0))

    def wait(
        self, handle: AnyHandle | None, stage: int | None, out: OutByRank | None, timeout: float | None
    ) -> TensorsByRank:
        if out is None:
            raise InvalidArgument("the compiler cannot know the shapes of the replies; pass out to wait")
        replies = {rank: [_tensor(tensor) for tensor in own] for rank, own in out.items()}
        _wait(self._order, self._key, _traced_stage(handle, stage), *_flatten(replies), timeout)
        return replies


# ---- FFN


@custom_op("order", "index", "tokens", "scales")
def _receive_routed(
    order: Tensor,
    key: str,
    index: Tensor,
    tokens: Tensor,
    scales: Tensor | None,
    stage: int,
    senders: list[int] | None,
    align: int,
    layer: int | None,
    max_tokens: int | None,
    timeout: float | None,
) -> None:
    traced = _ffns[key]
    batch = traced._batches[stage] = traced.ffn.receive(
        stage, senders, align=align, out=(tokens, scales), timeout=timeout, layer=layer, max_tokens=max_tokens
    )
    torch.cat([batch.layer_tensor[None], batch.live, batch.offsets, batch.counts], out=index)
    if scales is None and batch.scales is not None:
        reason = "the wire is quantised, so out must be (tokens, scales)"
        traced.ffn.fail(traced._batches.pop(stage), reason)
        raise InvalidArgument(reason)


@custom_op("order", "index", "out")
def _receive_dense(
    order: Tensor,
    key: str,
    index: Tensor,
    out: list[Tensor],
    ranks: list[int],
    lengths: list[int],
    stage: int,
    senders: list[int] | None,
    layer: int | None,
    timeout: float | None,
) -> None:
    traced = _ffns[key]
    places = _by_rank(out, ranks, lengths)
    batch = traced._batches[stage] = traced.ffn.receive(stage, senders, out=places, timeout=timeout, layer=layer)
    torch.cat([batch.layer_tensor[None], batch.live], out=index)
    for absent in places.keys() - batch.tensors.keys():  # A GPU has zeroed them itself.
        for tensor in places[absent]:
            tensor.zero_()


@custom_op("order")
def _respond_routed(order: Tensor, key: str, stage: int, y: Tensor) -> None:
    traced = _ffns[key]
    batch = traced._open(stage)
    traced.ffn.respond(batch, y[: len(batch.tokens)])
    del traced._batches[stage]


@custom_op("order")
def _respond_dense(
    order: Tensor,
    key: str,
    stage: int,
    senders: list[int] | None,
    tensors: list[Tensor],
    ranks: list[int],
    lengths: list[int],
) -> None:
    traced = _ffns[key]
    batch = traced._open(stage)
    owed = batch.tensors.keys() if senders is None else batch.tensors.keys() & senders
    replies = _by_rank(tensors, ranks, lengths)
    traced.ffn.respond(batch, {sender: own for sender, own in replies.items() if sender in owed})
    del traced._batches[stage]


@dataclass(frozen=True)
class TracedBatch:
    """A `Batch` whose shapes are fixed: `tokens`, `scales` and `tensors` are the whole of `out`."""

    stage: int
    layer_tensor: Tensor
    live: Tensor
    experts: Tensor
    offsets: Tensor
    counts: Tensor
    tokens: Tensor | None
    scales: Tensor | None
    tensors: TensorsByRank
    _senders: list[int] | None


class TracedFfn:
    """An FFN rank's lockstep `receive` and `respond`, in a form that can be compiled. Make it outside compiled code."""

    def __init__(self, ffn: Ffn) -> None:
        self.ffn = ffn
        self._key = _ffns.add(f"{ffn.group.name}/ffn/{ffn.rank}", self)
        self._order = order_on(ffn.device)
        self._ranks = ffn.group.attention_ranks
        self._experts = torch.tensor(ffn.group.experts(ffn.rank), dtype=torch.int64, device=ffn.device)
        self._batches: dict[int, Batch] = {}  # The unanswered one of each stage.

    def receive(
        self,
        stage: int,
        out: Tensor | tuple[Tensor, Tensor | None] | _ByRank,
        senders: Iterable[int] | None = None,
        *,
        align: int = 1,
        timeout: float | None = None,
        layer: int | None = None,
        max_tokens: int | None = None,
    ) -> TracedBatch:
        """As `Ffn.receive`, in the contiguous layout. The batch is dense if `out` is a dict, and otherwise routed."""
        ranks = None if senders is None else list(senders)
        experts = self._experts[:0] if isinstance(out, Mapping) else self._experts
        sizes = [1, self._ranks, len(experts), len(experts)]
        index = experts.new_empty(sum(sizes))
        tokens, scales, tensors = None, None, {}
        if isinstance(out, Mapping):
            tensors = {sender: list(own) for sender, own in out.items()}
            _receive_dense(self._order, self._key, index, *_flatten(out), stage, ranks, layer, timeout)
        else:
            tokens, scales = out if isinstance(out, tuple) else (out, None)
            options = (stage, ranks, align, layer, max_tokens, timeout)
            _receive_routed(self._order, self._key, index, tokens, scales, *options)
        layers, live, offsets, counts = index.split_with_sizes(sizes)
        return TracedBatch(stage, layers[0], live, experts, offsets, counts, tokens, scales, tensors, ranks)

    def respond(self, batch: TracedBatch, y: Tensor | Mapping[int, Iterable[Tensor]]) -> None:
        """As `Ffn.respond`. Unused rows of `y` are ignored, and so are the tensors for a sender that is not `live`."""
        if batch.tokens is None:
            if isinstance(y, Tensor):
                raise InvalidArgument("a dense batch is answered with tensors for each sender")
            replies = {sender: _detached(own) for sender, own in y.items()}
            _respond_dense(self._order, self._key, batch.stage, batch._senders, *_flatten(replies))
        else:
            if not isinstance(y, Tensor):
                raise InvalidArgument("a routed batch is answered with one tensor")
            _respond_routed(self._order, self._key, batch.stage, y.detach())

    def _open(self, stage: int) -> Batch:
        if stage not in self._batches:
            raise InvalidArgument(f"stage {stage} has no batch to answer")
        return self._batches[stage]
