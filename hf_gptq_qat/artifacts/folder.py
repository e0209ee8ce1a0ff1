"""Put a checkpoint into a folder so that nothing else there is lost and nothing half-written loads."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_gptq_qat.artifacts.layout import MARKER
from hf_gptq_qat.artifacts.manifest import MANIFEST_FILE, sha256

MODEL_FILES = (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    "*.safetensors",
    "*.safetensors.index.json",
    "pytorch_model*.bin",
)


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def check_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(_nearest(folder)).free) < needed:
        raise OSError(f"{folder} needs {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free")


def check_writable(folder: Path) -> None:
    nearest = _nearest(folder)
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} is not writable")


def check_destination(folder: Path) -> set[str]:
    """Refuse a place that cannot take a checkpoint. Returns the files of an earlier one of ours."""
    check_writable(folder)
    hashes = _earlier_hashes(folder)
    model_files = {file.name for pattern in MODEL_FILES for file in folder.glob(pattern)}
    if not hashes:  # beside a checkpoint of ours, it is an export
        model_files |= {file.name for file in folder.glob("*.gguf")}
    if foreign := sorted(model_files - hashes.keys()):
        raise FileExistsError(f"{folder} holds another model ({foreign[0]}); choose another folder")
    # The rest is the tokenizer. Once any of it is edited, all of it is the user's.
    rest = {name for name in hashes.keys() - model_files if (folder / name).is_file()}
    if any(sha256(folder / name) != hashes[name] for name in rest):
        rest = set()
    listed = model_files | {name.split("/")[0] for name in rest} | {MANIFEST_FILE}
    return {file.name for file in folder.glob("*") if file.name in listed}


def _earlier_hashes(folder: Path) -> dict[str, str]:
    try:
        # Another model saved over ours leaves our manifest behind, but not our marker.
        if (folder / CONFIG_NAME).exists():
            json.loads((folder / CONFIG_NAME).read_bytes())["quantization_config"][MARKER]
        return dict(json.loads((folder / MANIFEST_FILE).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def clear_after_kill(folder: Path) -> None:
    """With the folder locked. Of the checkpoint that a killed save was replacing, only the card is worth having."""
    for scratch in folder.glob(".saving-*"):
        if (card := scratch / "old" / "README.md").exists() and not (folder / card.name).exists():
            card.replace(folder / card.name)
        shutil.rmtree(scratch)


@contextmanager
def staged(folder: Path, outdated: set[str]) -> Iterator[Path]:
    """A scratch folder whose files, if the block succeeds, move into `folder` in place of `outdated`."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))  # on the same disk, so that moves are renames
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _swap(folder, new, old, outdated)
        shutil.rmtree(old)
    finally:
        if not (old.exists() and any(old.iterdir())):  # else the rollback failed too, and these are the only copy
            shutil.rmtree(scratch)
        if created and not any(folder.iterdir()):
            folder.rmdir()


def _swap(folder: Path, new: Path, old: Path, outdated: set[str]) -> None:
    """Nothing loads without config.json, so it leaves first and comes last.

    The manifest does the opposite, so that a folder left by a kill is still known as ours.
    """

    def rank(name: str) -> int:
        return {MANIFEST_FILE: 0, CONFIG_NAME: 2}.get(name, 1)

    arriving = sorted((file.name for file in new.iterdir()), key=rank)
    leaving = sorted(outdated | {name for name in arriving if (folder / name).exists()}, key=rank, reverse=True)
    for file in filter(Path.is_file, new.iterdir()):
        with file.open("rb+") as content:
            os.fsync(content.fileno())
    moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
    done = []
    try:
        for source, target in moves:
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise
