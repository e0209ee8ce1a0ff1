"""The processes that share a run, through torch.distributed. Outside `together`, a process is a crew of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_size = ContextVar("size", default=1)


def join(device: torch.device) -> int:
    """Start the process group, if a launcher has asked for one. Returns the number of processes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        from accelerate import PartialState

        PartialState(cpu=device.type == "cpu")
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@contextmanager
def together(device: torch.device) -> Iterator[None]:
    token = _size.set(join(device))
    try:
        yield
    finally:
        _size.reset(token)


def size() -> int:
    return _size.get()


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def share(items: list[T]) -> list[T]:
    return items[rank() :: size()]


def add_up(tensors: Iterable[Tensor]) -> None:
    """Replace each by its sum over the processes."""
    for tensor in tensors if size() > 1 else ():
        dist.all_reduce(tensor)


def gathered(value: T) -> list[T]:
    """Each process's value. Tensors in it must be on the CPU."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def from_first(value: Any) -> Any:
    values = [value]
    if size() > 1:
        dist.broadcast_object_list(values)
    return values[0]
