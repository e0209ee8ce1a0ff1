"""The model card. Ours to rewrite are the text between two marks and a few keys of the metadata; the rest is kept."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from hf_gptq_qat.artifacts.card_body import hub_base, render_body
from hf_gptq_qat.artifacts.manifest import Manifest
from hf_gptq_qat.artifacts.summary import unit
from hf_gptq_qat.data.origin import LICENSE_KEYS
from hf_gptq_qat.data.splits import HELD_OUT, SELF_SAMPLED
from hf_gptq_qat.model.task import Task

CARD_FILE = "README.md"
START, END = "<!-- hf_gptq_qat: start -->", "<!-- hf_gptq_qat: end -->"
OUR_PART = re.compile(f"{START}$(?:(?!^{START}).)*?^{END}", re.DOTALL | re.MULTILINE)
TAGS = ["hf_gptq_qat", "compressed-tensors"]
MEASURED_BY = {"measured_by": "hf_gptq_qat"}
METRICS = {
    "quantized_nll": ("nll", "NLL, nats a token"),
    "quantized_perplexity": ("perplexity", "Perplexity"),
    "relative_error": ("relative_error", "Squared error of the outputs, over their squared norm"),
    "kl": ("kl", "KL from the float model, nats a token"),
}


class Owners(NamedTuple):
    """What the owner has put in a card."""

    metadata: dict[str, Any]
    above: str
    below: str


def read_card(folder: Path) -> list[str]:
    """The card in `folder`, or none."""
    try:
        return [card.read_text("utf-8-sig") for card in folder.glob(CARD_FILE)]
    except UnicodeDecodeError:
        raise ValueError(f"{folder / CARD_FILE} is not UTF-8 text; save it as UTF-8") from None


def render_card(
    manifest: Manifest, existing: list[str], repo_id: str | None = None, revision: str | None = None, tags: Any = ()
) -> str:
    """The card, with all that the owner wrote in `existing` ones. Where metadata differs, the last one's holds."""
    owners = Owners({}, "", "")
    for card in map(_owners_part, existing):
        tags = [*_listed(card.metadata.get("tags")), *_listed(tags)]
        metadata = owners.metadata | card.metadata
        owners = Owners(metadata, _both(card.above, owners.above), _both(card.below, owners.below))
    tags = list(dict.fromkeys(map(str, [*TAGS, *_listed(tags)])))
    metadata = _metadata(manifest, owners.metadata | {"tags": tags}, repo_id)
    parts = [
        f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---",
        owners.above,
        f"{START}\n{render_body(manifest, repo_id, revision)}{END}",
        owners.below,
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _owners_part(card: str) -> Owners:
    metadata: Any = {}
    if header := REGEX_YAML_BLOCK.search(card):
        try:
            metadata, card = dict(yaml.safe_load(header[2]) or {}), card[header.end() :]
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise ValueError(f"the metadata at the top of {CARD_FILE} is not a YAML mapping: {error}") from None
    above, *below = OUR_PART.split(card)
    # The base model that our part names was set by us, and the next model may have another.
    if any(f"version of `{metadata.get('base_model')}`" in ours for ours in OUR_PART.findall(card)):
        metadata["earlier_base"] = metadata.pop("base_model")
        metadata.pop("base_model_relation", None)
    return Owners(metadata, above.strip("\n"), "".join(below).strip("\n"))


def _both(first: str, second: str) -> str:
    return second if first in second else first if second in first else f"{first}\n\n{second}"


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _metadata(manifest: Manifest, owners: dict[str, Any], repo_id: str | None) -> dict[str, Any]:
    base, metadata = hub_base(manifest), {"library_name": "transformers"} | owners
    if metadata.pop("earlier_base", base) != base:
        metadata = {key: value for key, value in metadata.items() if key not in LICENSE_KEYS}
    if base:
        metadata |= {"base_model": base, "base_model_relation": "quantized"}
    if "license" not in metadata:
        metadata |= manifest.get("license", {})
    results = [
        result
        for entry in _listed(metadata.pop("model-index", None))
        for result in entry.get("results") or ()
        if (result.get("dataset") or {}).get("args") != MEASURED_BY
    ]
    if manifest["evaluation"]:
        results.insert(0, _result(manifest))
    name = repo_id.rpartition("/")[2] if repo_id else f"{(base or 'model').rpartition('/')[2]}-quantized"
    return metadata | ({"model-index": [{"name": name, "results": results}]} if results else {})


def _result(manifest: Manifest) -> dict[str, Any]:
    figures, text = manifest["evaluation"], manifest["data"]["test"]
    hub, tokens = text.get("dataset"), f"{figures['tokens']:,} {unit(figures)}"
    if hub:
        held_out = ", held out from calibration" if text["source"] == HELD_OUT else ""
        where = {key: hub[key] for key in ("config", "split", "revision") if hub[key]}
        dataset = {"name": f"{tokens} of {hub['id']}{held_out}", "type": hub["id"], **where}
    elif text["source"] == SELF_SAMPLED:
        dataset = {"name": f"{tokens} of self-sampled text (not a benchmark)", "type": "self-sampled"}
    else:
        dataset = {"name": f"{tokens} of the owner's text (not a benchmark)", "type": "custom"}
    return {
        "task": {"type": manifest.get("task", Task.CAUSAL.value)},
        "dataset": dataset | {"args": MEASURED_BY},
        "metrics": [
            {"type": kind, "name": name, "value": figures[key]}
            for key, (kind, name) in METRICS.items()
            if key in figures
        ],
    }
