"""Plots, drawn without pyplot so that no display or global state is involved."""

from pathlib import Path
from typing import Any

from hf_gptq_qat.reports.compare import group_label
from hf_gptq_qat.reports.study import recovery

COLOURS = {"rtn": "#d55e00", "gptq": "#0072b2"}
BEHIND_TEXT = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
PANELS = (
    ("perplexity", "Perplexity", 1),
    ("kl", "KL from float, nats", 1),
    ("bytes", "Size, MB", 1e-6),
    ("decode_speedup", "Decode speed-up", 1),
)


def plot_comparison(comparison: dict[str, Any], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    original, *results = comparison["results"]
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    for axes, (key, label, unit) in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        for shift, (method, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            rows = [row for row in results if row["method"] == method]
            places = [index + shift for index in range(len(rows))]
            bars = axes.bar(places, [row[key] * unit for row in rows], 0.4, color=colour, label=method.upper())
            axes.bar_label(bars, fmt="%.3g", fontsize=8, rotation=90, padding=3, bbox=BEHIND_TEXT)
        if key != "kl":
            axes.axhline(original[key] * unit, color="0.3", linestyle="--", linewidth=1, label="float")
        axes.set_xticks(range(len(rows)), [group_label(row["group_size"]) for row in rows])
        axes.set(title=label, xlabel="Group size", ymargin=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"{title}: {comparison['tokens']:,} test tokens ({comparison['text']})", parse_math=False)
    figure.savefig(path, dpi=120)


def plot_study(result: dict[str, Any], path: Path) -> None:
    """On validation text, as only the selected candidate sees the test's."""
    from matplotlib.figure import Figure

    baselines, candidates = result["baselines"], [one for one in result["candidates"] if one["validation"]]
    seconds = [baselines["start"]["seconds"] + one.get("seconds", 0) for one in candidates]
    figure = Figure(figsize=(10, 4), layout="constrained")
    titles = {"rtn": "Against round-to-nearest", "start": "Against QAT's own start"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        before = baselines[name]["validation"]
        for measure, colour in zip(("nll", "kl"), COLOURS.values(), strict=True):
            shares = [100 * recovery(before, one["validation"])[measure] for one in candidates]
            axes.plot(seconds, shares, "o-", color=colour, label=f"QAT, {measure.upper()}")
            if name == "rtn":
                share = 100 * recovery(before, baselines["gptq"]["validation"])[measure]
                axes.plot(baselines["gptq"]["seconds"], share, "s", color=colour, label=f"GPTQ, {measure.upper()}")
        for one, place in zip(candidates, zip(seconds, shares, strict=True), strict=True):
            weight = "bold" if one["steps"] == result["selected"]["steps"] else "normal"
            axes.annotate(one["steps"], place, (0, 9), textcoords="offset points", ha="center", weight=weight)
        axes.set(
            title=title, xlabel="Seconds to quantize and train", ylabel="Gap from float recovered, %", ymargin=0.15
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(
        f"{result['plan']['model']} on validation text, by training steps (selected in bold)", parse_math=False
    )
    figure.savefig(path, dpi=120)
