"""Where a run keeps what it has finished, so that the same run can go on after a crash, and what does not fit."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from hf_gptq_qat import crew

LOCK_FILE = ".hf-gptq-qat.lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`, which is made if need be and removed if that leaves it empty."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock((folder / LOCK_FILE).resolve(), timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"another run is writing to {folder}; wait for it, or choose another folder") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.lock_counter == 1:
                os.unlink(lock.lock_file)
                for path in made:
                    path.rmdir()
        lock.release()


@dataclass(frozen=True)
class Workspace:
    journal: Path | None = None
    """A folder whose name stands for all of the run's inputs. With none, nothing is remembered."""
    limit: int | None = None
    """Bytes of the device's memory that the run may use; by default, what is free."""

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The value, of plain containers and tensors on the CPU, from an earlier run if it got this far."""
        if self.journal is None:
            return compute()
        file = self.journal / f"{name}.pt"
        if self.has(name):
            return crew.from_first(None if crew.rank() else torch.load(file, weights_only=True))
        value = compute()
        if not crew.rank():
            with (draft := file.with_suffix(".partial")).open("wb") as content:
                torch.save(value, content)
                content.flush()
                os.fsync(content.fileno())
            draft.replace(file)
        return value

    def has(self, name: str) -> bool:
        return self.journal is not None and crew.from_first((self.journal / f"{name}.pt").exists())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as held:
            if self.journal is not None and not crew.rank():
                held.enter_context(locked(self.journal))
                for left_by_a_kill in self.journal.glob("spill-*"):
                    shutil.rmtree(left_by_a_kill)
            crew.gathered(None)  # the others wait for that
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        if self.journal is not None:
            self.journal.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="spill-", dir=self.journal) as folder:
            yield Path(folder)

    def clear(self) -> None:
        if self.journal is not None:
            shutil.rmtree(self.journal, ignore_errors=True)
            with suppress(OSError):
                self.journal.parent.rmdir()
