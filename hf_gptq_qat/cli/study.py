"""`study`."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
from transformers.utils import CONFIG_NAME, cached_file

from hf_gptq_qat.cli import output
from hf_gptq_qat.cli.models import choose_device, load, require_float_model
from hf_gptq_qat.cli.options import GATE_FAILED, comma_separated, model_options, recipe_options, whole_number
from hf_gptq_qat.data.origin import Origin
from hf_gptq_qat.data.sources import hub_dataset
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.reports.study import MEASURES
from hf_gptq_qat.reports.study_folder import PLAN_FILE, read_result, run_plan, write_plan

DEFAULTS = {"qat_steps": "5,20,50", "num_samples": 128, "eval_samples": 64, "max_length": 128, "seed": 42}


def block_choice(text: str) -> str | list[int]:
    return text if text in ("middle", "all") else comma_separated(whole_number)(text)


@click.command()
@click.argument("model", required=False)
@click.option("--out", type=click.Path(path_type=Path), help="A new folder. By default study-DATE-TIME.")
@click.option(
    "--show", type=click.Path(path_type=Path), metavar="FOLDER", help="Print a saved result, and run nothing."
)
@click.option("--dry-run", is_flag=True, help="Write the plan, and download nothing.")
@click.option(
    "--dataset",
    metavar="SOURCE",
    help="Training text: a file, or a Hub dataset of three splits as ID[@REVISION][:CONFIG]. By default self-sampled.",
)
@click.option("--validation-dataset", metavar="FILE", help="Validation text, if --dataset is a file.")
@click.option("--eval-dataset", metavar="FILE", help="Test text, if --dataset is a file.")
@click.option("--validation-samples", type=click.IntRange(1), default=64, show_default=True, help="Validation rows.")
@click.option("--blocks", type=block_choice, default="middle", show_default=True, metavar="middle|all|I,J,...")
@click.option("--start", type=click.Choice(["gptq", "rtn"]), default="gptq", show_default=True, help="Of training.")
@click.option("--loss", type=click.Choice(list(MEASURES)), default="distill", show_default=True)
@recipe_options(without=("method", "blocks", "extra_samples", "head_bits"), defaults=DEFAULTS)
@model_options
def study(
    model: str | None,
    out: Path | None,
    show: Path | None,
    dry_run: bool,
    dataset: str | None,
    validation_dataset: str | None,
    eval_dataset: str | None,
    validation_samples: int,
    blocks: str | list[int],
    start: str,
    loss: str,
    revision: str,
    dtype: str,
    device: str | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Find out whether QAT pays on MODEL: float, rounding, GPTQ, and training at several budgets.

    If the selected model fails the quality gate, the exit status is 3.
    """
    if (model is None) == (show is None):
        raise click.UsageError("give either MODEL or --show FOLDER")
    if model is None:
        (output.print_json if as_json else output.print_study)(read_result(show or Path()))
        return 0
    config = GptqQatConfig(
        method="qat", extra_samples=0, blocks=None if isinstance(blocks, str) else blocks, **settings
    )
    if config.group_size == "tensor":
        raise ValueError("a study cannot take --group-size tensor: torchao's rounding has no such grid")
    sources = _sources(dataset, validation_dataset, eval_dataset)
    plan = {
        "model": _short(model),
        "revision": revision,
        "device": choose_device(device),
        "dtype": dtype,
        "blocks": blocks,
        "start": start,
        "loss": loss,
        "text": {
            split: (source if hub_dataset(source) else _short(source)) if source else "self-sampled"
            for split, source in sources.items()
        },
        "rows": {"train": config.num_samples, "validation": validation_samples, "test": config.eval_samples},
        "recipe": config.settings(),
    }
    out = out or Path(time.strftime("study-%Y%m%d-%H%M%S"))
    write_plan(plan, out)
    if dry_run:
        output.print_json(plan)
        click.echo(f"Plan saved as {out / PLAN_FILE}", err=True)
        return 0
    try:
        result = run_plan(plan, sources, partial(_open, model, revision, dtype, device), out)
    except Exception:
        click.echo(f"The failure is recorded in {out}", err=True)
        raise
    (output.print_json if as_json else output.print_study)(result)
    click.echo(f"Saved in {out}", err=as_json)
    return 0 if result["decision"]["gate_passed"] else GATE_FAILED


def _open(name: str, revision: str, dtype: str, device: str | None) -> tuple[Any, Origin]:
    """The model, at the one commit that `revision` stands for now."""
    require_float_model(name, revision)
    origin = Origin(Path(str(cached_file(name, CONFIG_NAME, revision=revision))).absolute().parent)
    return load(name, origin.identity()["commit"] or revision, dtype, device), origin


def _sources(train: str | None, validation: str | None, test: str | None) -> dict[str, str | None]:
    sources = {"train": train, "validation": validation, "test": test}
    if train and (hub := hub_dataset(train)) and not (hub["split"] or validation or test):
        return dict.fromkeys(sources, train)
    if any(sources.values()) and not all(sources.values()):
        raise ValueError(
            "a study needs three files (--dataset, --validation-dataset and --eval-dataset), "
            "one Hub dataset with no split named, or no text at all"
        )
    for file in filter(None, sources.values()):
        if not os.path.isfile(file):
            raise FileNotFoundError(f"no such file: {file}")
    return sources


def _short(name: str) -> str:
    """Results get shared, so they keep no more of a path than its last part."""
    return (
        Path(name).absolute().name
        if os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1
        else name
    )
