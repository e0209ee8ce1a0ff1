"""Round to nearest: the baseline, which needs no data."""

from torch import Tensor

from hf_gptq_qat.core.grid import QuantizedWeight, Scheme, range_grid


def round_to_nearest(weight: Tensor, scheme: Scheme) -> tuple[QuantizedWeight, float]:
    """The quantized weight, and its squared error over the weight's squared norm."""
    grid = range_grid(weight, scheme, weight.dtype)
    codes = grid.encode(weight)
    error = (grid.decode(codes) - weight).norm() / weight.float().norm()
    return QuantizedWeight(codes.byte(), grid), float(error.square().nan_to_num(0))
