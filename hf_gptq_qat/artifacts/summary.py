"""An evaluation as rows of text, for the model card and the terminal."""

from typing import Any

from hf_gptq_qat.data.splits import SELF_SAMPLED


def quality_rows(figures: dict[str, Any], size: dict[str, int] | None) -> list[list[str]]:
    """A header, then one row a measure. The float column is blank where there was no reference."""

    def cell(key: str, style: str) -> str:
        if key not in figures:
            return ""
        interval = figures.get(f"{key}_interval")
        return f"{figures[key]:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")

    rows = [
        ["NLL", cell("float_nll", ".4f"), cell("quantized_nll", ".4f")],
        ["Perplexity", cell("float_perplexity", ".2f"), cell("quantized_perplexity", ".2f")],
        ["NLL ratio", "", cell("nll_ratio", ".3f")],
        ["KL from float", "", cell("kl", ".4f")],
        ["Relative squared error", "", cell("relative_error", ".5f")],
        ["Top-1 agreement", "", cell("top1_agreement", ".1%")],
    ]
    if size is not None:
        share = size["quantized_bytes"] / size["float_bytes"]
        rows.insert(0, ["Size", megabytes(size["float_bytes"]), f"{megabytes(size['quantized_bytes'])} ({share:.0%})"])
    return [["", "Float", "Quantized"], *(row for row in rows if row[2])]


def measured_on(figures: dict[str, Any]) -> str:
    texts = {
        SELF_SAMPLED: "self-sampled text (written by the model itself, so not comparable with benchmarks)",
        "held out from dataset": "text held out from the calibration data",
    }
    text = texts.get(figures["text"], "the given evaluation text")
    soft = " With no labels, the NLL is of the float model's own predictions." if figures.get("unlabelled") else ""
    return f"Measured on {figures['tokens']:,} {unit(figures)} of {text}.{soft}"


def unit(figures: dict[str, Any]) -> str:
    return "rows" if figures["tokens"] == figures.get("rows") else "tokens"


def verdict(decision: dict[str, Any]) -> str:
    return f"{decision['verdict'].upper()}: {decision['reason']}."


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
