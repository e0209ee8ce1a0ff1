"""Train a packed model for each of several budgets, and keep the one that validation prefers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat import crew
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.rows import shuffled_batches
from hf_gptq_qat.model.checks import NotFinite
from hf_gptq_qat.model.head import Head, head_inputs
from hf_gptq_qat.model.layers import block_layers, put_layers
from hf_gptq_qat.model.task import Batch
from hf_gptq_qat.model.trainable import make_trainable, pack_trained
from hf_gptq_qat.progress import progress
from hf_gptq_qat.stages.distill import Lesson, train
from hf_gptq_qat.workspace import Workspace

Candidate = dict[str, Any]


def make_lessons(model: PreTrainedModel, rows: list[Batch], recipe: Recipe, distill: bool = True) -> list[Lesson]:
    """The batches that the longest budget needs. Call it on the float model, which is then not needed again."""
    every, steps = shuffled_batches(rows, model.device, recipe.seed), max(recipe.budgets)
    batches, head = crew.share(list(islice(cycle(every), crew.size() * min(steps, len(every))))), Head(model, every[0])
    lessons = []
    with progress("Running the teacher", len(batches), "batch") as bar:
        for batch in batches:
            lessons.append(Lesson(batch, head_inputs(model, batch).cpu() if distill else None, head))
            bar.update()
    return lessons


def choose_budget(
    model: PreTrainedModel,
    recipe: Recipe,
    lessons: Sequence[Lesson],
    validate: Callable[[int], dict[str, Any]],
    measure: str = "kl",
    masters: Mapping[str, Tensor] | None = None,
    workspace: Workspace | None = None,
) -> tuple[list[Candidate], Candidate]:
    """Every candidate, the untrained one first, and the one with the lowest `measure`, which the model is left as.

    `validate` is told the number of steps, and scores the model once it is packed again.
    Master weights start from `masters` if given, else from the values of the codes.
    """
    start, workspace = block_layers(model), workspace or Workspace()

    def attempt(steps: int) -> tuple[Candidate, dict[str, Any]]:
        for name, layer in start.items():
            master = layer.values() if masters is None else masters[name]
            make_trainable(model, name, master, layer.packed.unpack().grid, layer.scheme(recipe), recipe)
        candidate: Candidate = {"steps": steps, **train(model, lessons, steps, recipe.learning_rate)}
        try:
            pack_trained(model)
            candidate["validation"] = crew.from_first(brief(validate(steps)))
        except NotFinite:  # too high a rate costs this candidate, not the run
            candidate["validation"] = None
        trained = {name: _state(layer) for name, layer in block_layers(model).items()}
        put_layers(model, start)
        return candidate, trained

    best: Candidate = {"steps": 0, "validation": crew.from_first(brief(validate(0)))}
    candidates, best_states = [best], {}
    for steps in filter(None, recipe.budgets):
        candidate, states = workspace.remember(f"{steps} steps", partial(attempt, steps))
        if candidate["validation"] and candidate["validation"][measure] < best["validation"][measure]:
            best, best_states = candidate, states
        candidates.append(candidate)
    for name, state in best_states.items():
        start[name].load_state_dict(state)
    return candidates, best


def _state(layer: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in layer.state_dict().items()}


def brief(figures: dict[str, Any]) -> dict[str, float]:
    if "relative_error" in figures:
        return {"relative_error": figures["relative_error"]}
    return {
        "nll": figures["quantized_nll"],
        "kl": figures["kl"],
        "nll_gap": figures["quantized_nll"] - figures["float_nll"],
    }
