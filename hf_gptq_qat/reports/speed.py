"""Time a model through plain `generate`."""

import time
from typing import Any

import torch


def seconds_to_generate(model: Any, prompt_tokens: int, new_tokens: int, repeats: int = 3, batch: int = 1) -> float:
    """The best of `repeats`, after a run that compiles and warms what it needs."""
    ids = torch.arange(prompt_tokens, device=model.device).expand(batch, -1) % 10 + 10
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            do_sample=False,
        ).cpu()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def decode_rate(model: Any, new_tokens: int = 32, batch: int = 1) -> float:
    """Tokens a second, from prompts of one token."""
    return batch * new_tokens / seconds_to_generate(model, 1, new_tokens, batch=batch)


def compile_decoding(model: Any) -> Any:
    """As docs/kernels.md describes. On a GPU, `generate` compiles by itself once the cache is static."""
    model.generation_config.cache_implementation = "static"
    if model.device.type == "cpu":
        model.forward = torch.compile(model.forward, fullgraph=True)
    return model
