"""Quantize, save and reload a tiny random model of each causal architecture, and print a Markdown table.

python -m scripts.sweep_architectures [MODEL_TYPE ...] [--method qat]
"""

import argparse
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from hf_gptq_qat import GptqQatConfig
from hf_gptq_qat.artifacts.manifest import packed_share
from hf_gptq_qat.model.layers import find_blocks
from scripts.tiny_models import tiny_config, tiny_random_model

IDS = torch.randint(3, 250, (20, 32), generator=torch.Generator().manual_seed(0))
SAME, PLUGIN_ONLY, REFUSED, NO_FLOAT, WRONG, CRASHED = "ok", "plugin only", "refused", "no float", "WRONG", "CRASHED"


class Result(NamedTuple):
    outcome: str
    packed: str = ""
    note: str = ""


@contextmanager
def without_plugin() -> Iterator[None]:
    """The plugin's one hold on loading is this entry."""
    stock = AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"].stock
    with mock.patch.dict(AUTO_QUANTIZATION_CONFIG_MAPPING, {"compressed-tensors": stock}):
        yield


@torch.no_grad()
def logits(model: Any) -> torch.Tensor:
    return model(input_ids=IDS[:2], use_cache=False).logits


def agree(model: Any, expected: torch.Tensor) -> bool:
    return bool((logits(model) - expected).norm() <= 1e-3 * expected.norm())


def round_trip(kind: str, folder: Path, **settings: Any) -> Result:
    try:
        tiny_random_model(AutoModelForCausalLM, tiny_config(kind)).save_pretrained(folder / "float")
        floats = logits(AutoModelForCausalLM.from_pretrained(folder / "float"))
        if not floats.isfinite().all():
            raise ValueError("its logits are not finite")
    except Exception as error:
        return Result(NO_FLOAT, note=_brief(error))
    try:
        config = GptqQatConfig(dataset=IDS[4:], eval_dataset=IDS[:4], **settings)
        model = AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=config)
    except ValueError as error:
        return Result(REFUSED, note=_brief(error))
    model.save_pretrained(folder / "packed")
    expected, manifest = logits(model), model.quantization_manifest
    shares = [packed_share(model), packed_share(torch.nn.ModuleList(map(model.get_submodule, find_blocks(model))))]
    packed = ", ".join(f"{share:.0%}" for share in shares)
    rounded = AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=replace(config, method="rtn"))
    # Some random models are chaotic, so rounding sets the scale of the error.
    if (expected - floats).norm() > max(0.3 * floats.norm(), 1.5 * (logits(rounded) - floats).norm()):
        return Result(WRONG, packed, "far from the float model")
    if not agree(AutoModelForCausalLM.from_pretrained(folder / "packed"), expected):
        return Result(WRONG, packed, "with the plugin")
    promised = len(manifest["runtimes"]) > 1
    try:
        with without_plugin():
            same = agree(AutoModelForCausalLM.from_pretrained(folder / "packed"), expected)
    except Exception as error:
        return Result(CRASHED if promised else PLUGIN_ONLY, packed, _brief(error) if promised else "")
    return Result(SAME, packed) if same else Result(WRONG, packed, "without the plugin")


def _brief(error: Exception) -> str:
    return " ".join(str(error).replace("|", "/").split())[:160]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--method", default="gptq")
    given, counts = parser.parse_args(), Counter[str]()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Architecture | Result | Packed: of all, of the blocks | Note |\n|---|---|---|---|")
    for kind in given.kinds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = round_trip(kind, Path(folder), method=given.method, qat_steps=2, extra_samples=0)
            except Exception as error:
                result = Result(CRASHED, note=f"{type(error).__name__}: {_brief(error)}")
        counts[result.outcome] += 1
        print(f"| {kind} | {' | '.join(result)} |", flush=True)
    print(f"\ntransformers {transformers.__version__}: {', '.join(f'{n} {name}' for name, n in counts.most_common())}")
    raise SystemExit(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    main()
