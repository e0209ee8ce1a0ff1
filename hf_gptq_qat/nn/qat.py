"""A linear layer that trains in float32 and computes as its packed form will."""

import torch
from torch import Tensor, nn

from hf_gptq_qat import kernels
from hf_gptq_qat.core.fake_quant import fake_quantize, input_scale, quantize_inputs, stretched
from hf_gptq_qat.core.grid import Grid, QuantizedWeight, Scheme
from hf_gptq_qat.core.observer import RangeObserver


class WeightQuantizer(nn.Module):
    """Rounds to a fixed grid, and learns by how much to stretch each of its scales."""

    scale: Tensor
    zero: Tensor

    def __init__(self, grid: Grid, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme
        self.register_buffer("scale", grid.scale.detach().contiguous())
        self.register_buffer("zero", grid.zero.contiguous())
        shape = (1, 1) if scheme.per_tensor else grid.scale.shape
        self.log_gain = nn.Parameter(grid.scale.new_zeros(shape, dtype=torch.float32))

    @property
    def grid(self) -> Grid:
        return Grid(self.scale, self.zero, self.scheme.bits)

    def forward(self, weight: Tensor) -> Tensor:
        return fake_quantize(weight, self.grid, self.log_gain.expand_as(self.scale))

    def quantized(self, weight: Tensor) -> QuantizedWeight:
        return QuantizedWeight(self.grid.encode(weight).byte(), stretched(self.grid, self.log_gain.detach()))

    def saturated(self, weight: Tensor) -> int:
        """How many weights lie beyond the ends of the grid."""
        return int((self.grid.unclamped(weight) != self.grid.encode(weight)).sum())


class InputQuantizer(nn.Module):
    """Rounds inputs to 8 bits, over the range that its observer has seen."""

    def __init__(self, observer: RangeObserver, dtype: torch.dtype) -> None:
        super().__init__()
        self.observer, self.dtype = observer, dtype

    def forward(self, x: Tensor) -> Tensor:
        return quantize_inputs(x, input_scale(self.observer(x), self.dtype))

    def scale(self) -> Tensor:
        return input_scale(self.observer.range(), self.dtype)


class QatLinear(nn.Module):
    """`weight` is the float32 master, shaped as in the layer that this one replaces."""

    bias: nn.Parameter | None
    updates: Tensor
    watched: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: nn.Parameter | None,
        weight_quantizer: WeightQuantizer,
        input_quantizer: InputQuantizer | None = None,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.transposed = transposed
        master = (weight.T if transposed else weight).detach()
        self.weight = nn.Parameter(master.to(torch.float32, memory_format=torch.contiguous_format, copy=True))
        self.register_parameter("bias", bias)
        self.weight_quantizer, self.input_quantizer = weight_quantizer, input_quantizer
        self.register_buffer("updates", master.new_zeros((), dtype=torch.int64))
        self.register_buffer("watched", self._sample())

    @property
    def matrix(self) -> Tensor:
        return self.weight.T if self.transposed else self.weight

    def count_updates(self) -> Tensor:
        """The optimizer steps so far. No optimizer tells us of them, so we look for a change in the first row."""
        sample = self._sample()
        self.updates += (sample != self.watched).any()
        self.watched.copy_(sample)
        return self.updates

    def _sample(self) -> Tensor:
        return torch.cat([self.weight.detach()[0], self.weight_quantizer.log_gain.detach()[0]])

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.count_updates()
        if self.input_quantizer is not None:
            x = self.input_quantizer(x)
        out = kernels.product(x, self.weight_quantizer(self.matrix).T)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
