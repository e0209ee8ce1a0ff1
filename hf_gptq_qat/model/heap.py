"""glibc keeps freed memory for itself, and reuses it badly for torch's aligned tensors."""

import ctypes

import psutil

SLACK = 1.08  # memory that is given back costs time when it is taken again


def release_free_memory() -> None:
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


class Heap:
    """When to give free memory back."""

    def __init__(self, limited: bool = False) -> None:
        self.limited, self.process = limited, psutil.Process()
        self.least = self.process.memory_info().rss

    def make_room(self) -> None:
        """Before much is allocated. It costs about a tenth of the time, so only where there is a limit to keep."""
        if self.limited:
            release_free_memory()

    def tidy(self) -> None:
        """Between batches: whenever the process has grown by a share of its size."""
        if (size := self.process.memory_info().rss) > SLACK * self.least:
            release_free_memory()
            self.least = self.process.memory_info().rss
        else:
            self.least = min(self.least, size)
