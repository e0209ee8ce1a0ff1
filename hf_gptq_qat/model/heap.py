"""glibc keeps freed memory for itself, and reuses it badly for torch's aligned tensors."""

import ctypes

import psutil

SLACK = 1.08  # memory that is given back costs time when it is taken again


def release_free_memory() -> None:
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


class Heap:
    """Releases free memory whenever the process has grown by a share of its size."""

    def __init__(self) -> None:
        self.process = psutil.Process()
        self.least = self.process.memory_info().rss

    def tidy(self) -> None:
        if (size := self.process.memory_info().rss) > SLACK * self.least:
            release_free_memory()
            self.least = self.process.memory_info().rss
        else:
            self.least = min(self.least, size)
