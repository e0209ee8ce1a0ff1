"""A whole run: record the float model, quantize it in place, train it if asked, and score it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_gptq_qat.calibration import Calibration
from hf_gptq_qat.core.grid import Scheme
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.core.solver import Solved
from hf_gptq_qat.data.rows import shuffled_batches
from hf_gptq_qat.data.splits import Splits
from hf_gptq_qat.evaluation import scorer
from hf_gptq_qat.model.layers import matrix, pack_layer
from hf_gptq_qat.model.mixtures import split_experts
from hf_gptq_qat.model.offload import fetch, is_offloaded, park
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.model.tables import is_tied, tie_tables
from hf_gptq_qat.model.task import Batch, Task, task_of
from hf_gptq_qat.progress import progress
from hf_gptq_qat.stages.activations import observe_inputs
from hf_gptq_qat.stages.rtn import round_to_nearest
from hf_gptq_qat.training import choose_budget, make_lessons
from hf_gptq_qat.workspace import Workspace

OBSERVER_BATCHES = 32  # by default: an exponential average would forget any before them


@dataclass(frozen=True)
class Outcome:
    """What a run has to tell the manifest."""

    data: dict[str, Any]
    layers: dict[str, dict[str, Any]]
    left_in_float: dict[str, str]
    evaluation: dict[str, Any] | None
    training: dict[str, Any] | None = None
    observed_batches: int | None = None
    seconds: float | None = None
    """If an earlier run did the work."""


def quantize(
    model: PreTrainedModel, plan: Plan, recipe: Recipe, splits: Splits, workspace: Workspace | None = None
) -> Outcome:
    """Call it under `inference`."""
    rows, trains = splits.calibration + splits.extra, recipe.method == "qat"
    test = scorer(model, splits.test)
    if trains:
        validate, lessons = scorer(model, splits.validation), make_lessons(model, rows, recipe)
    layers = pack_layers(model, plan, recipe, rows, workspace)
    observed_batches = fix_input_scales(model, recipe, rows)
    training = None
    if trains:
        measure = "relative_error" if task_of(model) is Task.VECTORS else "kl"
        candidates, best = choose_budget(model, recipe, lessons, lambda _: validate(model), measure, None, workspace)
        training = {"steps": best["steps"], "loss": "distill", "candidates": candidates}
    evaluation = {"text": splits.test_source, **test(model)}
    return Outcome(splits.describe(), layers, plan.left_in_float, evaluation, training, observed_batches)


def pack_layers(
    model: PreTrainedModel, plan: Plan, recipe: Recipe, rows: list[Batch], workspace: Workspace | None = None
) -> dict[str, dict[str, Any]]:
    """Swap every planned layer for a packed one, and report on each."""
    workspace, calibrates = workspace or Workspace(), recipe.method != "rtn"
    calibration = Calibration(model, plan, recipe, workspace)
    head = calibration.solve_head(rows) if plan.tables and calibrates else []
    with workspace.scratch() as scratch, progress("Quantizing", len(plan.schemes | plan.tables), "layer") as bar:
        packer = _Packer(model, plan, recipe, scratch, bar)
        if calibrates:
            for solved in calibration.walk(rows, scratch, packer.approach, lambda: packer.pack_tables(head)):
                packer.pack(solved)
        packer.pack_tables(head)
        for name, scheme in plan.schemes.items():
            if name not in packer.reports:
                packer.approach(name)
                fallbacks = ["rounded to nearest, as calibration gave it no input"] if calibrates else []
                packer.pack(_rounded(model, name, scheme, fallbacks))
        packer.leave()
    return packer.reports


class _Packer:
    """Puts packed layers in place. Of an offloaded model, it brings each block in beforehand and parks it after."""

    def __init__(self, model: PreTrainedModel, plan: Plan, recipe: Recipe, scratch: Path, bar: Any) -> None:
        self.model, self.plan, self.recipe, self.scratch, self.bar = model, plan, recipe, scratch, bar
        self.streams, self.unopened, self.current = is_offloaded(model), set(plan.blocks), ""
        self.reports: dict[str, dict[str, Any]] = {}

    def approach(self, layer: str) -> None:
        if (block := self._block_of(layer)) in self.unopened:
            self.unopened.remove(block)
            fetch(self.model.get_submodule(block).modules())
            split_experts(self.model, {k: v for k, v in self.plan.experts.items() if k.startswith(f"{block}.")})

    def pack(self, solved: Solved) -> None:
        name, weight, report, _ = solved
        scheme, asked = self.plan.schemes.get(name) or self.plan.tables[name], self.recipe.group_size
        if (block := self._block_of(name)) != self.current:
            self.leave()
            self.current = block
        smaller = [f"group size {scheme.group_size}, as {asked} does not fit"]
        fallbacks = report["fallbacks"] + smaller * (asked not in (scheme.group_size, -1, "tensor"))
        self.reports[name] = {"group_size": scheme.group_size, "symmetric": scheme.symmetric, **report}
        self.reports[name]["fallbacks"] = fallbacks
        pack_layer(self.model, name, PackedWeight.of(weight, scheme.symmetric))
        self.bar.update()

    def pack_tables(self, solved_head: list[Solved]) -> None:
        """Once. An embedding of its own has no inputs to be calibrated on."""
        if not self.plan.tables or self.plan.tables.keys() <= self.reports.keys():
            return
        (embedding, scheme), (head, _) = self.plan.tables.items()
        tied, solved = is_tied(self.model), solved_head[0] if solved_head else _rounded(self.model, head, scheme, [])
        self.pack(solved._replace(name=embedding) if tied else _rounded(self.model, embedding, scheme, []))
        self.pack(solved)
        tie_tables(self.model, tied)

    def leave(self) -> None:
        if self.streams and self.current:
            park(self.model.get_submodule(self.current), self.scratch, self.model.device)

    def _block_of(self, layer: str) -> str:
        return next((block for block in self.plan.blocks if layer.startswith(f"{block}.")), "")


def _rounded(model: PreTrainedModel, name: str, scheme: Scheme, fallbacks: list[str]) -> Solved:
    weight, error = round_to_nearest(matrix(model.get_submodule(name)), scheme)
    return Solved(name, weight, {"error": error, "fallbacks": fallbacks})


def fix_input_scales(model: PreTrainedModel, recipe: Recipe, rows: list[Batch]) -> int | None:
    """Make the packed layers round their inputs, if the recipe asks for it. Returns the batches observed."""
    if not recipe.activation_bits:
        return None
    some = shuffled_batches(rows, model.device, recipe.seed)[: recipe.observer_batches or OBSERVER_BATCHES]
    observe_inputs(model, some, recipe.observer_momentum)
    return len(some)
