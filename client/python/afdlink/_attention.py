import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import _native, _tensors
from ._gpu import check_cpu, is_gpu
from ._group import Group
from ._native import Handle
from ._rank import MemoryChoice, Rank, SocketPath
from ._tensors import OutByRank, Spec, TensorLike, TensorsByRank, as_torch, readable
from ._timings import PairTimings, Timings
from .ops import AnyHandle, TracedAttention, stage_of


class Attention(Rank):
    """An attention rank. Attaching does not wait for peers.

    Each stage has one request at a time, and different stages may be driven from different threads. An input may be
    reused as soon as the call returns. A call's `timeout=None` means the rank's own.

    With a GPU as `device`, calls go on the current stream and may be captured in a graph. What fails there gives NaN,
    and is raised by the next call or by `check`. `memory` says where its blocks lie.

    Under `torch.compile`, `dispatch`, `combine`, `send` and `wait` become custom ops.
    """

    def __new__(
        cls, group: Group, rank: int, socket: SocketPath = None, device: str | torch.device = "cpu", *_: Any, **__: Any
    ) -> "Attention":
        from ._gpu_attention import GpuAttention

        return super().__new__(GpuAttention if cls is Attention and is_gpu(device) else cls)

    def __init__(
        self,
        group: Group,
        rank: int,
        socket: SocketPath = None,
        device: str | torch.device = "cpu",
        timeout: float = 30.0,
        *,
        memory: MemoryChoice = "auto",
    ) -> None:
        check_cpu(device, memory)
        self._native = _native.Attention(group._to_native(), rank, os.fspath(socket or ""), timeout)
        super().__init__(group, rank, self._native)
        self._read_timings = self._native.timings
        self._traced = TracedAttention(self)

    def dispatch(
        self,
        x: TensorLike,
        topk_ids: TensorLike,
        topk_weights: TensorLike,
        stage: int = 0,
        layer: int = 0,
        scales: TensorLike | None = None,
    ) -> Handle:
        """Sends each token to its experts; id -1 is none. With `scales`, `x` is quantised already."""
        if is_dynamo_compiling():
            return self._traced.dispatch(x, topk_ids, topk_weights, stage, layer, scales)
        scales = None if scales is None else readable(scales)
        return self._native.dispatch(readable(x), readable(topk_ids), readable(topk_weights), stage, layer, scales)

    def combine(
        self,
        handle: AnyHandle | None = None,
        out: TensorLike | None = None,
        timeout: float | None = None,
        *,
        stage: int | None = None,
    ) -> torch.Tensor:
        """Returns each token's weighted sum of expert outputs, as [tokens, hidden]."""
        if is_dynamo_compiling():
            return self._traced.combine(handle, stage, out, timeout)
        result = self._native.combine(self._request(handle, stage), _tensors.writable(out), timeout)
        return as_torch(result if out is None else out)

    def send(
        self, tensors: Iterable[TensorLike], stage: int = 0, layer: int = 0, to: Iterable[int] | None = None
    ) -> Handle:
        """Sends up to 8 tensors to every FFN rank, or to those in `to`."""
        if is_dynamo_compiling():
            return self._traced.send(tensors, stage, layer, to)
        return self._native.send(_tensors.all_readable(tensors), stage, layer, None if to is None else list(to))

    def wait(
        self,
        handle: AnyHandle | None = None,
        out: OutByRank | None = None,
        timeout: float | None = None,
        *,
        stage: int | None = None,
        copy: bool = True,
    ) -> TensorsByRank:
        """Returns each FFN rank's reply to `send`.

        With `copy=False` the tensors are borrowed until the stage's next request. They lie in read-only memory, so
        writing to one ends the process.
        """
        if is_dynamo_compiling():
            return self._traced.wait(handle, stage, out, timeout)
        replies = self._native.wait(self._request(handle, stage), _tensors.writable_by_rank(out), copy, timeout)
        return _tensors.received(replies, out)

    def reserve(self, specs: Iterable[Spec], stage: int = 0) -> list[torch.Tensor]:
        """Returns a tensor in the stage's block for each (shape, dtype). Passing them to `send` copies nothing.

        They may be filled and sent again and again, but not written while their request is open.
        """
        return [as_torch(capsule) for capsule in self._native.reserve(_tensors.likes(specs), stage)]

    def cancel(self, handle: AnyHandle) -> None:
        """Gives a request up, which frees its stage."""
        self._native.cancel(self._request(handle, None))

    def timings(self, handle: Handle) -> Timings:
        """Where the time went, for one of the last 127 requests that its stage has finished."""
        pack, pairs, combine, total = self._read_timings(handle)
        return Timings(pack, {rank: PairTimings(*spans) for rank, spans in pairs.items()}, combine, total)

    def _open_request(self, stage: int) -> Handle:
        return self._native.open_request(stage)

    def _request(self, handle: AnyHandle | None, stage: int | None) -> Handle:
        if type(handle) is Handle and stage is None:
            return handle
        stage = stage_of(handle, stage)
        return handle if isinstance(handle, Handle) else self._open_request(stage)
