"""Float, round-to-nearest and GPTQ side by side, across group sizes, on the same text."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hf_gptq_qat.data.splits import Splits, make_splits
from hf_gptq_qat.evaluation import inference
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.model.footprint import weight_bytes
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.model.task import require_causal
from hf_gptq_qat.progress import progress
from hf_gptq_qat.reports.speed import decode_rate

Loader = Callable[[GptqQatConfig | None], Any]


def compare(load: Loader, config: GptqQatConfig, group_sizes: Sequence[int | str]) -> dict[str, Any]:
    """`load` makes a fresh model, quantized or not. Only one is in memory at a time."""
    candidates = [replace(config, method=method, group_size=size) for size in group_sizes for method in ("rtn", "gptq")]
    splits, float_bytes, float_rate = _measure_float(load(None), candidates)
    rows = []
    with progress("Comparing", len(candidates), "model") as bar:
        for candidate in candidates:
            gc.collect()  # a quantized model refers to itself, so only this frees it
            same_text = replace(candidate, dataset=splits.calibration, eval_dataset=splits.test)
            row, figures = _measure(load(same_text), float_rate)
            rows.append({"method": candidate.method, "group_size": candidate.group_size, **row})
            bar.update()
    original = {
        "method": "float",
        "group_size": None,
        "nll": figures["float_nll"],
        "perplexity": figures["float_perplexity"],
        "kl": 0.0,
        "bytes": float_bytes,
        "decode_speedup": 1.0,
        "layers_in_smaller_groups": 0,
    }
    return {"text": splits.test_source, "tokens": figures["tokens"], "results": [original, *rows]}


def _measure_float(model: Any, candidates: list[GptqQatConfig]) -> tuple[Splits, int, float]:
    require_causal(model, "be timed as it decodes")
    for candidate in candidates:
        make_plan(model, candidate)  # to fail now, not after the candidates before it
    config = candidates[-1]
    with inference(model):
        splits = make_splits(model, config.tokenizer, config, config.dataset, config.eval_dataset)
    return splits, weight_bytes(model), decode_rate(model)


def _measure(model: Any, float_rate: float) -> tuple[dict[str, Any], dict[str, Any]]:
    manifest = model.quantization_manifest
    figures, asked = manifest["evaluation"], manifest["recipe"]["group_size"]
    row = {
        "nll": figures["quantized_nll"],
        "perplexity": figures["quantized_perplexity"],
        "kl": figures["kl"],
        "bytes": manifest["size"]["quantized_bytes"],
        "decode_speedup": decode_rate(model) / float_rate,
        "layers_in_smaller_groups": sum(
            isinstance(asked, int) and layer["group_size"] < asked for layer in manifest["layers"].values()
        ),
    }
    return row, figures


def group_label(group_size: int | str | None) -> str:
    return {None: "", -1: "row"}.get(group_size, str(group_size))  # type: ignore[arg-type]
