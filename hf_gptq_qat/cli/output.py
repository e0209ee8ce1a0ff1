"""Results on stdout, as tables or JSON."""

import json
import math
import re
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
    Console(markup=False, highlight=False, width=120).print(table)


def print_evaluation(
    figures: dict[str, Any], decision: dict[str, Any] | None, size: dict[str, int] | None, quantized: bool = True
) -> None:
    header, *rows = quality_rows(figures, size)
    print_table([header if quantized else ["", "Reference", "Model"], *rows])
    click.echo(measured_on(figures))
    click.echo("Ranges are 95% intervals." if figures["rows"] > 1 else "One row is too few for an interval.")
    click.echo(verdict(decision) if decision else "No verdict: pass the float model as --reference.")


def print_run(manifest: dict[str, Any]) -> None:
    calibration, layers = manifest["data"]["calibration"], manifest["layers"]
    used = f", calibrated on {calibration['tokens']:,} tokens ({calibration['source']})" if calibration["rows"] else ""
    click.echo(f"Quantized {len(layers)} layers in {manifest['environment']['seconds']:.0f} s{used}.")
    if "extra" in manifest["data"]:
        click.echo(f"  {manifest['data']['extra']['tokens']:,} self-sampled tokens were added")
    for candidate in manifest.get("qat", {}).get("candidates", ()):
        figures, chosen = candidate["validation"], candidate["steps"] == manifest["qat"]["steps"]
        result = f"validation KL {figures['kl']:.4f}" if figures else "diverged"
        click.echo(f"  {candidate['steps']} training steps: {result}{' (chosen)' if chosen else ''}")
    for fallback, count in Counter(note for layer in layers.values() for note in layer["fallbacks"]).items():
        click.echo(f"  {count} with a fallback: {fallback}")
    for reason, count in Counter(manifest["left_in_float"].values()).items():
        click.echo(f"  {count} left in float: {reason}")
    print_evaluation(manifest["evaluation"], manifest["decision"], manifest["size"])


def print_preflight(forecast: dict[str, Any]) -> None:
    outcomes = {
        name: f"groups of {layer['group_size']}{', symmetric' if layer['symmetric'] else ''}"
        for name, layer in forecast["layers"].items()
    } | {name: f"float: {reason}" for name, reason in forecast["left_in_float"].items()}
    alike = Counter((re.sub(r"\b\d+\b", "*", name), outcome) for name, outcome in outcomes.items())
    print_table([["Layers", "Count", "Will be"], *([name, str(count), fate] for (name, fate), count in alike.items())])
    tokens = forecast["tokens"]
    click.echo(f"{forecast['packed_share']:.0%} of the parameters will be packed.")
    click.echo(f"About {tokens['calibration']:,} tokens to calibrate on and {tokens['test']:,} to test on.")
    click.echo(estimates(forecast))


def estimates(forecast: dict[str, Any]) -> str:
    seconds = forecast["seconds"]
    time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
    sizes = f"{megabytes(forecast['output_bytes'])} of weights, from {megabytes(forecast['float_bytes'])}"
    room = f"{forecast['peak_bytes'] / 1e9:.1f} GB of memory and {forecast['disk_bytes'] / 1e9:.1f} GB of disk"
    streaming = " The model is read a block at a time." if forecast["streams"] else ""
    short = " That is more memory than is free or allowed." if forecast["peak_bytes"] > forecast["limit"] else ""
    return f"Expect {sizes}, in about {time}, with {room}.{short}{streaming}"


def commit_fields(commit: Any) -> dict[str, Any]:
    return {"repo": commit.repo_url.repo_id, "commit": commit.oid, "url": commit.pr_url or commit.commit_url}


def print_commit(commit: Any, err: bool = False) -> None:
    click.echo(f"Pushed: {commit_fields(commit)['url']}", err=err)


def print_verification(result: dict[str, Any]) -> None:
    for name, problems in result["checks"].items():
        click.echo(f"{name.capitalize()}: {'FAILED' if problems else 'ok'}")
        for problem in problems:
            click.echo(f"  {problem}")
    for name, pair in result.get("recomputed", {}).items():
        click.echo(f"  {name}: claimed {pair['claimed']:.4f}, measured {pair['measured']:.4f}")
    if result["passed"]:
        if "evaluation" not in result["checks"]:
            click.echo("Evaluation: not recomputed; that takes --dataset, or --reference for self-sampled text")
        click.echo(f"The manifest's verdict is {verdict(result['decision'])}")
        objections = result["objections"].items()
        print_table(
            [["Runtime", "Fits"], *([name, f"no: {reason}" if reason else "yes"] for name, reason in objections)]
        )
        click.echo(f"Tensor-parallel sizes that fit: {', '.join(map(str, result['tensor_parallel_sizes']))}")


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


def print_study(result: dict[str, Any]) -> None:
    if result["status"] != "finished":
        click.echo(f"The study stopped at stage {result['stage']!r}: {result.get('error', 'killed, or still running')}")
        return
    plan, baselines, selected = result["plan"], result["baselines"], result["selected"]
    names = {"rtn": "RTN (torchao)", "gptq": "GPTQ", "start": "QAT's start"}
    blocks = "all blocks" if plan["blocks"] == "all" else f"block {', '.join(map(str, result['blocks']))}"
    click.echo(f"{plan['model']}, {blocks}: training from {plan['start'].upper()} with the {plan['loss']} loss.")

    click.echo("\nValidation")
    header = ["", "NLL", "KL", "Loss, first to last", "Seconds", "A step", "Peak GB", "Saturated"]
    untrained = [[names[name], *_scores(one), "", f"{one['seconds']:.1f}"] for name, one in baselines.items()]
    print_table([header, *untrained, *(_trained_row(one) for one in result["candidates"] if one["steps"])])

    click.echo("Test, and how much of each gap from float the selected model recovers")
    rows = [["", "NLL", "KL", "Recovery, NLL", "Recovery, KL"], ["Float", f"{result['float']['test_nll']:.4f}"]]
    for name, one in baselines.items():
        rows.append(
            [names[name], *_scores(one, "test"), *(f"{share:.1%}" for share in selected["recovery"][name].values())]
        )
    print_table([*rows, [f"Selected: {selected['steps']} steps", *_scores(selected, "test")]])
    if plan["loss"] == "next-token":
        click.echo("A trained model's KL and gaps are measured from a float model that was trained for the same steps.")
    credit = ", ".join(f"{step} {share:.1%}" for step, share in result["credit"].items())
    click.echo(f"Shares of RTN's test KL removed: {credit}.")
    click.echo(verdict(result["decision"]))


def _scores(entry: dict[str, Any], split: str = "validation") -> list[str]:
    return [f"{entry[split]['nll']:.4f}", f"{entry[split]['kl']:.5f}"] if entry[split] else ["diverged", ""]


def _trained_row(candidate: dict[str, Any]) -> list[str]:
    losses = (math.nan if loss is None else loss for loss in (candidate["first_loss"], candidate["last_loss"]))
    return [
        f"{candidate['steps']} steps",
        *_scores(candidate),
        " to ".join(f"{loss:.3g}" for loss in losses),
        f"{candidate['seconds']:.1f}",
        f"{candidate['median_step_seconds']:.2f}",
        f"{candidate['peak_bytes'] / 1e9:.2f}",
        f"{candidate['saturation']:.2%}",
    ]
