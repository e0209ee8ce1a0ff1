"""Track the range of the values that pass a point, for a scale that can then be frozen."""

import torch
from torch import Tensor, nn


class RangeObserver(nn.Module):
    """The first batch sets the absolute maximum, and later ones move it by an exponential average.

    It is frozen in eval mode, and for good once it has seen `freeze_after` batches.
    """

    maximum: Tensor
    batches: Tensor

    def __init__(self, momentum: float = 0.9, freeze_after: int | None = None) -> None:
        super().__init__()
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be from 0 to below 1, not {momentum!r}")
        self.momentum, self.freeze_after = momentum, freeze_after
        self.register_buffer("maximum", torch.zeros((), dtype=torch.float32))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    @property
    def frozen(self) -> bool:
        return not self.training or (self.freeze_after is not None and int(self.batches) >= self.freeze_after)

    def forward(self, values: Tensor) -> Tensor:
        """Take in a batch, unless frozen, and give the range."""
        if not self.frozen and not _recomputing():
            seen = values.detach().abs().max().float()
            updated = torch.where(self.batches > 0, seen.lerp(self.maximum.float(), self.momentum), seen)
            # Mixed precision skips a step that overflowed, and so must the range.
            self.maximum.copy_(updated.where(seen.isfinite(), self.maximum))
            self.batches += seen.isfinite()
        return self.range()

    def range(self) -> Tensor:
        if not self.batches:
            raise RuntimeError("this observer has seen no data: run a batch through the model in training mode first")
        return self.maximum.clone()


def _recomputing() -> bool:
    """Gradient checkpointing runs a batch again on the way back, and it must not count twice."""
    return torch._C._current_graph_task_id() != -1
