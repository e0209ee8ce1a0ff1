"""Which column of a record to read."""

import re
from collections.abc import Mapping
from typing import Any

COLUMNS = (("input_ids",), ("messages", "conversation", "conversations"), ("text", "content"), ("sentence",))
LABELS = ("label", "labels", "target")


def is_known_column(name: str) -> bool:
    return any(name.strip().lower() in names for names in COLUMNS)


def named(record: Mapping[str, Any], wanted: tuple[str, ...]) -> list[str]:
    return [name for name in record if str(name).strip().lower() in wanted]


def choose_column(record: Mapping[str, Any], may_guess: bool) -> str:
    """Token ids, else a chat, else text by its name, else the only text there is."""
    if record.keys() == {"role", "content"}:
        raise ValueError("this row is one turn of a chat; a dataset of chats is a list of lists of turns")
    printed = [name for name in named(record, COLUMNS[0] + COLUMNS[1]) if _is_printed_list(record[name])]
    for wanted in COLUMNS:
        if found := [name for name in named(record, wanted) if name not in printed]:
            break
    else:
        if printed:
            raise ValueError(f"the column {printed[0]} holds lists written out as text; save it as JSON or Parquet")
        found = [name for name, value in record.items() if may_guess and (isinstance(value, str) or len(record) == 1)]
    if len(found) != 1:
        among = ", ".join(map(str, record))
        raise ValueError(f"cannot tell which column holds the text, among: {among}; name one of them 'text'")
    return found[0]


def _is_printed_list(value: Any) -> bool:
    """As a CSV file holds token ids or a chat."""
    return isinstance(value, str) and re.match(r"\s*\[\s*(\{|\d+(\s*,|\s+\d))", value) is not None
