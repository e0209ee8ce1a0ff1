"""Lay a matrix out for `lanes.add_band`, in a product that sums over its tokens."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor

from hf_gptq_qat.kernels.jit import kernel, launch, pointer
from hf_gptq_qat.kernels.lanes import PANEL


def token_panels(x: Tensor) -> Tensor:
    """`[panels, steps, PANEL]` words, each of which holds a column's values for two tokens."""
    padding = (0, -x.shape[1] % PANEL, 0, len(x) % 2)
    x = (F.pad(x, padding) if any(padding) else x).bfloat16().contiguous()
    out = x.new_empty((x.shape[1] // PANEL, len(x) // 2, PANEL), dtype=torch.int32)
    launch(_pair, out.shape[1], x.data_ptr(), out.data_ptr(), *out.shape[:2])
    return out


@kernel(fastmath=False)
def _pair(begin: int, end: int, arguments: Any) -> None:
    x_at, out_at, panels, steps = carray(arguments, 4)
    x = carray(pointer(x_at), (steps, 2, panels, PANEL), np.uint16)
    out = carray(pointer(out_at), (panels, steps, PANEL), np.uint32)
    for first in range(begin, end, 8):
        for panel in range(panels):
            for step in range(first, min(first + 8, end)):
                even, odd, words = x[step, 0, panel], x[step, 1, panel], out[panel, step]
                for lane in range(len(words)):
                    words[lane] = np.uint32(even[lane]) | np.uint32(odd[lane]) << np.uint32(16)
