"""Attention in bfloat16 on the CPU, fused or as batched products. torch's own takes several times as long."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_gptq_qat.kernels import fused_attention
from hf_gptq_qat.kernels.cpu_dense import product_dtype

QUERIES = 64  # at a time, so that their scores stay in cache, and few are computed only to be masked
LARGEST_SCORE = 64  # scores are rounded to bfloat16, which beyond this would move a weight by more than an eighth
LONGEST_WITH_GRADIENTS = 1024  # the way back needs every weight


class FastAttention(TorchFunctionMode):
    """While entered, on this thread alone, it takes over one new token, and causal attention with no other mask."""

    def __init__(self, exact: bool = False) -> None:
        """If `exact`, only where it is as precise as torch's."""
        super().__init__()
        self.exact = exact

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        attends = func is F.scaled_dot_product_attention and not torch.compiler.is_compiling()
        if attends and len(args) == 3 and _is_plain(args[0], args[1], kwargs):
            query, key, value = args
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            if kwargs.get("is_causal") and scale > 0 and (kernel := fused_attention(query, key, value)):
                return kernel.attend(query, key, value, scale)
            result = None if self.exact else (_decode if query.shape[2] == 1 else _causal)(query * scale, key, value)
            if result is not None:
                return result
        return func(*args, **kwargs)


def _is_plain(query: Tensor, key: Tensor, options: dict[str, Any]) -> bool:
    if options.get("attn_mask") is not None or options.get("dropout_p"):
        return False
    if not (query.is_cpu and query.dtype == torch.bfloat16 and query.dim() == 4 and query.shape[1] % key.shape[1] == 0):
        return False
    if not options.get("is_causal"):
        return query.shape[2] == 1
    fits = not query.requires_grad or query.shape[2] <= LONGEST_WITH_GRADIENTS
    return fits and query.shape[2] == key.shape[2] and product_dtype(query.dtype) == query.dtype


def _decode(query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    batch, heads, _, width = query.shape
    # Heads that share their keys become rows of one product, so the cache is read once.
    scores = query.reshape(batch, key.shape[1], -1, width) @ key.mT
    return (scores.softmax(-1) @ value).view(batch, heads, 1, -1) if _precise(scores) else None


def _causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    batch, heads, length, _ = query.shape
    sharing = heads // key.shape[1]
    queries = query.unflatten(1, (-1, sharing)).transpose(2, 3).flatten(0, 1).contiguous()
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    future = query.new_full((QUERIES, QUERIES), -torch.inf).triu(1).repeat_interleave(sharing, 0)
    parts: list[Tensor] = []
    for start in reversed(range(0, length, QUERIES)):
        end = min(length, start + QUERIES)
        scores = queries[:, start:end].flatten(1, 2) @ key[:, :end].mT
        if not parts and not _precise(scores):
            return None
        scores[..., start:] += future[: scores.shape[1], : end - start]
        attended = scores.softmax(-1) @ value[:, :end]
        parts.append(attended.view(batch, -1, end - start, sharing * value.shape[-1]).transpose(1, 2))
    return torch.cat(parts[::-1], 1).view(batch, length, heads, -1).transpose(1, 2)


def _precise(scores: Tensor) -> bool:
    """Only the highest scores of a row carry weight."""
    return bool(scores.detach().amax(-1).abs().max() < LARGEST_SCORE)
