import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from . import _native, _tensors
from ._errors import InvalidArgument
from ._ffn import Batch, BatchOut, Ffn, ScaleOrder, is_column_major, row_outputs
from ._gpu import Gpu, capsules
from ._group import Group
from ._plan import Layout, Plan, plan_of
from ._rank import MemoryChoice, Rank, SocketPath
from ._tensors import Spec, TensorLike, TensorsByRank, as_torch, writable

RowShapes: TypeAlias = tuple[int, dict[str, tuple[str, list[int]]]]


class Places(NamedTuple):
    """Where a batch goes."""

    rows: dict[str, torch.Tensor] | None  # Of a routed one.
    tensors: TensorsByRank
    contents: torch.Tensor  # offsets, counts, live, layer

    def to_native(self) -> tuple[dict[str, Any] | None, dict[int, list[Any]], Any]:
        rows = None if self.rows is None else {name: writable(tensor) for name, tensor in self.rows.items()}
        return rows, capsules(self.tensors), writable(self.contents)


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
        self._rows = places.rows or {}
        if places.rows is None:
            self.tensors = places.tensors

    def _map(self, name: str) -> torch.Tensor | None:
        return self._rows.get(name)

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
        sum_wait: float = 0.1,
        memory: MemoryChoice = "auto",
    ) -> None:
        self._gpu = Gpu(device)
        path = os.fspath(socket or "")
        self._on_gpu = _native.GpuFfn(
            group._to_native(), rank, path, timeout, max_batch_rows, linger, sum_wait, self._gpu.name, memory
        )
        Rank.__init__(self, group, rank, self._on_gpu)
        self.device = self._gpu.start()
        self._experts = torch.tensor(group.experts(rank), dtype=torch.int64, device=self._gpu.device)

    def receive(
        self,
        stage: int | None = None,
        senders: Iterable[int] | None = None,
        layout: Layout = "contiguous",
        align: int = 1,
        out: BatchOut = None,
        timeout: float | None = None,
        *,
        scales: ScaleOrder = "row_major",
        gather: bool = True,
        copy: bool = True,
        layer: int | None = None,
        max_tokens: int | None = None,
        on_host: bool = False,
    ) -> Batch:
        column_major = is_column_major(scales)
        ranks = None if senders is None else list(senders)
        stream = self._gpu.stream()
        if stage is not None and not on_host and (out is not None or self.group.moe is not None):
            options = (stage, ranks, layer, max_tokens, layout, align, column_major, timeout)
            shapes = None if isinstance(out, Mapping) else self._on_gpu.shapes(options)
            places = self._places(out, shapes, column_major, gather)
            batch = GpuBatch(self, self._on_gpu.receive(stream, options, places.to_native()), places, stage, layer)
        elif layer is not None:
            raise InvalidArgument("layer is for a batch that the GPU forms: pass stage, and out if it is dense")
        else:
            native = self._on_gpu.accept(stream, stage, ranks, layout, align, column_major, timeout)
            try:
                shapes = native.shapes() if native.routed else None
                if not native.routed and out is None:
                    out = self._gpu.empty_like(native.tensors())
                elif not native.routed and isinstance(out, Mapping):
                    out = {sender: out[sender] for sender, _, _ in native.requests() if sender in out}
                places = self._places(out, shapes, column_major, gather)
                self._on_gpu.read(stream, native, places.to_native())
            except BaseException:
                self._on_gpu.put_back(native)
                raise
            batch = GpuBatch(self, native, places, None, native.layer)
        if shapes is not None and places.rows is not None and gather:
            batch._set_rows(places.rows["tokens"], places.rows.get("scales"), shapes[0], column_major)
        return batch

    def _places(self, out: BatchOut, shapes: RowShapes | None, column_major: bool, gather: bool) -> Places:
        gpu = self._gpu
        contents = gpu.empty(2 * len(self._experts) + self.group.attention_ranks + 1, torch.int64)
        if shapes is None:
            if not isinstance(out, Mapping):
                raise InvalidArgument("out does not suit a dense batch")
            return Places(None, gpu.tensors(out), contents)
        given = zip(("tokens", "scales"), row_outputs(out, column_major), strict=True)
        rows = {name: gpu.tensor(tensor) for name, tensor in given if tensor is not None}
        for name, (dtype, shape) in shapes[1].items():
            if name not in rows and (gather or name not in ("tokens", "scales")):
                rows[name] = gpu.empty(shape, getattr(torch, dtype))
                if len(shape) == 3:  # A masked batch is mostly unused rows, which must be valid.
                    rows[name].view(torch.uint8).zero_()
        if not gather:
            rows["sources"] = gpu.empty((shapes[0], 2), torch.int32)
        return Places(rows, {}, contents)

    def plan(self, batch: Batch) -> Plan:
        plan = plan_of(self._on_gpu.plan(_own(batch), self._gpu.dlpack_device))
        return dataclasses.replace(plan, sources=cast(torch.Tensor, batch._map("sources")))  # Which owns its memory.

    def commit(self, batch: Batch) -> None:
        self._on_gpu.commit(self._gpu.stream(), _own(batch))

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
