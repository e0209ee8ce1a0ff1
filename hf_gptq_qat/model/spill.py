"""Move tensors off the heap, in place: into files, or into buffers that are used again and again."""

import mmap
import uuid
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SPARES = 4


class Pool:
    """For a CPU. Left on the heap, among tensors that come and go, those that stay would cost twice their size."""

    def __init__(self) -> None:
        self.buffers: dict[int, torch.UntypedStorage] = {}  # by address

    def store(self, tensors: Iterable[Tensor]) -> None:
        for address, views in by_storage(tensors).items():
            if address not in self.buffers:
                storage = views[0].untyped_storage()
                repoint(views, self._unused(storage.nbytes()).copy_(storage))

    def _unused(self, size: int) -> torch.UntypedStorage:
        alone = _users(torch.UntypedStorage())
        unused = [buffer for buffer in self.buffers.values() if _users(buffer) == alone]
        for buffer in unused:
            if buffer.nbytes() == size:
                return buffer
        for buffer in unused[:-SPARES]:  # where blocks differ in size, they would pile up
            del self.buffers[buffer.data_ptr()]
        buffer = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8).untyped_storage()
        return self.buffers.setdefault(buffer.data_ptr(), buffer)


def _users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


class Spill:
    """The files of one owner. Each tensor stays valid, as a view of its file, which is read only as needed."""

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
