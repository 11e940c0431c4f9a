import math
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, TypeAlias

import torch

from . import _native, _tensors
from ._errors import InvalidArgument
from ._gpu import check_cpu, is_gpu
from ._group import Group
from ._plan import Layout, Plan, plan_of
from ._rank import MemoryChoice, Rank, SocketPath
from ._tensors import OutByRank, Spec, TensorLike, TensorsByRank, as_torch, writable

BatchOut: TypeAlias = TensorLike | tuple[TensorLike, TensorLike | None] | OutByRank | None
ScaleOrder: TypeAlias = Literal["row_major", "column_major"]


def is_column_major(scales: ScaleOrder) -> bool:
    if scales not in ("row_major", "column_major"):
        raise InvalidArgument(f"scales is {scales!r}; choose from row_major, column_major")
    return scales == "column_major"


def row_outputs(out: BatchOut, column_major: bool) -> tuple[TensorLike | None, TensorLike | None]:
    """A routed batch's `out`, as the native module takes it: column-major scales are its transpose."""
    if isinstance(out, Mapping):
        raise InvalidArgument("out does not suit a routed batch")
    tokens, scales = out if isinstance(out, tuple) else (out, None)
    return tokens, as_torch(scales).mT if column_major and scales is not None else scales


class Batch:
    """Requests of one kind and layer, at most one per sender.

    A routed batch has `tokens`: rows, expert by expert, and within an expert by sender and then token. `scales` has
    their scales, or is None. A dense batch has `tensors`, by sender.
    """

    tokens: torch.Tensor
    scales: torch.Tensor | None
    tensors: TensorsByRank

    def __init__(self, native: _native.Batch, ranks: int) -> None:
        self._native = native
        self._ranks = ranks
        self.kind: Literal["routed", "dense"] = "routed" if native.routed else "dense"

    def _set_rows(self, tokens: torch.Tensor, scales: torch.Tensor | None, rows: int, column_major: bool) -> None:
        """Cuts off what the caller's tensors have to spare."""
        self.tokens = tokens if tokens.ndim == 3 or tokens.shape[0] == rows else tokens[:rows]
        if scales is not None and (column_major or scales.shape[0] != rows):
            scales = (scales.mT if column_major else scales)[..., : self.tokens.shape[-2], :]
        self.scales = scales

    def _map(self, name: str) -> torch.Tensor | None:
        capsule = getattr(self._native, name)()
        return None if capsule is None else as_torch(capsule)

    @cached_property
    def m_indices(self) -> torch.Tensor | None:
        """In the contiguous layout: each row's local expert as int32, and -1 for padding."""
        return self._map("m_indices")

    @cached_property
    def topk_ids(self) -> torch.Tensor | None:
        """In the tokens layout: each row's local experts as int32 [rows, topk], and -1 for those of other ranks."""
        return self._map("topk_ids")

    @cached_property
    def topk_weights(self) -> torch.Tensor | None:
        """In the tokens layout: their weights, as float32."""
        return self._map("topk_weights")

    @property
    def layer(self) -> int:
        return self._native.layer

    @cached_property
    def layer_tensor(self) -> torch.Tensor:
        """The layer, on the rank's device."""
        return torch.tensor(self.layer, device="cpu")

    @cached_property
    def live(self) -> torch.Tensor:
        """For each attention rank, one if it is in this batch, and else zero."""
        return torch.tensor([int(rank in self.senders) for rank in range(self._ranks)], device="cpu")

    @cached_property
    def senders(self) -> list[int]:
        """The attention ranks, in order."""
        return [sender for sender, _, _ in self._native.requests()]

    @cached_property
    def stages(self) -> list[int]:
        """The stage of each sender's request."""
        return [stage for _, stage, _ in self._native.requests()]

    @cached_property
    def experts(self) -> torch.Tensor:
        """Each local expert's id."""
        return as_torch(self._native.experts())

    @cached_property
    def offsets(self) -> torch.Tensor:
        """Each local expert's first row."""
        return as_torch(self._native.offsets())

    @cached_property
    def counts(self) -> torch.Tensor:
        """Each local expert's number of rows."""
        return as_torch(self._native.counts())


