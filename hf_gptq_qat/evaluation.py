"""Score a model on held-out rows, alone or against a reference.

A pass keeps only what the head reads, which is far smaller than the logits. So a model can be its
own reference: record it in float, quantize it in place, record it again, and compare chunk by chunk.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.examples import add_targets
from hf_gptq_qat.data.origin import load_tokenizer
from hf_gptq_qat.data.rows import size, vocabulary_size
from hf_gptq_qat.data.splits import SELF_SAMPLED, read_documents, read_rows, sample_test_rows
from hf_gptq_qat.kernels.cpu_attention import FastAttention
from hf_gptq_qat.kernels.cpu_dense import fast_products
from hf_gptq_qat.model.checks import blame_overflow, require_loaded
from hf_gptq_qat.model.head import Head, head_inputs
from hf_gptq_qat.model.layers import packed_layers
from hf_gptq_qat.model.task import UNLABELLED, Batch, Task, as_batch, targets_of, task_of
from hf_gptq_qat.progress import progress

Scorer = Callable[[PreTrainedModel], dict[str, Any]]


@dataclass(frozen=True)
class Recording:
    """The input of a model's head at each scored position of each row."""

    head: Head
    states: list[Tensor]
    kernels: list[str]


def evaluate(
    model: PreTrainedModel,
    dataset: Any = None,
    reference: Any = None,
    *,
    tokenizer: Any = None,
    max_length: int = Recipe.max_length,
    eval_samples: int = Recipe.eval_samples,
    seed: int = Recipe.seed,
) -> dict[str, Any]:
    """NLL and perplexity of `model` on `dataset` and, given the float model as `reference`, how far apart they are.

    `reference` may also be a folder or a Hub id.
    `dataset` takes the same forms as in `GptqQatConfig`. Without one, the reference (or the model) samples the text.
    """
    require_loaded(model)
    recipe = Recipe(max_length=max_length, eval_samples=eval_samples, seed=seed)
    reference = None if reference is None else load_reference(reference, model)
    if tokenizer is None and not isinstance(dataset, Tensor):
        tokenizer = _own_tokenizer(model)
    writer = model if reference is None else reference
    with inference(model), inference(writer):
        if dataset is None:
            rows = sample_test_rows(writer, tokenizer, recipe)
        else:
            found = read_documents(dataset, "test", model)
            rows = read_rows(found, model, tokenizer, max_length, eval_samples, "dataset")
            rows = add_targets(writer, tokenizer, rows, seed)
        baseline = None if reference is None else record(reference, rows, "Running the reference")
        figures = score(rows, record(model, rows, "Running the model"), baseline)
    return {"text": SELF_SAMPLED if dataset is None else "dataset", **figures}


def load_reference(reference: Any, model: PreTrainedModel) -> PreTrainedModel:
    if isinstance(reference, str | os.PathLike):
        reference = type(model).from_pretrained(reference, dtype=model.dtype, device_map=model.device)
    if task_of(reference) is not task_of(model):
        raise ValueError(f"the model is a {type(model).__name__}, and its reference a {type(reference).__name__}")
    if model.main_input_name == "input_ids" and vocabulary_size(reference) != vocabulary_size(model):
        raise ValueError("the model and its reference have different vocabularies")
    return reference


def _own_tokenizer(model: Any) -> Any:
    if hasattr(model, "quantization_manifest"):
        return model.hf_quantizer.tokenizer
    return load_tokenizer(model.name_or_path) if model.name_or_path else None


