"""Products of 16-bit floats on a CPU with no instructions for them, where torch's own are 10 to 70 times too slow."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

TILE_ELEMENTS = 2**21  # of a weight: its float32 copy stays in cache
FEW_ROWS = 256

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_PRODUCTS = {op.default for op in (_aten.addmm, _aten.bmm, _aten.linear, _aten.matmul, _aten.convolution)}


@cache
def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which this CPU multiplies matrices of `dtype` fastest."""
    native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    return torch.float32 if dtype in native and not native[dtype]() else dtype


def fast_products(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """While entered, on this thread alone. Results are rounded once to `dtype`, as 16-bit hardware rounds them."""
    return _InFloat32(dtype) if device.type == "cpu" and product_dtype(dtype) != dtype else nullcontext()


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32, widening the second a tile at a time."""
    wide, (inner, outer) = left.float(), right.shape
    if right.numel() <= TILE_ELEMENTS:
        total = _product(wide, right)
    elif inner <= outer:
        return torch.cat([_product(wide, tile).to(left.dtype) for tile in right.split(_rows(inner), 1)], 1).contiguous()
    else:
        total = wide.new_zeros(len(left), outer)
        for part, tile in zip(wide.split(_rows(outer), 1), right.split(_rows(outer)), strict=True):
            total.addmm_(part, tile.float())
    return total.to(left.dtype, memory_format=torch.contiguous_format)


def _product(wide: Tensor, right: Tensor) -> Tensor:
    # With few rows, BLAS spends its time repacking the second operand, so the small one goes there.
    return (right.float().T @ wide.T).T if len(wide) <= FEW_ROWS else wide @ right.float()


def _rows(width: int) -> int:
    return max(256, TILE_ELEMENTS // width // 64 * 64)


class _InFloat32(TorchDispatchMode):
    """Below autograd, so that it covers the backward pass too."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or every call would pass through a wrapper of torch.compile's

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.mm.default and self._narrow(args[0]) and self._narrow(args[1]):
            return multiply(*args)
        if not ((func in _PRODUCTS or func is _ATTENTION or func is _ATTENTION_BACKWARD) and self._narrow(args[0])):
            return func(*args, **kwargs)
        result = func(*map(self._widen, args), **{name: self._widen(value) for name, value in kwargs.items()})
        if func is _ATTENTION:
            return result[0].to(self.dtype), result[1]  # the second is float32 in any case
        return tuple(part.to(self.dtype) for part in result) if func is _ATTENTION_BACKWARD else result.to(self.dtype)

    def _narrow(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype == self.dtype and value.is_cpu

    def _widen(self, value: Any) -> Any:
        return value.float() if self._narrow(value) else value
