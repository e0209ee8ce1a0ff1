"""Before a back end is first used on a device, it must agree with plain torch on a small random problem."""

import warnings
from collections.abc import Callable
from functools import cache
from types import ModuleType

import torch

from hf_gptq_qat.core import solver
from hf_gptq_qat.core.grid import QuantizedWeight, Scheme, range_grid
from hf_gptq_qat.core.packing import PackedWeight


@cache
def multiplies_rightly(
    kernel: ModuleType,
    device: torch.device,
    dtype: torch.dtype,
    bits: int,
    columns: int,
    groups: int,
    symmetric: bool,
    tokens: int,
) -> bool:
    def agrees() -> bool:
        dense, x = _noise(19, columns, device).to(dtype), _noise(max(1, tokens), columns, device).flip(1).to(dtype)
        grid = range_grid(dense, Scheme(bits, columns // groups, symmetric), dtype)
        weight = QuantizedWeight(grid.encode(dense).byte(), grid)
        packed, expected = PackedWeight.of(weight, symmetric), (x.float()[:, None] * grid.decode(weight.codes)).sum(-1)
        # Twice, as a first call may be launched in another way.
        return all((kernel.matmul(x, packed) - expected).norm() < 0.02 * expected.norm() for _ in range(2))

    return _passes(kernel, device, agrees)


def rounds_rightly(kernel: ModuleType, device: torch.device) -> bool:
    def agrees() -> bool:
        values, coupling = _noise(40, 70, device), _noise(40, 40, device) / 20
        grid = range_grid(values, Scheme(4, 1, symmetric=False), torch.float32, shrink=1.7)
        found, expected = (one.round_columns(values.clone(), values, coupling, grid) for one in (kernel, solver))
        return bool((found == expected).float().mean() > 0.98)  # sums in another order may tip a few

    return _passes(kernel, device, agrees)


def adds_rightly(kernel: ModuleType, device: torch.device) -> bool:
    def agrees() -> bool:
        left, right = _noise(9, 110, device).split([40, 70], 1)
        kernel.add_products(right, [(found := left.new_zeros(40, 70), left)])
        return bool((found - left.T @ right).norm() < 0.02 * found.norm())

    return _passes(kernel, device, agrees)


def attends_rightly(kernel: ModuleType, width: int, outputs: int) -> bool:
    def agrees() -> bool:
        parts = _noise(80, 2 * width + outputs, device).view(1, 2, 40, -1).bfloat16().split([width, width, outputs], 3)
        query, key, value = (part.float() for part in parts)
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return bool((kernel.attend(*parts, width**-0.5) - expected).norm() < 0.02 * expected.norm())

    return _passes(kernel, device := torch.device("cpu"), agrees)


def _noise(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _passes(kernel: ModuleType, device: torch.device, agrees: Callable[[], bool]) -> bool:
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            fault = None if agrees() else "its result differs from plain torch's"
    except Exception as error:  # such as a compiler that does not know this device
        fault = f"{type(error).__name__}: {error}"
    if fault:
        warnings.warn(f"{kernel.__name__} is not used on {device}, so this will be slower: {fault}", stacklevel=1)
    return fault is None
