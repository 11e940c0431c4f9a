import math
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from . import _native, _tensors
from ._errors import InvalidArgument
from ._ffn import Batch, BatchOut, Ffn, check_layout
from ._gpu import Gpu, capsules
from ._group import Group
from ._rank import MemoryChoice, Rank, SocketPath
from ._tensors import Spec, TensorLike, TensorsByRank, as_torch, writable

FP8_GROUP = 128


class Places(NamedTuple):
    """Where a batch goes."""

    tokens: torch.Tensor | None
    scales: torch.Tensor | None
    tensors: TensorsByRank
    contents: torch.Tensor  # offsets, counts, live, layer

    def to_native(self) -> tuple[Any, Any, dict[int, list[Any]], Any]:
        return writable(self.tokens), writable(self.scales), capsules(self.tensors), writable(self.contents)


class GpuBatch(Batch):
    """A batch whose tensors are on a GPU. `tokens` has the most rows that it could; `counts` says which are used.

    If the GPU has formed it, reading `layer` or `senders` waits for the stream, and cannot be captured.
    """

    def __init__(
        self, ffn: "GpuFfn", native: _native.GpuBatch, places: Places, stage: int | None, layer: int | None
    ) -> None:
        self._on_gpu = native
        self._gpu = ffn._gpu
        self._stage = stage  # None if the host has formed it.
        self.kind = "routed" if native.routed else "dense"
        self.experts = ffn._experts if native.routed else ffn._experts[:0]
        self._experts = len(ffn._experts)
        self._contents = places.contents
        self._layer = layer
        if places.tokens is None:
            self.tensors = places.tensors
        else:
            self.tokens = places.tokens[: native.rows]
            self.scales = None if places.scales is None else places.scales[: native.rows]

    @cached_property
    def offsets(self) -> torch.Tensor:
        return self._contents[: len(self.experts)]

    @cached_property
    def counts(self) -> torch.Tensor:
        return self._contents[self._experts : self._experts + len(self.experts)]

    @cached_property
    def live(self) -> torch.Tensor:
        return self._contents[2 * self._experts : -1]

    @cached_property
    def layer_tensor(self) -> torch.Tensor:
        return self._contents[-1]

    @property
    def layer(self) -> int:
        if self._layer is None:
            self._layer = int(self._fetch(self.layer_tensor, "pass layer= to receive, or use layer_tensor"))
        return self._layer

    @cached_property
    def senders(self) -> list[int]:
        if self._stage is None:
            return [sender for sender, _, _ in self._on_gpu.requests()]
        return self._fetch(self.live, "use live").nonzero().flatten().tolist()

    @cached_property
    def stages(self) -> list[int]:
        if self._stage is None:
            return [stage for _, stage, _ in self._on_gpu.requests()]
        return [self._stage] * len(self.senders)

    def _fetch(self, tensor: torch.Tensor, instead: str) -> torch.Tensor:
        if self._gpu.is_capturing():
            raise InvalidArgument(f"the host cannot know what a captured batch will hold; {instead}")
        return tensor.cpu()


