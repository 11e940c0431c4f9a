from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal, get_args

import torch

from . import _native
from ._errors import InvalidArgument
from ._plan import Layout, RowFormat

Role = Literal["attention", "ffn"]


@dataclass(frozen=True)
class Moe:
    """The routed exchange of a group.

    `wire` is None to send rows unchanged; "fp8_e4m3", "fp8_e4m3_ue8m0", "fp8_e4m3fnuz" or "int8" to quantise them; or
    "mxfp8", "mxfp4" or "nvfp4" for rows that come so. `placement` lists each FFN rank's expert ids; an id on several
    ranks has replicas, and the default deals out contiguous runs. `activation` is only compared between ranks.
    `reduce_groups` are lists of FFN ranks, usually those of a node, whose replies are summed before they travel.
    """

    experts: int
    topk: int
    wire: str | None = None
    placement: Sequence[Sequence[int]] | None = None
    activation: str | Enum = "silu"
    reduce_groups: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        if isinstance(self.activation, Enum):
            value = self.activation.value
            object.__setattr__(self, "activation", value if isinstance(value, str) else self.activation.name.lower())
        if self.placement is not None:
            if len(self.placement) == 0:
                raise InvalidArgument("placement is empty; it needs a list for each FFN rank")
            object.__setattr__(self, "placement", tuple(tuple(map(int, ids)) for ids in self.placement))
        object.__setattr__(self, "reduce_groups", tuple(tuple(map(int, ranks)) for ranks in self.reduce_groups))

    def _to_native(self) -> _native.Moe:
        return _native.Moe(
            self.experts, self.topk, self.wire or "none", self.placement or (), str(self.activation), self.reduce_groups
        )


@dataclass(frozen=True)
class Group:
    """One deployed model: the spec that all of its ranks must give.

    `dtype` is that of routed inputs, replies and results. `request_bytes` and `reply_bytes` are the room for the
    tensors of one dense request or reply: by default `max_tokens` rows plus 64 KiB.
    """

    name: str
    attention_ranks: int
    ffn_ranks: int
    hidden: int
    max_tokens: int
    stages: int = 3
    dtype: str | torch.dtype = "bfloat16"
    moe: Moe | None = None
    request_bytes: int | None = None
    reply_bytes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        self._to_native()  # Refuses a bad spec now.

    def experts(self, ffn_rank: int) -> list[int]:
        """The ids of an FFN rank's experts, in the order of its batches."""
        return self._to_native().experts(ffn_rank)

    def capacity(self, ffn_rank: int, align: int = 1, layout: Layout = "contiguous") -> int:
        """The most rows that a batch on that rank can have."""
        return self._to_native().capacity(ffn_rank, align, layout)

    def outbox_bytes(self, role: Role) -> int:
        """The shared memory of one rank of that role, with its headers."""
        return self._memory(role)[0]

    def mirror_bytes(self, role: Role) -> int:
        """The same for a mirror of such a rank. Requests have one per node that reads them, and replies per reader."""
        return self._memory(role)[1]

    def row_format(self) -> RowFormat:
        """How a token's row lies in a block."""
        return RowFormat(*self._to_native().row_format())

    def _memory(self, role: Role) -> tuple[int, int]:
        if role not in get_args(Role):
            raise InvalidArgument(f"role is {role!r}; choose from attention, ffn")
        return self._to_native().memory(role == "ffn")

    def _to_native(self) -> _native.Group:
        return _native.Group(
            self.name,
            self.attention_ranks,
            self.ffn_ranks,
            self.hidden,
            self.max_tokens,
            self.stages,
            str(self.dtype),
            None if self.moe is None else self.moe._to_native(),
            self.request_bytes,
            self.reply_bytes,
        )
