import os
from typing import Self, TypeAlias

import torch

from . import _native
from ._errors import Unavailable
from ._group import Group

SocketPath: TypeAlias = str | os.PathLike[str] | None


class Rank:
    """What both roles have."""

    _native: "_native._Rank"

    def __init__(self, group: Group, rank: int, device: str | torch.device) -> None:
        if str(device).partition(":")[0] != "cpu":
            raise Unavailable(f"device {device} cannot be used: this version has kernels for the CPU only")
        self.group = group
        self.rank = rank

    def wait_ready(self, timeout: float | None = None) -> None:
        """Waits until every rank of the other role is there."""
        self._native.wait_ready(timeout)

    def check(self) -> None:
        """Raises if the rank is closed or has been replaced."""
        self._native.check()

    def close(self) -> None:
        """Gives up the rank and wakes waiters. What was already answered is still delivered."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
