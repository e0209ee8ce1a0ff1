"""A linear layer whose weight stays packed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_gptq_qat import kernels
from hf_gptq_qat.core.fake_quant import quantize_inputs
from hf_gptq_qat.core.grid import Scheme
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.nn.dense_copy import DenseCopy


class PackedLayer(nn.Module):
    """Its tensors have the names that compressed-tensors gives them on disk."""

    transposed = False  # whether it replaces a Conv1D, whose weight is [in, out]
    _is_hf_initialized = True
    weight_zero_point: nn.Parameter | None
    input_scale: nn.Parameter | None
    bias: nn.Parameter | None
    edited: Tensor | None
    """What was written to `weight`, as `[out, in]`. It runs in place of the packed weight until it is packed too."""

    def __init__(self, weight: PackedWeight, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features, self.bits = len(weight.words), weight.columns, weight.bits
        self.group_size = weight.columns // weight.scale.shape[1]
        self.kernels_run: set[str] = set()
        self.hold(weight)
        self.round_inputs(None)
        self.register_parameter("bias", bias)
        self.register_buffer("edited", None)

    def hold(self, weight: PackedWeight) -> None:
        # Parameters, not buffers, because only those are offloaded by accelerate.
        self.weight_packed = _frozen(weight.words)
        self.weight_scale = _frozen(weight.scale)
        self.register_parameter("weight_zero_point", None if weight.zero_words is None else _frozen(weight.zero_words))
        self.weight_shape = _frozen(torch.tensor([self.out_features, self.in_features], device=weight.words.device))

    def round_inputs(self, scale: Tensor | None) -> None:
        self.register_parameter("input_scale", None if scale is None else _frozen(scale))

    def scheme(self, recipe: Recipe) -> Scheme:
        return Scheme(
            self.bits, self.group_size, self.weight_zero_point is None, per_tensor=recipe.group_size == "tensor"
        )

    @property
    def packed(self) -> PackedWeight:
        own: Any = self._parameters  # as attributes, each would take a microsecond to find
        return PackedWeight(
            own["weight_packed"], own["weight_scale"], own["weight_zero_point"], self.bits, self.in_features
        )

    def values(self) -> Tensor:
        """The weight as float32 `[out, in]`."""
        weight = self.packed.unpack()
        return weight.grid.decode(weight.codes) if self.edited is None else self.edited.float()

    @property
    def weight(self) -> Tensor:
        """A dense copy, shaped as in the layer that this one replaced, for code that reads the weight itself."""
        dense = self.values().to(self.weight_scale.dtype)
        dense = dense.T if self.transposed else dense
        return dense if torch.compiler.is_compiling() else DenseCopy.of(dense, self._overwrite)

    @weight.setter
    def weight(self, dense: Tensor) -> None:
        self._overwrite(dense.as_subclass(Tensor))

    def _overwrite(self, dense: Tensor) -> None:
        dense = (dense.T if self.transposed else dense).detach()
        self.edited = None if dense.is_meta or torch.equal(dense, self.packed.unpack().dequantize()) else dense

    def forward(self, x: Tensor) -> Tensor:
        input_scale, bias, edited = self._parameters["input_scale"], self._parameters["bias"], self._buffers["edited"]
        if input_scale is not None:
            x = quantize_inputs(x, input_scale)
        out = self._product(x) if edited is None else F.linear(x, edited.to(x.dtype))
        return out if bias is None else out + bias.to(out.dtype)

    def _product(self, x: Tensor) -> Tensor:
        weight = self.packed
        if torch.compiler.is_compiling():
            return kernels.matmul_in_graph(x, weight)
        kernel = kernels.reference if torch._C._is_tracing() else kernels.choose(x, weight)
        self.kernels_run.add(kernel.__name__)
        return _PackedProduct.apply(x, weight, kernel) if x.requires_grad else kernel.matmul(x, weight)

    def extra_repr(self) -> str:
        shape = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{shape}, bits={self.bits}, group_size={self.group_size}"


# Each inherits from the layer that it replaces, because PEFT chooses an adapter by class.
class PackedLinear(PackedLayer, nn.Linear):  # type: ignore[misc]
    pass


class PackedConv1D(PackedLayer, Conv1D):
    transposed = True
    __repr__ = nn.Module.__repr__


class _PackedProduct(torch.autograd.Function):
    """Expands the weight again on the way back, so that the graph holds no dense copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: PackedWeight, kernel: Any) -> Tensor:
        ctx.weight = weight
        return kernel.matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return kernels.product(gradient, ctx.weight.unpack().dequantize()), None, None


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
