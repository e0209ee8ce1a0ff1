"""`quantize`, `evaluate` and `compare`."""

import os
import shlex
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from click.core import ParameterSource

from hf_gptq_qat import evaluation
from hf_gptq_qat.artifacts.card import read_card
from hf_gptq_qat.artifacts.folder import check_destination, check_space
from hf_gptq_qat.artifacts.hub import Upload, UploadError, check_access, push_folder
from hf_gptq_qat.artifacts.manifest import read_manifest, weight_bytes
from hf_gptq_qat.cli import output
from hf_gptq_qat.cli.models import choose_device, load, load_base_model, load_skeleton, require_float
from hf_gptq_qat.cli.options import (
    GATE_FAILED,
    SOURCE,
    comma_separated,
    data_options,
    group_size,
    model_options,
    recipe_options,
    upload_options,
)
from hf_gptq_qat.cli.publish import export, push, verify
from hf_gptq_qat.cli.study import study
from hf_gptq_qat.core.recipe import QAT_FIELDS
from hf_gptq_qat.data.origin import load_tokenizer
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.preflight import preflight
from hf_gptq_qat.reports import compare as comparing
from hf_gptq_qat.reports.plots import plot_comparison
from hf_gptq_qat.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def commands() -> None:
    """Quantize language models to INT4, and measure what it costs."""


for command in (study, push, verify, export):
    commands.add_command(command)


@commands.command()
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@data_options
@recipe_options()
@model_options
@click.option("--dry-run", is_flag=True, help="Make the checks and print the plan, from the config alone.")
@click.option("--push", "repo", metavar="REPO", help="Upload OUT to this Hub repo. The flags below go with it.")
@click.option("--push-revision", metavar="BRANCH", help="The branch to push to.")
@upload_options
def quantize(
    model: str,
    out: Path,
    revision: str,
    dtype: str,
    device: str | None,
    as_json: bool,
    dry_run: bool,
    repo: str | None,
    push_revision: str | None,
    **settings: Any,
) -> int:
    """Quantize MODEL, a Hub id or a folder, evaluate it, and save it in OUT.

    If the quality gate fails, OUT is still written, nothing is pushed without --force, and the exit status is 3.
    """
    wishes = {field.name: settings.pop(field.name) for field in fields(Upload) if field.name in settings}
    if repo is None and (push_revision or any(wishes.values())):
        raise click.UsageError("the flags for uploading need --push REPO")
    upload = None if repo is None else Upload(repo, revision=push_revision, **wishes)
    config = GptqQatConfig(**settings)
    check_destination(out)
    read_card(out)
    if upload:
        check_access(upload)
    require_float(model, revision)
    skeleton, tokenizer = load_skeleton(model, revision, dtype)
    where = torch.device(choose_device(device))
    forecast = preflight(skeleton, tokenizer, config, config.dataset, config.eval_dataset, where)
    check_space(out, forecast["output_bytes"])
    if dry_run:
        (output.print_json if as_json else output.print_preflight)(forecast)
        return 0
    click.echo(output.estimates(forecast), err=True)
    load(model, revision, dtype, device, config).save_pretrained(out)
    manifest = read_manifest(out)
    if as_json:
        output.print_json(manifest)
    else:
        output.print_run(manifest)
        click.echo(f"Saved in {out}")
    if upload:
        _push(out, upload, manifest["decision"]["passed"], as_json)
    return _status(manifest["decision"])


def _push(out: Path, upload: Upload, passed: bool, as_json: bool) -> None:
    flags = ["--private"] * bool(upload.private) + ["--create-pr"] * upload.create_pr + ["--force"] * (not passed)
    branch = ["--revision", upload.revision] if upload.revision else []
    again = shlex.join(["hf-gptq-qat", "push", str(out), upload.repo_id, *branch, *flags])
    if not (passed or upload.force):
        click.echo(f"Not pushed, as the gate failed. To push it anyway: {again}", err=True)
        return
    try:
        output.print_commit(push_folder(out, upload), err=as_json)
    except UploadError as error:
        raise UploadError(f"{error}, with: {again}") from error


@commands.command()
@click.argument("model")
@click.option("--dataset", "--eval-dataset", metavar="SOURCE", help=f"Test text: {SOURCE}. By default self-sampled.")
@click.option("--reference", metavar="MODEL", help="The float model. By default the Hub model that the manifest names.")
@recipe_options(only=("eval_samples", "max_length", "seed", "max_nll_ratio"))
@model_options
def evaluate(
    model: str,
    dataset: str | None,
    reference: str | None,
    max_nll_ratio: float,
    revision: str,
    dtype: str,
    device: str | None,
    as_json: bool,
    **limits: Any,
) -> int:
    """Score MODEL, and compare it with its float original.

    If the quality gate fails, the exit status is 3.
    """
    GptqQatConfig(max_nll_ratio=max_nll_ratio, **limits)  # to refuse bad values before loading anything
    subject = load(model, revision, dtype, device)
    original = load(reference, "main", subject.dtype, device) if reference else load_base_model(subject, device)
    gate_source = click.get_current_context().get_parameter_source("max_nll_ratio")
    if original is None and gate_source is not ParameterSource.DEFAULT:
        raise ValueError("--max-nll-ratio needs the float model: pass it as --reference")
    figures = evaluation.evaluate(subject, dataset, original, **limits)
    decision = size = None
    if original is not None:
        decision = evaluation.decide(figures, max_nll_ratio)
        size = {"float_bytes": weight_bytes(original), "quantized_bytes": weight_bytes(subject)}
    if as_json:
        output.print_json({"evaluation": figures, "decision": decision, "size": size})
    else:
        output.print_evaluation(figures, decision, size)
    return _status(decision)


@commands.command()
@click.argument("model")
@click.option(
    "--group-sizes", type=comma_separated(group_size), default="row,128,64,32", show_default=True, metavar="SIZES"
)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), default="compare.png", show_default=True)
@data_options
@recipe_options(without=("method", "group_size", "max_nll_ratio", *QAT_FIELDS))
@model_options
def compare(
    model: str,
    group_sizes: list[int | str],
    plot: Path,
    revision: str,
    dtype: str,
    device: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Set MODEL in float beside RTN and GPTQ at several group sizes, in a table and a plot."""
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(plot.parent, os.W_OK):
        raise ValueError(f"--plot must be a .png, .svg or .pdf file in a folder that can be written, not {plot}")
    require_float(model, revision)
    config = GptqQatConfig(**settings, tokenizer=load_tokenizer(model, revision=revision))
    comparison = comparing.compare(partial(load, model, revision, dtype, device), config, group_sizes)
    (output.print_json if as_json else output.print_comparison)(comparison)
    plot_comparison(comparison, Path(model).name, plot)
    click.echo(f"Plot saved as {plot}", err=as_json)


def _status(decision: dict[str, Any] | None) -> int:
    return GATE_FAILED if decision and not decision["passed"] else 0
