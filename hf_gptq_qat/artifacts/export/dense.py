"""An ordinary float checkpoint whose weights lie on the grid."""

from pathlib import Path
from typing import Any


def objection(model: Any) -> None:
    """It holds any weight."""


def write(model: Any, folder: Path) -> None:
    model.dequantize().save_pretrained(folder)
