"""Train a packed model for each of several budgets, and keep the one that validation prefers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.rows import shuffled_batches
from hf_gptq_qat.model.checks import NotFinite
from hf_gptq_qat.model.head import head_inputs
from hf_gptq_qat.model.layers import packed_layers, put_layers
from hf_gptq_qat.model.task import Batch
from hf_gptq_qat.model.trainable import make_trainable, pack_trained
from hf_gptq_qat.progress import progress
from hf_gptq_qat.stages.distill import Lesson, train

Candidate = dict[str, Any]


def make_lessons(model: PreTrainedModel, rows: list[Batch], recipe: Recipe, distill: bool = True) -> list[Lesson]:
    """The batches that the longest budget needs. Call it on the float model, which is then not needed again."""
    batches = shuffled_batches(rows, model.device, recipe.seed)[: max(recipe.budgets)]
    lessons = []
    with progress("Running the teacher", len(batches), "batch") as bar:
        for batch in batches:
            lessons.append(Lesson(batch, head_inputs(model, batch).cpu() if distill else None))
            bar.update()
    return lessons


def choose_budget(
    model: PreTrainedModel,
    recipe: Recipe,
    lessons: Sequence[Lesson],
    validate: Callable[[int], dict[str, Any]],
    measure: str = "kl",
    masters: Mapping[str, Tensor] | None = None,
) -> tuple[list[Candidate], Candidate]:
    """Every candidate, the untrained one first, and the one with the lowest `measure`, which the model is left as.

    `validate` is told the number of steps, and scores the model once it is packed again.
    Master weights start from `masters` if given, else from the values of the codes.
    """
    start = packed_layers(model)
    best: Candidate = {"steps": 0, "validation": brief(validate(0))}
    candidates, best_layers = [best], start
    for steps in filter(None, recipe.budgets):
        for name, layer in start.items():
            master = layer.values() if masters is None else masters[name]
            make_trainable(model, name, master, layer.packed.unpack().grid, layer.scheme(recipe), recipe)
        candidate: Candidate = {"steps": steps, **train(model, lessons, steps, recipe.learning_rate)}
        try:
            pack_trained(model)
            candidate["validation"] = brief(validate(steps))
        except NotFinite:  # too high a rate costs this candidate, not the run
            candidate["validation"] = None
        if candidate["validation"] and candidate["validation"][measure] < best["validation"][measure]:
            best, best_layers = candidate, packed_layers(model)
        candidates.append(candidate)
        put_layers(model, start)
    put_layers(model, best_layers)
    return candidates, best


def brief(figures: dict[str, Any]) -> dict[str, float]:
    if "relative_error" in figures:
        return {"relative_error": figures["relative_error"]}
    return {
        "nll": figures["quantized_nll"],
        "kl": figures["kl"],
        "nll_gap": figures["quantized_nll"] - figures["float_nll"],
    }
