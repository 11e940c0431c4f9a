import os
from collections.abc import Iterable

import torch
from torch.compiler import is_dynamo_compiling

from . import _native, _tensors
from ._attention import Attention
from ._gpu import Gpu, capsules
from ._group import Group
from ._native import Handle
from ._rank import MemoryChoice, Rank, SocketPath
from ._tensors import OutByRank, Spec, TensorLike, TensorsByRank, as_torch
from .ops import AnyHandle, TracedAttention


class GpuAttention(Attention):
    """What `Attention(device="cuda")` makes. Its calls go on the current stream, and may be captured in a graph."""

    def __init__(
        self,
        group: Group,
        rank: int,
        socket: SocketPath = None,
        device: str | torch.device = "cuda",
        timeout: float = 30.0,
        *,
        memory: MemoryChoice = "auto",
    ) -> None:
        self._gpu = Gpu(device)
        path = os.fspath(socket or "")
        self._on_gpu = _native.GpuAttention(group._to_native(), rank, path, timeout, self._gpu.name, memory)
        Rank.__init__(self, group, rank, self._on_gpu)
        self.device = self._gpu.start()
        self._dtype = getattr(torch, str(group.dtype))
        self._read_timings = self._on_gpu.timings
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
        if is_dynamo_compiling():
            return self._traced.dispatch(x, topk_ids, topk_weights, stage, layer, scales)
        readable = self._gpu.readable
        scales = None if scales is None else readable(scales)
        return self._on_gpu.dispatch(
            self._gpu.stream(), readable(x), readable(topk_ids), readable(topk_weights), stage, layer, scales
        )

    def combine(
        self,
        handle: AnyHandle | None = None,
        out: TensorLike | None = None,
        timeout: float | None = None,
        *,
        stage: int | None = None,
    ) -> torch.Tensor:
        if is_dynamo_compiling():
            return self._traced.combine(handle, stage, out, timeout)
        handle = self._request(handle, stage)
        gpu = self._gpu
        result = gpu.empty((handle.tokens, self.group.hidden), self._dtype) if out is None else gpu.tensor(out)
        self._on_gpu.combine(gpu.stream(), handle, _tensors.writable(result), timeout)
        return result

    def send(
        self, tensors: Iterable[TensorLike], stage: int = 0, layer: int = 0, to: Iterable[int] | None = None
    ) -> Handle:
        if is_dynamo_compiling():
            return self._traced.send(tensors, stage, layer, to)
        ranks = None if to is None else list(to)
        return self._on_gpu.send(self._gpu.stream(), self._gpu.all_readable(tensors), stage, layer, ranks)

    def wait(
        self,
        handle: AnyHandle | None = None,
        out: OutByRank | None = None,
        timeout: float | None = None,
        *,
        stage: int | None = None,
        copy: bool = True,
    ) -> TensorsByRank:
        if is_dynamo_compiling():
            return self._traced.wait(handle, stage, out, timeout)
        handle = self._request(handle, stage)
        gpu = self._gpu
        replies = gpu.empty_like(self._on_gpu.peek(gpu.stream(), handle, timeout)) if out is None else gpu.tensors(out)
        self._on_gpu.wait(gpu.stream(), handle, capsules(replies), timeout)
        return replies

    def reserve(self, specs: Iterable[Spec], stage: int = 0) -> list[torch.Tensor]:
        lent = self._on_gpu.reserve(_tensors.likes(specs), stage, self._gpu.dlpack_device)
        return [as_torch(capsule) for capsule in lent]

    def cancel(self, handle: AnyHandle) -> None:
        self._on_gpu.cancel(self._gpu.stream(), self._request(handle, None))

    def _open_request(self, stage: int) -> Handle:
        return self._on_gpu.open_request(stage)
