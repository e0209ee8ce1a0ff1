"""Results on stdout, as tables or JSON."""

import json
from collections import Counter
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table

from hf_gptq_qat.artifacts.summary import measured_on, megabytes, quality_rows, verdict
from hf_gptq_qat.reports.compare import group_label


def print_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, indent=2))


def print_table(rows: list[list[str]]) -> None:
    table = Table(*rows[0], box=box.SIMPLE_HEAD)
    for row in rows[1:]:
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)


def print_evaluation(
    figures: dict[str, Any], decision: dict[str, Any] | None, size: dict[str, int] | None = None
) -> None:
    print_table(quality_rows(figures, size))
    click.echo(measured_on(figures))
    click.echo("Ranges are 95% intervals." if figures["rows"] > 1 else "One row is too few for an interval.")
    click.echo(verdict(decision) if decision else "No verdict: pass the float model as --reference.")


def print_run(manifest: dict[str, Any]) -> None:
    calibration, layers = manifest["data"]["calibration"], manifest["layers"]
    used = f", calibrated on {calibration['tokens']:,} tokens ({calibration['source']})" if calibration["rows"] else ""
    click.echo(f"Quantized {len(layers)} layers in {manifest['environment']['seconds']:.0f} s{used}.")
    for fallback, count in Counter(note for layer in layers.values() for note in layer["fallbacks"]).items():
        click.echo(f"  {count} with a fallback: {fallback}")
    for reason, count in Counter(manifest["left_in_float"].values()).items():
        click.echo(f"  {count} left in float: {reason}")
    print_evaluation(manifest["evaluation"], manifest["decision"], manifest["size"])


def print_comparison(comparison: dict[str, Any]) -> None:
    results = comparison["results"]
    rows = [
        [
            row["method"],
            group_label(row["group_size"]) + ("*" if row["layers_in_smaller_groups"] else ""),
            f"{row['perplexity']:.2f}",
            f"{row['kl']:.4f}",
            megabytes(row["bytes"]),
            f"{row['decode_speedup']:.2f}x",
        ]
        for row in results
    ]
    print_table([["Method", "Group", "Perplexity", "KL", "Size", "Decode speed-up"], *rows])
    if any(row["layers_in_smaller_groups"] for row in results):
        click.echo("* Layers whose width this size does not divide have smaller groups.")
    click.echo(measured_on(comparison))
