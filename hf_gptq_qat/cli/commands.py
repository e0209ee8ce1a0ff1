"""The group of commands, and `evaluate` and `compare`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from hf_gptq_qat import evaluation
from hf_gptq_qat.cli import output
from hf_gptq_qat.cli.models import load, load_base_model, require_float_model, tokenizer_of
from hf_gptq_qat.cli.options import (
    SOURCE,
    comma_separated,
    data_options,
    exit_status,
    group_size,
    model_options,
    recipe_options,
)
from hf_gptq_qat.cli.publish import export, push, verify
from hf_gptq_qat.cli.quantize import quantize
from hf_gptq_qat.cli.study import study
from hf_gptq_qat.core.recipe import QAT_FIELDS
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.model.footprint import weight_bytes
from hf_gptq_qat.reports import compare as comparing
from hf_gptq_qat.reports.plots import plot_comparison
from hf_gptq_qat.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def commands() -> None:
    """Quantize language models to INT4, and measure what it costs."""


for command in (quantize, study, push, verify, export):
    commands.add_command(command)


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
    if getattr(original, "is_quantized", False) and not getattr(subject, "is_quantized", False):
        raise ValueError(f"{reference} is quantized and {model} is not: the float model goes after --reference")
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
        output.print_evaluation(figures, decision, size, getattr(subject, "is_quantized", False))
    return exit_status(decision)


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
    require_float_model(model, revision)
    config = GptqQatConfig(**settings, tokenizer=tokenizer_of(model, revision))
    comparison = comparing.compare(partial(load, model, revision, dtype, device), config, group_sizes)
    (output.print_json if as_json else output.print_comparison)(comparison)
    plot_comparison(comparison, Path(model).name, plot)
    click.echo(f"Plot saved as {plot}", err=as_json)
