"""Find pairs of layers between which a channel's scale can move without changing the model."""

from collections import defaultdict
from contextlib import ExitStack
from itertools import combinations

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat.model.head import head_inputs
from hf_gptq_qat.model.layers import matrix
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.model.task import Batch
from hf_gptq_qat.model.trace import Wiring


def find_feeders(model: PreTrainedModel, plan: Plan, wiring: Wiring, batch: Batch) -> dict[str, str]:
    """For a layer, the earlier one whose outputs reach it alone, channel by channel and linearly.

    In a gated MLP that is the up projection, for the down projection. Each guess is tried in all blocks at once.
    """
    alone = {names[0] for names in wiring.sets if len(names) == 1}
    guesses: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for block in plan.blocks:
        inside = [name for names in wiring.sets for name in names if name.startswith(f"{block}.")]
        inside = [name for name in inside if name in plan.schemes]
        for feeder, reader in combinations(inside, 2):
            widths = len(matrix(model.get_submodule(feeder))), matrix(model.get_submodule(reader)).shape[1]
            if reader in alone and feeder not in wiring.writers and widths[0] == widths[1]:
                guesses[feeder.removeprefix(block), reader.removeprefix(block)][reader] = feeder
    untouched, found = head_inputs(model, batch), dict[str, str]()
    for pairs in guesses.values():
        if torch.equal(_rescaled(model, pairs, batch), untouched):
            found |= pairs
    return found


def _rescaled(model: PreTrainedModel, pairs: dict[str, str], batch: Batch) -> Tensor:
    """The model's result when some channels are doubled on leaving each feeder, and halved on entering its reader."""

    def factors(x: Tensor) -> Tensor:
        doubled = torch.randint(2, x.shape[-1:], generator=torch.Generator().manual_seed(0))
        return (1 + doubled).to(x)  # powers of two round nothing, so the test can be exact

    def leave(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output * factors(output)

    def enter(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return args[0] / factors(args[0])

    with ExitStack() as hooks:
        for reader, feeder in pairs.items():
            hooks.enter_context(model.get_submodule(feeder).register_forward_hook(leave))
            hooks.enter_context(model.get_submodule(reader).register_forward_pre_hook(enter))
        return head_inputs(model, batch)
