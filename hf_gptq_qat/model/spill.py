"""Move tensors into files. Each stays valid, as a view of its file, and the system reads back only what is used."""

import ctypes
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

SMALLEST = 2**16  # bytes that are worth a file


class Spill:
    """The files of one owner."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[int, tuple[Path, torch.UntypedStorage]] = {}  # by the address at which each is mapped

    def store(self, tensors: Iterable[Tensor]) -> None:
        """Those that were stored last time are only mapped afresh, which lets go of the pages read since."""
        earlier, self.files = self.files, {}
        for address, views in by_storage(tensors).items():
            storage = views[0].untyped_storage()
            if address in earlier:
                file, _ = earlier.pop(address)
            else:
                file = self.folder / uuid.uuid4().hex
                file.write_bytes(torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy().data)
            mapped: Any = torch.UntypedStorage.from_file(str(file), shared=True, nbytes=storage.nbytes())
            self.files[mapped.data_ptr()] = file, mapped
            repoint(views, mapped)
        for file, _ in earlier.values():
            file.unlink()

    def bring(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """Only a CPU can work on them where they are."""
        for address, views in by_storage(tensors).items() if device.type != "cpu" else ():
            if address in self.files:
                repoint(views, self.files[address][1].to(device=device))


def by_storage(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.untyped_storage().data_ptr()].append(tensor)
    return groups


def repoint(views: list[Tensor], storage: Any) -> None:
    for view in views:
        moved = torch.empty(0, dtype=view.dtype, device=storage.device)
        view.data = moved.set_(storage, view.storage_offset(), view.shape, view.stride())


def held_by(frame: FrameType | None) -> Iterator[Tensor]:
    """The large tensors among the variables of a paused call and its callers, and those of which they are views."""
    while frame is not None:
        for tensor in _tensors_in(list(frame.f_locals.values())):
            if tensor.untyped_storage().nbytes() >= SMALLEST and not isinstance(tensor._base, torch.nn.Parameter):
                yield from (tensor,) if tensor._base is None else (tensor, tensor._base)
        frame = frame.f_back


def _tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if type(value) is Tensor:
        yield value
    elif depth and isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)


def release_free_memory() -> None:
    """glibc keeps freed memory for itself, and that counts against a limit."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