@contextmanager
def inference(model: PreTrainedModel) -> Iterator[None]:
    """No dropout, gradients or autocast, and the fastest products. Each module's mode is left as it was."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with (
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=False),
            fast_products(model.device, model.dtype),
        ):
            yield
    finally:
        for module in training:
            module.training = True


def scorer(reference: PreTrainedModel, rows: list[Batch]) -> Scorer:
    """Record `reference` as it is now, and give a function that scores any model against that: itself later, say."""
    baseline = record(reference, rows, "Running the float model")
    return lambda model: score(rows, record(model, rows, "Running the quantized model"), baseline)


def record(model: PreTrainedModel, rows: list[Batch], description: str) -> Recording:
    states: list[Tensor] = []
    layers = packed_layers(model).values()
    for layer in layers:
        layer.kernels_run.clear()

    with progress(description, len(rows), "row") as bar, FastAttention(exact=True):
        for row in rows:
            batch = as_batch(row, model.device)
            states.append(head_inputs(model, batch).cpu())
            if not states[-1].isfinite().all():
                blame_overflow(model, batch)
            bar.update()
    kernels = {name.rpartition(".")[2] for layer in layers for name in layer.kernels_run}
    return Recording(Head(model, as_batch(min(rows, key=size), model.device)), states, sorted(kernels))


def score(rows: list[Batch], recording: Recording, baseline: Recording | None) -> dict[str, Any]:
    """Means over scored positions, with 95% intervals."""
    if recording.head.task is Task.VECTORS:
        return _score_vectors(recording, baseline) | {"kernels": recording.kernels}
    with progress("Scoring", len(rows), "row") as bar:
        sums = []
        for index, row in enumerate(rows):
            sums.append(_row_sums(row, index, recording, baseline))
            bar.update()
    tokens, nll, float_nll, kl, agreed, unlabelled = torch.stack(sums).T

    def mean(values: Tensor) -> float:
        return float(values.sum() / tokens.sum())

    figures: dict[str, Any] = {
        "rows": len(rows),
        "tokens": int(tokens.sum()),
        "quantized_nll": mean(nll),
        "quantized_perplexity": _perplexity(mean(nll)),
        "quantized_nll_interval": _interval(nll, tokens),
    }
    if unlabelled.any():
        figures["unlabelled"] = int(unlabelled.sum())
    if baseline is not None:
        figures |= {
            "float_nll": mean(float_nll),
            "float_perplexity": _perplexity(mean(float_nll)),
            "nll_ratio": float(nll.sum() / float_nll.sum()),
            "nll_ratio_interval": _interval(nll, float_nll),
            "kl": max(0.0, mean(kl)),  # rounding can take a tiny one below zero
            "kl_interval": _interval(kl, tokens),
            "top1_agreement": mean(agreed),
        }
    return figures | {"kernels": recording.kernels}


def decide(figures: dict[str, Any], max_nll_ratio: float) -> dict[str, Any]:
    if "relative_error" in figures:
        passed = figures["relative_error"] <= max_nll_ratio - 1
        reason = (
            f"the outputs' relative error is {figures['relative_error']:.4f}, and the limit is {max_nll_ratio - 1:g}"
        )
    else:
        passed = figures["nll_ratio"] <= max_nll_ratio
        reason = f"the NLL is {figures['nll_ratio']:.3f} times the float model's, and the limit is {max_nll_ratio:g}"
    return {"passed": passed, "verdict": "pass" if passed else "fail", "reason": reason, "max_nll_ratio": max_nll_ratio}


def _score_vectors(recording: Recording, baseline: Recording | None) -> dict[str, Any]:
    """Embeddings and scores have no likelihood: the measure is their squared error over their squared norm."""
    if baseline is None:
        raise ValueError("this model's outputs can only be compared: pass the float model as the reference")
    pairs = zip(recording.states, baseline.states, strict=True)
    errors, norms = torch.tensor([[(q.double() - p).square().sum(), p.double().square().sum()] for q, p in pairs]).T
    return {
        "rows": len(errors),
        "tokens": sum(map(len, recording.states)),
        "relative_error": float(errors.sum() / norms.sum()),
        "relative_error_interval": _interval(errors, norms),
    }


def _row_sums(row: Batch, index: int, recording: Recording, baseline: Recording | None) -> Tensor:
    """Positions, NLL, the baseline's NLL, KL from the baseline, top-1 agreements, and positions with no label."""
    count, labels = len(recording.states[index]), targets_of(row)
    labels = torch.full((count,), UNLABELLED) if labels is None else labels
    sums = torch.tensor([count, 0, 0, 0, 0, (labels < 0).sum()], dtype=torch.float64)
    if sums[5] and baseline is None:
        raise ValueError("rows with no labels can only be compared: pass the float model as the reference")
    float_chunks = None if baseline is None else _log_probabilities(baseline, index)
    done = 0
    for q in _log_probabilities(recording, index):
        targets = labels[done : done + len(q)].to(q.device)
        done += len(q)
        p = q if float_chunks is None else next(float_chunks).to(q.device)
        sums[1] += _surprise(q, targets, p)
        if float_chunks is not None:
            sums[2] += _surprise(p, targets, p)
            sums[3] += (p - q).mul_(p.exp()).nansum().item()  # NaN where both rule a token out
            sums[4] += (p.max(1).indices == q.max(1).indices).sum().item()
    if not sums.isfinite().all():
        blame_overflow(recording.head.model, as_batch(row, recording.head.model.device))
    return sums


def _surprise(log_probabilities: Tensor, targets: Tensor, reference: Tensor) -> float:
    """The summed NLL. Where there is no label, its mean over labels drawn from the reference."""
    known = targets >= 0
    labelled = log_probabilities.gather(1, targets.clamp(min=0)[:, None])[known].sum()
    return -float(labelled + (reference[~known].exp() * log_probabilities[~known]).nansum())


def _log_probabilities(recording: Recording, index: int) -> Iterator[Tensor]:
    """A row's predictions, a few positions at a time."""
    for states in recording.states[index].split(recording.head.chunk):
        for few in recording.head(states).split(32):
            yield few.float().log_softmax(1)


def _perplexity(nll: float) -> float:
    return math.exp(min(nll, 700))  # beyond that it overflows


def _interval(numerators: Tensor, denominators: Tensor) -> list[float] | None:
    """Student's 95% interval for a ratio of sums over rows. Rows are the samples, as their tokens are correlated."""
    rows = len(numerators)
    if rows < 2:
        return None
    ratio = numerators.sum() / denominators.sum()
    standard_error = (numerators - ratio * denominators).std() * math.sqrt(rows) / denominators.sum()
    margin = _critical_t(rows - 1) * standard_error
    return [max(0.0, float(ratio - margin)), float(ratio + margin)]


def _critical_t(freedom: int) -> float:
    """The bound that holds 95% of Student's t. With `t = sqrt(n) tan(a)`, its density is `cos(a) ** (n - 1)`."""
    angles = torch.linspace(0, math.pi / 2, 20_000, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(angles.cos() ** (freedom - 1), angles)
    return math.sqrt(freedom) * math.tan(angles[int(torch.searchsorted(mass, 0.95 * mass[-1])) + 1])
