"""Gives the prompts of our own models the fused attention kernel. Any other call goes where it went before."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hf_gptq_qat.hf.config import CheckpointConfig
from hf_gptq_qat.kernels.cpu_attention import FastAttention

SHORTEST = 64  # tokens, below which it gains nothing


@cache
def route_attention() -> None:
    """It keeps the name "sdpa", since some architectures choose their masks by that."""
    stock = AttentionInterface()["sdpa"]

    def attend(module: nn.Module, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if eager and query.shape[-2] >= SHORTEST and query.is_cpu and _is_ours(module):
            with FastAttention(exact=True):
                return stock(module, query, *args, **kwargs)
        return stock(module, query, *args, **kwargs)

    AttentionInterface.register("sdpa", attend)


def _is_ours(module: nn.Module) -> bool:
    return isinstance(getattr(getattr(module, "config", None), "quantization_config", None), CheckpointConfig)