class Ffn(Rank):
    """An FFN rank. Attaching does not wait for peers.

    `max_batch_rows` caps a routed batch, not counting padding. `linger` is how many seconds a batch that is formed on
    arrival waits for the other live senders, and `sum_wait` how long `respond` waits for the others of a reduce group.
    """

    def __new__(
        cls, group: Group, rank: int, socket: SocketPath = None, device: str | torch.device = "cpu", *_: Any, **__: Any
    ) -> "Ffn":
        from ._gpu_ffn import GpuFfn

        return super().__new__(GpuFfn if cls is Ffn and is_gpu(device) else cls)

    def __init__(
        self,
        group: Group,
        rank: int,
        socket: SocketPath = None,
        device: str | torch.device = "cpu",
        timeout: float = math.inf,
        *,
        max_batch_rows: int | None = None,
        linger: float = 20e-6,
        sum_wait: float = 0.1,
        memory: MemoryChoice = "auto",
    ) -> None:
        check_cpu(device, memory)
        self._native = _native.Ffn(
            group._to_native(), rank, os.fspath(socket or ""), timeout, max_batch_rows, linger, sum_wait
        )
        super().__init__(group, rank, self._native)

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
        """Returns the next batch: on arrival, or with `stage`, once every live sender (or each of `senders`) has sent.

        In the "masked" layout `tokens` is [local experts, room for every token, hidden]. In the "tokens" layout it has
        a row per token, which is answered already weighted and summed. With `gather=False` it has neither `tokens` nor
        `scales`; see `plan`.

        Each expert's rows start at a multiple of `align`. `out` is a tensor or (tokens, scales) with enough rows for a
        routed batch, and a dict like `Batch.tensors` for a dense one. With `copy=False` dense tensors are borrowed
        until the batch is answered. They lie in read-only memory, so writing to one ends the process.

        On a GPU, a batch with `stage` is formed there, without the host waiting, unless `on_host` is set. It is dense
        if `out` is a dict, and otherwise routed, with room for `max_tokens` from each sender. With `layer` it holds
        only requests of that layer, and is empty if every sender is at another.
        """
        if layer is not None:
            raise InvalidArgument("layer is for a batch that a GPU forms; on the CPU, read batch.layer")
        column_major = is_column_major(scales)
        # A masked batch is mostly unused rows, which must be valid, so it lies in memory that is kept for it.
        kept = gather and layout == "masked" and out is None
        ranks = None if senders is None else list(senders)
        native = self._native.receive(stage, ranks, layout, align, column_major, kept, timeout)
        try:
            batch = Batch(native, self.group.attention_ranks)
            if batch.kind == "dense":
                if out is not None and not isinstance(out, Mapping):
                    raise InvalidArgument("out does not suit a dense batch")
                batch.tensors = _tensors.received(native.tensors(_tensors.writable_by_rank(out), copy), out)
            elif gather:
                own = (None, None) if out is None else row_outputs(out, column_major)
                made = native.gathered() if kept else native.gather(writable(own[0]), writable(own[1]))
                row_scales = made[1] if own[1] is None else own[1]
                tokens = as_torch(made[0] if own[0] is None else own[0])
                batch._set_rows(tokens, None if row_scales is None else as_torch(row_scales), native.rows, column_major)
        except BaseException:
            self._native.put_back(native)
            raise
        return batch

    def plan(self, batch: Batch) -> Plan:
        """For a kernel that reads the senders' blocks and writes their replies itself. Then call `commit`."""
        return plan_of(self._native.plan(batch._native))

    def commit(self, batch: Batch) -> None:
        """Answers a batch with the replies that were written through its plan."""
        self._native.commit(batch._native)

    def respond(self, batch: Batch, y: TensorLike | Mapping[int, Iterable[TensorLike]]) -> None:
        """Answers a routed batch with a row per row of `batch.tokens`, and a dense one with tensors for each sender."""
        if isinstance(y, torch.Tensor) or not isinstance(y, Mapping):
            self._native.respond_routed(batch._native, _tensors.readable(y))
        else:
            self._native.respond_dense(batch._native, {rank: _tensors.all_readable(ts) for rank, ts in y.items()})

    def fail(self, batch: Batch, reason: str) -> None:
        """Answers with a `RemoteError` that holds the first 576 bytes of `reason`."""
        self._native.fail(batch._native, reason)

    def reserve(self, batch: Batch, sender: int, specs: Iterable[Spec]) -> list[torch.Tensor]:
        """Returns a tensor in the reply block for each (shape, dtype). Passing them to `respond` copies nothing.

        They must not be written after that.
        """
        return [as_torch(capsule) for capsule in self._native.reserve(batch._native, sender, _tensors.likes(specs))]

    def pending(self) -> list[tuple[int, int, int]]:
        """(sender, stage, layer) of each open request that this rank has not answered."""
        return self._native.pending()
