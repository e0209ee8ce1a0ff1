"""Progress bars with a time estimate, on stderr."""

import sys
from typing import Any

from huggingface_hub.utils import tqdm

from hf_gptq_qat import crew


def progress(description: str, total: int, unit: str) -> Any:
    """A bar that `transformers.logging.disable_progress_bar()` hides, and that updates a log file rarely."""
    if crew.rank():
        return tqdm(disable=True)
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(desc=description, total=total, unit=unit, mininterval=interval, smoothing=0, name="hf_gptq_qat")
