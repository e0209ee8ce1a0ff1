"""Read a source lazily, as documents: strings, chats or token ids."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Chat = list[Mapping[str, Any]]
Document = str | Chat | Tensor

HUB_DATASET = re.compile(
    r"(?P<id>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?(:(?P<config>[\w.-]*)(:(?P<split>[\w.-]+))?)?"
)
JSON_LINES = (".jsonl", ".ndjson")
UNREAD_FORMATS = (".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zip", ".zst", ".xlsx", ".pdf")


def documents(source: Any, split: str) -> Iterator[Document]:
    """`split` is the one to take from a source that has several and names none."""
    column = None
    for record in _records(source, split):
        if isinstance(record, Mapping) and record:
            if column not in record:
                # Only the first record may be guessed from: a later one that lacks its text must not give its id.
                column = _column(record, may_guess=column is None)
            yield from _parse(record[column], record.get("attention_mask"))
        else:
            yield from _parse(record, None)


def _records(source: Any, split: str) -> Iterable[Any]:
    if isinstance(source, str | os.PathLike):
        return _named_records(os.fspath(source), split)
    if isinstance(source, Mapping):
        if "input_ids" not in source and split not in source:
            raise ValueError(
                f"the dataset has no {split!r} split; pass one of its parts: {', '.join(map(str, source))}"
            )
        if "input_ids" not in source:
            return source[split]
        if len(source["input_ids"]) and np.ndim(source["input_ids"][0]):  # a tokenizer's output for several texts
            return (dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True))
        return [source]
    if isinstance(source, Tensor) or (isinstance(source, np.ndarray) and np.issubdtype(source.dtype, np.number)):
        return [source]
    if hasattr(source, "itertuples"):  # a pandas DataFrame, which iterates over its column names
        return source.to_dict("records")
    if not isinstance(source, Iterable):
        raise ValueError(f"a dataset must be a path, a Hub id or an iterable, not {type(source).__name__}")
    return source


def hub_dataset(name: str) -> re.Match[str] | None:
    """The parts of `ID[@REVISION][:CONFIG[:SPLIT]]`, unless `name` is a path or looks like a file's."""
    like_a_file = Path(name).suffix.lower() in (".txt", ".raw", ".md", *JSON_LINES, *UNREAD_FORMATS)
    return None if like_a_file or os.path.exists(name) else HUB_DATASET.fullmatch(name)


def hub_parts(source: Any, split: str) -> dict[str, str | None] | None:
    """What may be published of a source: where it is on the Hub, if it is there."""
    match = hub_dataset(source) if isinstance(source, str) else None
    return match and {key: value or None for key, value in match.groupdict().items()} | {
        "split": match["split"] or split
    }


def hub_name(parts: dict[str, str | None] | None) -> str | None:
    """Undo `hub_parts`."""
    if parts is None:
        return None
    return (
        f"{parts['id']}{'@' + parts['revision'] if parts['revision'] else ''}:{parts['config'] or ''}:{parts['split']}"
    )


def _named_records(name: str, split: str) -> Iterable[Any]:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        raise ValueError(f"{name} is a folder; name a text or JSONL file")
    if os.path.exists(path):
        return _file_records(path)
    if (match := hub_dataset(name)) is None:
        raise FileNotFoundError(f"no such file: {name[:200]!r} (to pass text itself, put it in a list)")
    from datasets import load_dataset

    try:
        where = {"split": match["split"] or split, "revision": match["revision"]}
        return load_dataset(match["id"], match["config"] or None, **where, streaming=True)
    except Exception as error:
        raise ValueError(f"{name!r} is not a file, and could not be read as a Hub dataset: {error}") from error


def _file_records(path: Path) -> Iterator[Any]:
    suffix = path.suffix.lower()
    if suffix in UNREAD_FORMATS:
        raise ValueError(f"{path.name}: {suffix} files are not read; use text or .jsonl, or pass a datasets.Dataset")
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007 (the error below reports it)
                if line.strip():
                    yield json.loads(line) if suffix in JSON_LINES else line
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path.name}, line {number}, is not JSON: {error.msg}") from None


def _parse(record: Any, mask: Any) -> Iterator[Document]:
    if record is None or (isinstance(record, str | list | tuple | Mapping) and not record):
        return
    if isinstance(record, str):
        if record.strip():
            yield record.rstrip()
    elif isinstance(record, list | tuple) and isinstance(record[0], Mapping):
        if not all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in record):
            raise ValueError(f"each turn of a chat needs 'role' and 'content'; this one has {', '.join(record[0])}")
        yield list(record)
    else:
        yield from _token_rows(record, mask)


def _column(record: Mapping[str, Any], may_guess: bool) -> str:
    """The column to read: token ids, else a chat, else text by its name, else the only text there is."""
    if record.keys() == {"role", "content"}:
        raise ValueError("this row is one turn of a chat; a dataset of chats is a list of lists of turns")
    for wanted in (("input_ids",), ("messages", "conversation", "conversations"), ("text", "content")):
        if found := [name for name in record if name.strip().lower() in wanted]:
            break
    else:
        found = [name for name, value in record.items() if may_guess and (isinstance(value, str) or len(record) == 1)]
    if len(found) != 1:
        raise ValueError(
            f"cannot tell which column holds the text, among: {', '.join(record)}; name one of them 'text'"
        )
    return found[0]


def _token_rows(values: Any, mask: Any) -> Iterator[Tensor]:
    problem = ValueError(f"a row must be text, a chat or a sequence of token ids; got {type(values).__name__}")
    try:
        ids = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise problem from None
    if ids.is_floating_point() or ids.dim() not in (1, 2):
        raise problem
    rows = torch.atleast_2d(ids)
    for index, row in enumerate(rows):
        # Padding is removed here, so nothing later needs a mask.
        yield row.long() if mask is None else row.long()[torch.as_tensor(mask).cpu().view_as(rows)[index].bool()]
