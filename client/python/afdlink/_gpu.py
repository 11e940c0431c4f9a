"""Where a GPU rank's tensors live, and the stream that its calls go on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from . import _tensors
from ._errors import InvalidArgument, Unavailable
from ._tensors import OutByRank, TensorLike, TensorsByRank


def is_gpu(device: str | torch.device) -> bool:
    return str(device).partition(":")[0] != "cpu"


def check_cpu(device: str | torch.device, memory: str) -> None:
    if is_gpu(device):
        raise InvalidArgument("a subclass of a rank runs on the CPU; hold a rank on a GPU as a member instead")
    if memory not in ("auto", "host"):
        raise InvalidArgument(f"memory is {memory!r}, and a rank on the CPU has only host memory")


class Gpu:
    def __init__(self, device: str | torch.device) -> None:
        kind, _, number = str(device).partition(":")
        # A back end that PyTorch does not know, such as the tests' emulation, works on CPU tensors.
        self._known = kind in ("cuda", "hip")
        if self._known and not number:
            number = str(torch.cuda.current_device() if torch.cuda.is_available() else 0)
        self._number = number or "0"
        self.name = f"{'hip' if self._known and torch.version.hip else kind}:{self._number}"  # ROCm's says "cuda" too.

    def start(self) -> torch.device:
        """Call once the rank is attached, so that a missing driver is reported in its own words."""
        if self._known and not torch.cuda.is_available():
            raise Unavailable(f"cannot use {self.name}: this build of PyTorch has no support for it")
        self.device = torch.device("cuda", int(self._number)) if self._known else torch.device("cpu")
        self.dlpack_device = tuple(map(int, self.empty(0, torch.uint8).__dlpack_device__()))
        return self.device

    def stream(self) -> int:
        # The public current_stream() takes ten times as long. PyTorch's own generated code calls this one.
        return torch._C._cuda_getCurrentRawStream(self.device.index) if self._known else 0

    def is_capturing(self) -> bool:
        return self._known and torch.cuda.is_current_stream_capturing()

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_like(self, likes: Mapping[int, Sequence[tuple[Any, Sequence[int]]]]) -> TensorsByRank:
        return {
            rank: [self.empty(shape, _tensors.as_torch(sample).dtype) for sample, shape in own]
            for rank, own in likes.items()
        }

    def tensor(self, tensor: TensorLike) -> torch.Tensor:
        own = _tensors.as_torch(_tensors.dlpack_checked(tensor))
        if own.device != self.device:
            raise InvalidArgument(f"a tensor is on {own.device}, and the rank is on {self.device}")
        return own

    def tensors(self, out: OutByRank) -> TensorsByRank:
        return {rank: [self.tensor(tensor) for tensor in own] for rank, own in out.items()}

    def readable(self, tensor: TensorLike) -> Any:
        return _tensors.readable(self.tensor(tensor))

    def all_readable(self, tensors: Iterable[TensorLike]) -> list[Any]:
        return _tensors.all_readable(tensors, self.readable)


def capsules(tensors: TensorsByRank) -> dict[int, list[Any]]:
    return {rank: [to_dlpack(tensor) for tensor in own] for rank, own in tensors.items()}
