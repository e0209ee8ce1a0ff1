"""Find out where a model came from, and load the tokenizer that lies with it."""

import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import metadata_load
from transformers.utils import cached_file

LICENSE_KEYS = ("license", "license_name", "license_link")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<id>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?(?P<subfolder>.*)")


@dataclass(frozen=True)
class Origin:
    """The folder that held the weights. A quantizer is told nothing else about them."""

    folder: Path
    """Absolute, or else a Hub id whose commit is not known."""

    @classmethod
    def of(cls, name: str) -> Self:
        """From the `name_or_path` of a model that was loaded without us, which is empty if it was never loaded."""
        return cls(Path(name).absolute() if os.path.isdir(name) else Path(name))

    def identity(self) -> dict[str, str | None]:
        """The Hub id and commit; for a local model, the folder's name and no more of its path."""
        if snapshot := SNAPSHOT.fullmatch(self.folder.as_posix()):
            return {"id": snapshot["id"].replace("--", "/"), "commit": snapshot["commit"]}
        on_hub = not self.folder.is_absolute() and len(self.folder.parts) == 2 and self.folder.parts[0] != ".."
        name = self.folder.as_posix() if on_hub else self.folder.name
        return {"id": name or None, "commit": None}

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        name, where = self._address()
        return load_tokenizer(name, trust_remote_code, **where) if self.folder.name else None

    def license(self) -> dict[str, str]:
        """What the model's card says of its licence; nothing if there is no card to be had."""
        name, where = self._address()
        try:
            card = cached_file(name, "README.md", **where | {"subfolder": ""}) if self.folder.name else None
            metadata = (metadata_load(card) if card else None) or {}
        except (OSError, ValueError, yaml.YAMLError):
            return {}
        terms = {key: metadata[key] for key in LICENSE_KEYS if isinstance(metadata.get(key), str)}
        if not terms.get("license_link", "http").startswith("http"):  # a file beside that card, and not beside ours
            file = terms.pop("license_link")
            terms |= {"license_link": f"https://huggingface.co/{name}/blob/{where['revision']}/{file}"} if where else {}
        return terms if "license" in terms else {}

    def processor_files(self) -> dict[str, bytes]:
        """How sound and images are prepared. They are copied, as loading them takes libraries that we do without."""
        name, where = self._address()
        files = {}
        for file in PROCESSOR_FILES if self.folder.name else ():
            if path := cached_file(name, file, **where, _raise_exceptions_for_missing_entries=False):
                files[file] = Path(path).read_bytes()
        return files

    def _address(self) -> tuple[str, dict[str, str]]:
        if snapshot := SNAPSHOT.fullmatch(self.folder.as_posix()):
            where = {"revision": snapshot["commit"], "cache_dir": snapshot["cache"], "subfolder": snapshot["subfolder"]}
            return str(self.identity()["id"]), where
        return str(self.folder), {}


def load_tokenizer(name: str, trust_remote_code: bool = False, **where: Any) -> Any:
    """The tokenizer, or None: token ids and self-sampled text can do without."""
    from transformers import AutoTokenizer

    if Path(name).is_dir() and not any(any(Path(name).glob(files)) for files in ("tokenizer*", "vocab*")):
        return None  # transformers would make up an empty one
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **where)
    except (OSError, ValueError) as error:
        warnings.warn(f"going on without a tokenizer, as that of {name} did not load: {error}", stacklevel=2)
        return None
