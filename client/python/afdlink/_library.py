"""The `torch.ops.afdlink` namespace, and the names by which its ops find Python objects."""

import itertools
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

import torch

from ._errors import Unavailable

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_library = torch.library.Library("afdlink", "FRAGMENT")  # type: ignore[no-untyped-call]


def custom_op(*mutated: str, fake: Callable[..., Any] = lambda *_: None) -> Callable[[_Function], _Function]:
    """Defines an op, with the function's name and annotations, and replaces the function with it.

    `torch.library.custom_op` would do the same, but each call would pass through its Python wrappers for autograd.
    """

    def define(function: _Function) -> _Function:
        name = function.__name__.lstrip("_")
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutated))  # type: ignore[no-untyped-call]
        _library.impl(name, function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"afdlink::{name}", fake, lib=_library)
        op: _Function = getattr(torch.ops.afdlink, name).default
        return op

    return define


@cache
def order_on(device: torch.device) -> torch.Tensor:
    """The tensor that every op claims to write to. The compiler then cannot delete, merge or reorder them."""
    with torch.inference_mode(False):  # An inference tensor could not be written outside that mode.
        return torch.zeros(1, device=device)


class Registry(Generic[_T]):
    """Objects by key, since an op cannot take one as an argument. It keeps none alive.

    A key is the same in each run of a program, so a graph from the compiler's cache finds the successor of its object.
    """

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[str, _T] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def add(self, name: str, owner: _T) -> str:
        with self._lock:
            key = next(key for n in itertools.count() if (key := f"{name}#{n}") not in self._objects)
            self._objects[key] = owner
        return key

    def __getitem__(self, key: str) -> _T:
        try:
            return self._objects[key]
        except KeyError:
            raise Unavailable(f"{key} is not attached, and a graph must not outlive its rank") from None
