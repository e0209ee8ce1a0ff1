"""Read a source lazily, as documents: strings, chats, token ids, or records that hold more."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_gptq_qat.data.columns import LABELS, choose_column, named
from hf_gptq_qat.data.files import COMPRESSIONS, READ, UNREAD, path_records

Chat = list[Mapping[str, Any]]

NO_TOKENIZER = "text needs a tokenizer, and the model came with none: save one beside it, or pass token ids"


class Record(NamedTuple):
    """A row whose other columns may matter: labels, masks, sound or images."""

    text: str | Chat | Tensor | None
    columns: Mapping[str, Any]


Document = str | Chat | Tensor | Record

MEDIA = {"input_features": 2, "input_values": 1, "pixel_values": 3, "pixel_values_videos": 4}  # with one example's axes
HUB_DATASET = re.compile(
    r"(?P<id>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?(:(?P<config>[\w.-]*)(:(?P<split>[\w.-]+))?)?"
)


def documents(source: Any, split: str, whole_records: bool = False) -> Iterator[Document]:
    """`split` is the one to take from a source that has several and names none.

    Only the text of a record is given, unless it holds sound or images, or `whole_records` is set.
    """
    column = None
    for record in _records(source, split):
        if not (isinstance(record, Mapping) and record):
            yield from _parse(record, None)
        elif not record.keys().isdisjoint(MEDIA) or (whole_records and "input_ids" in record):
            yield Record(None, record)
        else:
            if column not in record:
                # Only the first record may be guessed from: a later one that lacks its text must not give its id.
                column = choose_column(record, may_guess=column is None)
            labels = {name: record[name] for name in named(record, LABELS) if whole_records and name != column}
            for text in _parse(record[column], record.get("attention_mask")):
                yield Record(text, labels) if labels else text


def _records(source: Any, split: str) -> Iterable[Any]:
    if isinstance(source, str | os.PathLike):
        return _named_records(os.fspath(source), split)
    if isinstance(source, Mapping):
        if not source.keys().isdisjoint(MEDIA):
            return [source]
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
    like_a_file = Path(name).suffix.lower() in (*READ, *UNREAD, *COMPRESSIONS)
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
    if os.path.exists(path):
        return _records(path_records(path, split), split)
    if (match := hub_dataset(name)) is None:
        hint = " (to pass text itself, put it in a list)" if " " in name else ""
        raise FileNotFoundError(f"no such file: {name[:200]!r}{hint}")
    from datasets import load_dataset

    try:
        where = {"split": match["split"] or split, "revision": match["revision"]}
        return load_dataset(match["id"], match["config"] or None, **where, streaming=True)
    except Exception as error:
        raise ValueError(f"{name!r} is not a file, and could not be read as a Hub dataset: {error}") from error


def _parse(record: Any, mask: Any) -> Iterator[str | Chat | Tensor]:
    if record is None or (isinstance(record, str | list | tuple | Mapping) and not record):
        return
    if isinstance(record, str):
        if record.strip():
            yield record.rstrip()
    elif isinstance(record, list | tuple) and isinstance(record[0], Mapping):
        if not all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in record):
            raise ValueError(f"each turn of a chat needs 'role' and 'content'; this one has {', '.join(record[0])}")
        yield list(record)
    elif isinstance(record, list | tuple) and isinstance(record[0], str):  # a table saved column by column
        yield from (text for one in record for text in _parse(one, None))
    else:
        yield from _token_rows(record, mask)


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
