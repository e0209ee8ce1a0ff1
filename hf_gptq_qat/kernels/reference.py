"""Plain torch, on any device and at any shape: what the other kernels are tested against."""

import torch.nn.functional as F
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    return F.linear(x, weight.unpack().dequantize().to(x.dtype))