class GpuFfn(Ffn):
    """What `Ffn(device="cuda")` makes. Its calls go on the current stream, and may be captured in a graph."""

    def __init__(
        self,
        group: Group,
        rank: int,
        socket: SocketPath = None,
        device: str | torch.device = "cuda",
        timeout: float = math.inf,
        *,
        max_batch_rows: int | None = None,
        linger: float = 20e-6,
        memory: MemoryChoice = "auto",
    ) -> None:
        self._gpu = Gpu(device)
        path = os.fspath(socket or "")
        self._on_gpu = _native.GpuFfn(
            group._to_native(), rank, path, timeout, max_batch_rows, linger, self._gpu.name, memory
        )
        Rank.__init__(self, group, rank, self._on_gpu)
        self.device = self._gpu.start()
        self._experts = torch.tensor(group.experts(rank), dtype=torch.int64, device=self._gpu.device)
        self._quantised = group.moe is not None and group.moe.wire not in (None, "none")
        self._row_dtype = torch.float8_e4m3fn if self._quantised else getattr(torch, str(group.dtype))

    def receive(
        self,
        stage: int | None = None,
        senders: Iterable[int] | None = None,
        layout: Literal["contiguous"] = "contiguous",
        align: int = 1,
        out: BatchOut = None,
        timeout: float | None = None,
        *,
        copy: bool = True,
        layer: int | None = None,
        max_tokens: int | None = None,
        on_host: bool = False,
    ) -> Batch:
        check_layout(layout)
        ranks = None if senders is None else list(senders)
        if stage is None or on_host or (out is None and self.group.moe is None):
            if layer is not None:
                raise InvalidArgument("layer is for a batch that the GPU forms: pass stage, and out if it is dense")
            return self._accept(stage, ranks, align, out, timeout)
        options = (stage, ranks, layer, max_tokens, align, timeout)
        places = self._places(out, None if isinstance(out, Mapping) else self._on_gpu.rows(options))
        batch = self._on_gpu.receive(self._gpu.stream(), options, places.to_native())
        return GpuBatch(self, batch, places, stage, layer)

    def _accept(
        self, stage: int | None, senders: list[int] | None, align: int, out: BatchOut, timeout: float | None
    ) -> Batch:
        batch = self._on_gpu.accept(self._gpu.stream(), stage, senders, align, timeout)
        try:
            if not batch.routed and out is None:
                out = self._gpu.empty_like(batch.shapes())
            elif not batch.routed and isinstance(out, Mapping):
                out = {sender: out[sender] for sender, _, _ in batch.requests() if sender in out}
            places = self._places(out, batch.rows)
            self._on_gpu.read(self._gpu.stream(), batch, places.to_native())
        except BaseException:
            self._on_gpu.put_back(batch)
            raise
        return GpuBatch(self, batch, places, None, batch.layer)

    def _places(self, out: BatchOut, rows: int | None) -> Places:
        gpu = self._gpu
        contents = gpu.empty(2 * len(self._experts) + self.group.attention_ranks + 1, torch.int64)
        if isinstance(out, Mapping):
            return Places(None, None, gpu.tensors(out), contents)
        hidden = self.group.hidden
        tokens, scales = (
            None if t is None else gpu.tensor(t) for t in (out if isinstance(out, tuple) else (out, None))
        )
        if tokens is None:
            tokens = gpu.empty((rows or 0, hidden), self._row_dtype)
        if scales is None and self._quantised:
            scales = gpu.empty((rows or 0, -(-hidden // FP8_GROUP)), torch.float32)
        return Places(tokens, scales, {}, contents)

    def respond(self, batch: Batch, y: TensorLike | Mapping[int, Iterable[TensorLike]]) -> None:
        gpu = self._gpu
        if isinstance(y, torch.Tensor) or not isinstance(y, Mapping):
            self._on_gpu.respond_routed(gpu.stream(), _own(batch), gpu.readable(y))
        else:
            self._on_gpu.respond_dense(gpu.stream(), _own(batch), {r: gpu.all_readable(ts) for r, ts in y.items()})

    def fail(self, batch: Batch, reason: str) -> None:
        self._on_gpu.fail(self._gpu.stream(), _own(batch), reason)

    def reserve(self, batch: Batch, sender: int, specs: Iterable[Spec]) -> list[torch.Tensor]:
        lent = self._on_gpu.reserve(_own(batch), sender, _tensors.likes(specs), self._gpu.dlpack_device)
        return [as_torch(capsule) for capsule in lent]

    def pending(self) -> list[tuple[int, int, int]]:
        return self._on_gpu.pending()


def _own(batch: Batch) -> _native.GpuBatch:
    if not isinstance(batch, GpuBatch):
        raise InvalidArgument("the batch belongs to another rank")
    return batch._on_gpu
