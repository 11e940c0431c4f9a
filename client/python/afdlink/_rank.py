import os
from typing import Literal, Self, TypeAlias

import torch

from . import _native
from ._group import Group

SocketPath: TypeAlias = str | os.PathLike[str] | None
MemoryChoice: TypeAlias = Literal["auto", "device", "host"]


class Rank:
    """What both roles have."""

    def __init__(self, group: Group, rank: int, native: "_native._Rank") -> None:
        self._rank = native
        self.group = group
        self.rank = rank
        self.device = torch.device("cpu")
        """Where its tensors live."""

    def wait_ready(self, timeout: float | None = None) -> None:
        """Waits until every rank of the other role is there."""
        self._rank.wait_ready(timeout)

    def check(self) -> None:
        """Raises if the rank is closed or has been replaced, or if a call on the GPU has failed by now."""
        self._rank.check()

    def close(self) -> None:
        """Gives up the rank and wakes waiters. What was already answered is still delivered."""
        self._rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
