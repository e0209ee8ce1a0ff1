"""Round to nearest: the baseline, which needs no data."""

import torch
from torch import Tensor

from hf_gptq_qat.core.grid import QuantizedWeight, Scheme, range_grid
from hf_gptq_qat.core.solver import stack_rows

PART = 2**22  # weights at a time


def round_to_nearest(weight: Tensor, scheme: Scheme) -> tuple[QuantizedWeight, float]:
    """The quantized weight, and its squared error over the weight's squared norm."""
    parts, squared_error = [], 0.0
    for rows in weight.chunk(1 if scheme.per_tensor else 1 + weight.numel() // PART):
        grid = range_grid(rows, scheme, weight.dtype)
        codes = grid.encode(rows)
        squared_error += float(grid.decode(codes).sub_(rows).norm()) ** 2
        parts.append(QuantizedWeight(codes.byte(), grid))
    return stack_rows(parts), squared_error / (float(weight.norm(dtype=torch.float32)) ** 2 or 1)
