"""Read files and folders lazily, as records."""

import csv
import glob
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import fsspec

from hf_gptq_qat.data.columns import is_known_column

TEXT = (".txt", ".text", ".raw", ".md")
JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
BINARY = (".parquet", ".arrow")
READ = (*TEXT, ".json", *JSON_LINES, *TABLES, *BINARY)
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
UNREAD = (".zip", ".zst", ".tar", ".tgz", ".xls", ".xlsx", ".docx", ".pdf", ".pt", ".pkl", ".npy")
SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}

LONGEST_LINE = 2**20  # characters of plain text that are read at once
LARGEST_JSON = 2**28  # characters of one JSON value, which must be read whole
HEADER_WITHIN = 20  # lines


def format_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def path_records(path: Path, split: str) -> Any:
    if not path.is_dir():
        return _file_records(path)
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        from datasets import load_from_disk

        return load_from_disk(str(path))
    return chain.from_iterable(map(_file_records, _files_of(path, split)))


def _files_of(folder: Path, split: str) -> list[Path]:
    """Those that we can read. If any is named for a split, only those named for this one."""
    names = [
        file.relative_to(folder) for file in sorted(folder.rglob("*")) if format_of(file) in READ and file.is_file()
    ]
    names = [name for name in names if not re.search(r"(^|/)(\.|__|readme\.|dataset_infos?\.)", name.as_posix(), re.I)]
    by_split = {
        key: [name for name in names if re.search(rf"(?<![a-z])({words})(?![a-z])", name.as_posix(), re.I)]
        for key, words in SPLITS.items()
    }
    if not names:
        raise ValueError(f"the folder {folder.name} holds no file of a kind that is read: {', '.join(READ)}")
    if any(by_split.values()) and not by_split[split]:
        raise ValueError(f"the files in {folder.name} are named for splits, but none for {split}; name one file")
    return [folder / name for name in by_split[split] or names]


def _file_records(path: Path) -> Iterator[Any]:
    kind = format_of(path)
    if kind in UNREAD:
        raise ValueError(f"{path.name}: {kind} files are not read; save it as one of {', '.join(READ)}")
    try:
        if kind in BINARY:
            yield from _binary_records(path, kind)
            return
        compression = COMPRESSIONS.get(path.suffix.lower())
        with path.open("rb") as raw, _as_text(raw, compression) as text:
            reader = _json_records if kind in (".json", *JSON_LINES) else _table_records if kind in TABLES else _lines
            yield from reader(text)
    except UnicodeError:
        raise ValueError(f"{path.name} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, csv.Error, OSError, EOFError) as error:
        raise ValueError(f"{path.name} could not be read: {error}") from error


def _as_text(raw: Any, compression: str | None) -> TextIO:
    return io.TextIOWrapper(fsspec.compression.compr[compression](raw, mode="rb"), encoding="utf-8-sig")


def _lines(text: TextIO, longest: int = LONGEST_LINE) -> Iterator[str]:
    for line in iter(partial(text.readline, longest), ""):
        if "\0" in line:  # as in UTF-16 with no byte-order mark
            raise UnicodeError
        yield line


def _json_records(text: TextIO) -> Iterator[Any]:
    """One value a line, or one in all: a list of records, or an object that holds one."""
    lines = ((number, line) for number, line in enumerate(_lines(text, LARGEST_JSON), 1) if line.strip())
    start = list(islice(lines, 2))
    try:
        if len(start) == 2:
            json.loads(start[0][1])
            is_whole = False
        else:
            is_whole = bool(start)
    except json.JSONDecodeError:
        is_whole = True
    if is_whole:
        yield from _whole_json("".join(line for _, line in start) + text.read(LARGEST_JSON))
        return
    for number, line in chain(start, lines):
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from None


def _whole_json(content: str) -> Iterable[Any]:
    if len(content) >= LARGEST_JSON:
        raise ValueError(f"one JSON value may have {LARGEST_JSON:,} characters at most; save it as JSON Lines")
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
    if isinstance(value, dict) and not any(map(is_known_column, value)):
        lists = [inner for inner in value.values() if isinstance(inner, list)]
        value = lists[0] if len(lists) == 1 else value
    is_one_row = not isinstance(value, list) or (value and (isinstance(value[0], int) or _is_turn(value[0])))
    return [value] if is_one_row else value


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"role", "content"}


def _table_records(text: TextIO) -> Iterator[dict[str, str]]:
    """The header is the first line that names a column we know. It also shows which separator is in use."""
    lines, seen = _lines(text, LARGEST_JSON), []
    for line in islice(lines, HEADER_WITHIN):
        seen.append(line.strip()[:200])
        splits = {
            mark: next(csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=True), []) for mark in ",;\t|"
        }
        if fitting := [mark for mark, cells in splits.items() if any(map(is_known_column, cells))]:
            break
    else:
        if first := next(filter(None, seen), None):
            raise ValueError(f"it has no column named 'text'; its first line is: {first}")
        return
    header = splits[fitting[0]]
    # With one column there is no separator, and any in a line is text.
    mark = fitting[0] if len(header) > 1 else "\0"
    rows = csv.reader(lines, delimiter=mark, strict=True, skipinitialspace=f"{mark} " in line)  # if the header does
    for number, cells in enumerate(rows, 1):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"row {number} has {len(cells)} cells and the header {len(header)}; put text in quotes")
        if any(cell.strip() for cell in cells):
            yield dict(zip(header, cells + [""] * len(header), strict=False))


def _binary_records(path: Path, kind: str) -> Iterator[Any]:
    from datasets import load_dataset_builder

    # `load_dataset` would also tell a download counter.
    builder = load_dataset_builder(kind[1:], data_files=glob.escape(str(path.absolute())))
    yield from builder.as_streaming_dataset("train")
