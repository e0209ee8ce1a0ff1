"""The tensors that a paused call holds in its variables, and which of them it will never read again."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

SMALLEST = 2**16  # bytes that are worth moving or freeing

Place = tuple[Any, ...]
"""A function, which of its nested calls, a variable, and keys within that."""


def held_by(frame: FrameType | None) -> Iterator[tuple[Place, Tensor]]:
    """The large tensors among the variables of a paused call and its callers, and those of which they are views."""
    calls = Counter[str]()
    while frame is not None:
        calls[function := frame.f_code.co_qualname] += 1
        for place, tensor in _tensors_in(dict(frame.f_locals), (function, calls[function])):
            if tensor.untyped_storage().nbytes() >= SMALLEST and not isinstance(tensor._base, torch.nn.Parameter):
                yield from ((place, one) for one in (tensor, tensor._base) if one is not None)
        frame = frame.f_back


def _tensors_in(value: Any, place: Place = (), depth: int = 4) -> Iterator[tuple[Place, Tensor]]:
    if type(value) is Tensor and value.layout is torch.strided:
        yield place, value
    elif depth and isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, (*place, key), depth - 1)


class Reads(TorchDispatchMode):
    """While entered, it sees which of the tensors that it was told to watch are read."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: set[Place] = set()
        self.read: set[Place] = set()
        self.waiting = WeakKeyDictionary[torch.UntypedStorage, list[Place]]()

    def watch(self, held: Iterable[tuple[Place, Tensor]]) -> None:
        for place, tensor in held:
            self.watched.add(place)
            self.waiting.setdefault(tensor.untyped_storage(), []).append(place)

    def spent(self) -> set[Place]:
        """Ask once the call is over. A tensor that has outlived it, in some cache, may yet be read."""
        return self.watched.difference(self.read, *self.waiting.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, tensor in _tensors_in((args, kwargs)):
            self.read.update(self.waiting.pop(tensor.untyped_storage(), ()))
        return func(*args, **kwargs or {})


def drop_spent(held: Iterable[tuple[Place, Tensor]], spent: set[Place]) -> list[Tensor]:
    """Free what is held in `spent` places alone, and give the rest.

    A freed tensor keeps its shape and reads as NaN, so a pass that reads one after all fails, and is not just wrong.
    """
    held = list(held)
    needed = {one.untyped_storage() for place, one in held if place not in spent or not one.is_floating_point()}
    kept = []
    for tensor in {id(one): one for _, one in held}.values():
        if tensor.untyped_storage() in needed:
            kept.append(tensor)
        else:
            tensor.data = _nan(tensor.dtype).expand(tensor.shape)
    return kept


@cache
def _nan(dtype: torch.dtype) -> Tensor:
    """One for all, since every small thing that stays on the heap keeps the space around it from being reused."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan, dtype=dtype, device="cpu")
