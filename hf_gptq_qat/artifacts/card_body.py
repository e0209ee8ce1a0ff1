"""Our part of the card, from a template. Names reach it only inside code, on one line, where nothing is markup."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from jinja2 import Environment

from hf_gptq_qat.artifacts.manifest import Manifest
from hf_gptq_qat.artifacts.runtimes import STOCK
from hf_gptq_qat.artifacts.summary import measured_on, quality_rows, verdict
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.sources import hub_name
from hf_gptq_qat.data.splits import HELD_OUT, SELF_SAMPLED

TEMPLATE = Path(__file__).with_name("card_template.md")
FOLDER = "path/to/this/model"


def hub_base(manifest: Manifest) -> str | None:
    """A local folder's name would mean nothing to a reader, so only a Hub id is given."""
    name = manifest["base_model"]["id"]
    return name if manifest["base_model"]["commit"] or "/" in (name or "") else None


def render_body(manifest: Manifest, repo_id: str | None, revision: str | None) -> str:
    recipe, figures, data = manifest["recipe"], manifest["evaluation"], manifest.get("data", {})
    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["code"] = _code
    return environment.from_string(TEMPLATE.read_text("utf-8")).render(
        base=hub_base(manifest),
        recipe=recipe,
        fine_tuning=manifest.get("fine_tuning"),
        table=figures and quality_rows(figures, manifest["size"]),
        measured_on=figures and measured_on(figures),
        test_dataset=hub_name(data.get("test", {}).get("dataset")),
        verdict=verdict(manifest["decision"]),
        steps=manifest.get("qat", {}).get("steps") if recipe["method"] == "qat" else None,
        grouping={-1: "one scale a row", "tensor": "one scale a layer"}.get(
            recipe["group_size"], f"groups of {recipe['group_size']}"
        ),
        calibration=", and ".join(_text(data[split]) for split in ("calibration", "extra") if _used(data, split)),
        packed_head="lm_head" in manifest.get("layers", {}),  # by torchao
        loader=_loader(manifest),
        location=repo_id or FOLDER,
        arguments=json.dumps(repo_id or FOLDER) + (f", revision={json.dumps(revision)}" if revision else ""),
        needs_plugin=STOCK not in manifest.get("runtimes", [STOCK]),
        command=_command(manifest),
    )


def _loader(manifest: Manifest) -> str:
    name = manifest.get("model_class", "ForCausalLM")
    return "AutoModelForCausalLM" if name.endswith(("ForCausalLM", "LMHeadModel")) or not name.isidentifier() else name


def _used(data: dict[str, Any], split: str) -> bool:
    return bool(data.get(split, {}).get("rows"))


def _text(split: dict[str, Any]) -> str:
    name = hub_name(split.get("dataset"))
    source = _code(name) if name else "self-sampled text" if split["source"] == SELF_SAMPLED else "the owner's text"
    return f"{split['tokens']:,} tokens of {source}"


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    margin = " " if "`" in text else ""
    return f"{fence}{margin}{' '.join(text.split())}{margin}{fence}"


def _command(manifest: Manifest) -> str | None:
    """None for a model that `quantize` did not make."""
    if "data" not in manifest or "fine_tuning" in manifest or "study" in manifest:
        return None
    words, data = ["hf-gptq-qat", "quantize", hub_base(manifest) or "MODEL", "OUT"], manifest["data"]
    if manifest["base_model"]["commit"]:
        words += ["--revision", manifest["base_model"]["commit"]]
    words += ["--dtype", manifest["environment"]["dtype"]]
    calibration, test = data["calibration"], data["test"]
    if calibration["source"] == "dataset" or test["source"] == HELD_OUT:
        words += ["--dataset", hub_name((test if test["source"] == HELD_OUT else calibration).get("dataset")) or "TEXT"]
    if test["source"] == "eval_dataset":
        words += ["--eval-dataset", hub_name(test.get("dataset")) or "TEST_TEXT"]
    for name, default in Recipe().settings().items():
        if (value := manifest["recipe"].get(name, default)) not in (default, [default]):
            words += _flags(name.replace("_", "-"), value)
    return shlex.join(word if word.isprintable() else "SEE_MANIFEST" for word in words)


def _flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if name == "ignore":
        return [word for pattern in value for word in ("--ignore", pattern)]
    return [f"--{name}", ",".join(map(str, value)) if isinstance(value, list) else str(value)]
