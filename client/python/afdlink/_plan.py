import ctypes
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from . import _native
from ._errors import InvalidArgument
from ._tensors import TensorLike, as_torch, readable

Layout: TypeAlias = Literal["contiguous", "masked", "tokens"]


class RowFormat(NamedTuple):
    """In bytes. A token's row in a request is its values, and then at `scales_offset` its scales."""

    value_bytes: int
    scales_offset: int
    scale_bytes: int
    row_stride: int
    reply_row_bytes: int


class Offsets(NamedTuple):
    token_offsets: torch.Tensor
    sources: torch.Tensor
    offsets: torch.Tensor
    counts: torch.Tensor


def allocate_offsets(local_ids: TensorLike, experts: int, layout: Layout = "contiguous", align: int = 1) -> Offsets:
    """The allocator behind every batch, for int32 ids [senders, tokens, topk] on the CPU. See `Plan`."""
    return Offsets(*map(as_torch, _native.allocate_offsets(readable(local_ids), experts, layout, align)))


@dataclass(frozen=True)
class Plan:
    """Where a routed batch's rows lie, where each goes, and where its reply belongs. Its tensors are borrowed on the
    rank's device until the batch is answered, and must not be written."""

    struct: bytes
    """The C struct `afdlink_plan`, to pass to a kernel."""
    format: RowFormat
    blocks: torch.Tensor
    """int64 [senders, 3]: the addresses of its rows and of its reply, then its tokens and reply rows as two int32."""
    local_ids: torch.Tensor
    """int32 [senders, max_tokens, topk], set for a sender's first `tokens`. -1 where the expert is not this rank's."""
    weights: torch.Tensor
    token_offsets: torch.Tensor
    """The same shape: the row of the batch, or -1."""
    reply_rows: torch.Tensor
    """int32 [senders, max_tokens]: the token's row in its sender's reply, or -1."""
    sources: torch.Tensor
    """int32 [rows, 2]: each row's sender and token, and -1 for padding."""

    @property
    def tokens(self) -> torch.Tensor:
        """Each sender's number of tokens, which is zero if it is not in the batch."""
        return self.blocks.view(torch.int32)[:, 4]

    def rows(self, sender: int) -> torch.Tensor:
        """On the CPU: uint8 [tokens, row_stride]. It lies in read-only memory, so writing to it ends the process."""
        return self._block(sender, 0, self.format.row_stride)

    def reply(self, sender: int) -> torch.Tensor:
        """On the CPU: uint8 [reply rows, reply_row_bytes], to fill. It has no rows if no reply is wanted."""
        return self._block(sender, 1, self.format.reply_row_bytes)

    def _block(self, sender: int, which: int, row_bytes: int) -> torch.Tensor:
        if self.blocks.device.type != "cpu":
            raise InvalidArgument("only the GPU knows where its blocks lie; give a kernel the plan's struct or blocks")
        address, rows = int(self.blocks[sender, which]), int(self.blocks.view(torch.int32)[sender, 4 + which])
        if address == 0 or rows == 0:
            return torch.empty(0, row_bytes, dtype=torch.uint8, device="cpu")
        memory: Any = (ctypes.c_char * (rows * row_bytes)).from_address(address)
        memory.owner = self.blocks  # Which keeps the block mapped.
        return torch.frombuffer(memory, dtype=torch.uint8).view(rows, row_bytes)


def plan_of(native: tuple[bytes, tuple[int, ...], list[Any]]) -> Plan:
    struct, row_format, tensors = native
    return Plan(struct, RowFormat(*row_format), *map(as_torch, tensors))
