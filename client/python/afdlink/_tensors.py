"""Between users' tensors and the DLPack capsules that the native module takes and returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from ._errors import InvalidArgument


class TensorLike(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


TensorsByRank: TypeAlias = dict[int, list[torch.Tensor]]
OutByRank: TypeAlias = Mapping[int, Sequence[TensorLike]]
Spec: TypeAlias = tuple[Sequence[int], torch.dtype]


def readable(tensor: TensorLike) -> Any:
    # A capsule straight from PyTorch takes a fraction of the time of its `__dlpack__`.
    if isinstance(tensor, torch.Tensor):
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        return to_dlpack(tensor.contiguous())
    return dlpack_checked(tensor)


def all_readable(tensors: Iterable[TensorLike], convert: Callable[[TensorLike], Any] = readable) -> list[Any]:
    if hasattr(tensors, "__dlpack__"):
        raise InvalidArgument("a dense exchange takes a list of tensors, not a tensor")
    return [convert(tensor) for tensor in tensors]


def writable(tensor: TensorLike | None) -> Any:
    if tensor is None:
        return None
    return to_dlpack(tensor) if isinstance(tensor, torch.Tensor) else dlpack_checked(tensor)


def writable_by_rank(out: OutByRank | None) -> dict[int, list[Any]] | None:
    return None if out is None else {rank: [writable(t) for t in tensors] for rank, tensors in out.items()}


def as_torch(tensor: Any) -> torch.Tensor:
    return tensor if isinstance(tensor, torch.Tensor) else from_dlpack(tensor)


def received(capsules: Mapping[int, Sequence[Any]], out: OutByRank | None) -> TensorsByRank:
    return {rank: [as_torch(t) for t in (capsules if out is None else out)[rank]] for rank in capsules}


def likes(specs: Iterable[Spec]) -> list[tuple[Any, list[int]]]:
    return [(to_dlpack(torch.empty(0, dtype=dtype, device="cpu")), list(shape)) for shape, dtype in specs]


def dlpack_checked(tensor: TensorLike) -> TensorLike:
    if not hasattr(tensor, "__dlpack__"):
        raise InvalidArgument(f"expected a tensor that supports DLPack, not {type(tensor).__name__}")
    return tensor
