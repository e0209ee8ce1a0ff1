"""Which column of a record to read."""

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
    for wanted in COLUMNS:
        if found := named(record, wanted):
            break
    else:
        found = [name for name, value in record.items() if may_guess and (isinstance(value, str) or len(record) == 1)]
    if len(found) != 1:
        among = ", ".join(map(str, record))
        raise ValueError(f"cannot tell which column holds the text, among: {among}; name one of them 'text'")
    return found[0]
