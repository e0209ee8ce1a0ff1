"""Take gradients through a model that is too large to hold."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_gptq_qat.kernels.cpu_attention import FastAttention

_checkpoint = partial(
    checkpoint,
    use_reentrant=False,
    preserve_rng_state=False,
    early_stop=False,  # or accelerate would not get to put the last layer's weight away
    context_fn=lambda: (nullcontext(), FastAttention()),  # torch takes that mode off for a backward pass
)


@contextmanager
def recomputing(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Under `FastAttention`. The way back runs each block again, so only one's weights and activations are held."""
    hooked = {block: vars(block).get("forward") for block in blocks}
    for block in hooked:
        block.forward = partial(_checkpoint, block.forward)
    try:
        yield
    finally:
        for block, forward in hooked.items():
            del block.forward
            if forward:
                block.forward = forward
