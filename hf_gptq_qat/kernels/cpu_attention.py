"""Attention for one new token on the CPU, where torch's own takes many times longer in bfloat16."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FastDecodeAttention(TorchFunctionMode):
    """While entered, on this thread alone, such attention is two batched products. Scores are rounded to bfloat16."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3 and _is_plain_decoding(args[0], args[1], kwargs):
            return _attend(args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)


def _is_plain_decoding(query: Tensor, key: Tensor, options: dict[str, Any]) -> bool:
    plain = options.get("attn_mask") is None and not options.get("is_causal") and not options.get("dropout_p")
    shaped = query.dim() == 4 and query.shape[2] == 1 and query.shape[1] % key.shape[1] == 0
    return plain and shaped and query.is_cpu and query.dtype == torch.bfloat16


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    batch, heads, _, width = query.shape
    # Heads that share their keys become rows of one product, so the cache is read once.
    scores = query.reshape(batch, key.shape[1], -1, width) @ key.mT * (width**-0.5 if scale is None else scale)
    return (scores.softmax(-1) @ value).view(batch, heads, 1, -1)
