"""Find out where a model came from, and load the tokenizer that lies with it."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<id>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?(?P<subfolder>.*)")


@dataclass(frozen=True)
class Origin:
    """The folder that held the weights. A quantizer is told nothing else about them."""

    folder: Path

    def identity(self) -> dict[str, str | None]:
        """The Hub id and commit; for a local model, the folder's name and no more of its path."""
        if snapshot := SNAPSHOT.fullmatch(self.folder.as_posix()):
            return {"id": snapshot["id"].replace("--", "/"), "commit": snapshot["commit"]}
        return {"id": self.folder.name, "commit": None}

    def tokenizer(self) -> Any:
        if snapshot := SNAPSHOT.fullmatch(self.folder.as_posix()):
            where = {"revision": snapshot["commit"], "cache_dir": snapshot["cache"], "subfolder": snapshot["subfolder"]}
            return load_tokenizer(str(self.identity()["id"]), **where)
        return load_tokenizer(str(self.folder))


def load_tokenizer(name: str, **where: Any) -> Any:
    """The tokenizer, or None: token ids and self-sampled text can do without."""
    from transformers import AutoTokenizer

    if Path(name).is_dir() and not any(any(Path(name).glob(files)) for files in ("tokenizer*", "vocab*")):
        return None  # transformers would make up an empty one
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **where)
    except (OSError, ValueError) as error:
        warnings.warn(f"going on without a tokenizer, as that of {name} did not load: {error}", stacklevel=2)
        return None
