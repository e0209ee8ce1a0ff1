"""Plots, drawn without pyplot so that no display or global state is involved."""

from pathlib import Path
from typing import Any

from hf_gptq_qat.reports.compare import group_label

COLOURS = {"rtn": "#d55e00", "gptq": "#0072b2"}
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
            axes.bar_label(bars, fmt="%.3g", fontsize=7)
        if key != "kl":
            axes.axhline(original[key] * unit, color="0.3", linestyle="--", linewidth=1, label="float")
        axes.set_xticks(range(len(rows)), [group_label(row["group_size"]) for row in rows])
        axes.set(title=label, xlabel="Group size")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"{title}: {comparison['tokens']:,} test tokens ({comparison['text']})", parse_math=False)
    figure.savefig(path, dpi=120)
