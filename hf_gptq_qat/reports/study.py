"""Does QAT pay here? Float, rounding, GPTQ and QAT at several budgets, from one loaded model and on the same text."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from hf_gptq_qat.artifacts.manifest import build_manifest
from hf_gptq_qat.data.splits import Splits
from hf_gptq_qat.evaluation import Scorer, scorer
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.hf.quantizer import GptqQatQuantizer
from hf_gptq_qat.model.layers import matrix, put_layers
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.pipeline import Outcome, fix_input_scales, pack_layers
from hf_gptq_qat.reports.baselines import round_with_torchao, train_control
from hf_gptq_qat.training import brief, choose_budget, make_lessons

SMALLEST_GAP = 1e-6  # in nats: the floor of a recovery's denominator
GAPS = {"nll": "nll_gap", "kl": "kl"}
MEASURES = {"distill": "kl", "next-token": "nll"}  # what chooses the budget, and decides


@dataclass(frozen=True)
class Study:
    model: Any
    quantizer: GptqQatQuantizer
    plan: Plan
    config: GptqQatConfig
    splits: Splits
    start: str
    loss: str


def run_study(study: Study, enter: Callable[[str], None]) -> dict[str, Any]:
    """Leaves the model as the selected candidate, ready to save. `enter` is told each stage as it begins."""
    model, plan, config, splits = study.model, study.plan, study.config, study.splits
    started, rows, measure = time.perf_counter(), splits.calibration, MEASURES[study.loss]
    floats = {name: model.get_submodule(name) for name in plan.schemes}
    float_weights = {layer: layer.get_parameter("weight") for layer in floats.values()}

    def use_floats() -> None:
        put_layers(model, floats)
        for layer, weight in float_weights.items():  # calibration leaves some of them with rounded ones
            layer.weight = weight

    def scorers() -> dict[str, Scorer]:
        return {"validation": scorer(model, splits.validation), "test": scorer(model, splits.test)}

    enter("float")
    from_float, lessons = scorers(), make_lessons(model, rows, config, distill=study.loss == "distill")

    @cache
    def from_control(steps: int) -> dict[str, Scorer]:
        """Next-token training also adapts a model to the text, so its gaps are from a float model trained as long."""
        if not steps or study.loss == "distill":
            return from_float
        candidate = {name: model.get_submodule(name) for name in floats}
        use_floats()
        try:
            train_control(model, plan, config, lessons, steps)
            return scorers()
        finally:
            put_layers(model, candidate)

    baselines: dict[str, Any] = {}

    @contextmanager
    def baseline(name: str) -> Iterator[None]:
        enter(name)
        use_floats()
        began = time.perf_counter()
        yield
        baselines[name] = {"seconds": time.perf_counter() - began}
        baselines[name] |= {split: brief(score(model)) for split, score in from_float.items()}

    with baseline("rtn"):
        round_with_torchao(model, plan)
    with baseline("gptq"):
        pack_layers(model, plan, replace(config, method="gptq"), rows)
    with baseline("start"):
        layers = pack_layers(model, plan, replace(config, method="qat" if study.start == "gptq" else "rtn"), rows)
        observed_batches = fix_input_scales(model, config, rows)

    enter("training")
    masters = {name: matrix(layer) for name, layer in floats.items()} if study.start == "rtn" else None
    candidates, best = choose_budget(
        model, config, lessons, lambda steps: from_control(steps)["validation"](model), GAPS[measure], masters
    )

    enter("test")
    figures, control = from_float["test"](model), from_control(best["steps"])
    gaps = brief(figures if control is from_float else control["test"](model))
    recoveries = {name: recovery(before["test"], gaps) for name, before in baselines.items()}
    training = {"steps": best["steps"], "loss": study.loss, "candidates": candidates}
    evaluation = {"text": splits.test_source, **figures}
    outcome = Outcome(splits.describe(), layers, plan.left_in_float, evaluation, training, observed_batches)
    manifest = build_manifest(model, study.quantizer.origin, config, outcome, time.perf_counter() - started)
    study.quantizer.adopt(model, config, manifest | {"study": {"start": study.start}})
    return {
        "float": {"test_nll": figures["float_nll"]},
        "baselines": baselines,
        "candidates": candidates,
        "selected": {"steps": best["steps"], "test": gaps, "nll_ratio": figures["nll_ratio"], "recovery": recoveries},
        "credit": _credit(baselines, gaps, study.start),
        "decision": _decide(recoveries, measure, manifest["decision"]),
    }


def recovery(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """The share of a gap from float that is gone, in NLL and in KL."""
    return {name: (before[gap] - after[gap]) / max(abs(before[gap]), SMALLEST_GAP) for name, gap in GAPS.items()}


def _credit(baselines: dict[str, Any], selected: dict[str, float], start: str) -> dict[str, float]:
    """The shares of rounding's test KL that each step on the way to the selected model removed."""
    kl = {name: baseline["test"]["kl"] for name, baseline in baselines.items()}
    if start == "gptq":
        removed = {"GPTQ": kl["rtn"] - kl["gptq"], "weighting by gradients": kl["gptq"] - kl["start"]}
    else:
        removed = {"our grid": kl["rtn"] - kl["start"]}
    removed["training"] = kl["start"] - selected["kl"]
    return {step: amount / max(kl["rtn"], SMALLEST_GAP) for step, amount in removed.items()}


def _decide(recoveries: dict[str, dict[str, float]], measure: str, gate: dict[str, Any]) -> dict[str, Any]:
    recovered, beside = recoveries["start"][measure], "below" if recoveries["gptq"][measure] > 0 else "no better than"
    reason = (
        f"training recovered {recovered:.1%} of its starting point's gap in {measure.upper()}, "
        f"which leaves it {beside} plain GPTQ's; {gate['reason']}"
    )
    verdict = "accept" if recovered > 0 and gate["passed"] else "tune further"
    return {"verdict": verdict, "reason": reason, "gate_passed": gate["passed"]}
