"""Quantize with us and with peers on the same tokens, one after another, and tabulate and plot quality against time.

python -m scripts.benchmark_quantization MODEL CALIBRATION_TEXT TEST_TEXT
"""

import argparse
import json
import subprocess
import sys
import venv
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from scripts import tools

RUNS = {
    "gptq": ("ours", {}),
    "gptq-32-rows": ("ours", {"num_samples": 32}),
    "gptq-self-sampled": ("ours", {"dataset": None}),
    "gptq-32-rows-head-8": ("ours", {"num_samples": 32, "head_bits": 8}),
    "gptq-32-rows-head-4": ("ours", {"num_samples": 32, "head_bits": 4}),
    "gptq-within-1.6GB": ("ours", {"limit": "1.6GB"}),
    "qat": ("ours", {"method": "qat"}),
    "rtn": ("ours", {"method": "rtn"}),
    "llm-compressor": ("llmcompressor", {}),
    "GPTQModel": ("gptqmodel", {}),
}
PEERS = {"llmcompressor": "llmcompressor==0.15.*", "gptqmodel": "gptqmodel==7.6.*"}


def python_for(tool, environments):
    """The peers' pins conflict, so each has an environment of its own."""
    if tool not in PEERS:
        return sys.executable
    python = environments / tool / "bin" / "python"
    if not python.exists():
        venv.create(environments / tool, with_pip=True)
        for packages in (["torch==2.13.0"], [PEERS[tool], "datasets"]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def plot(results, title, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        place = result["seconds"], result["kl"]
        axes.plot(*place, "o", color="#d55e00" if RUNS[name][0] in PEERS else "#0072b2")
        axes.annotate(name, place, (6, -3), textcoords="offset points", fontsize=9)
    axes.margins(x=0.15, y=0.1)
    axes.set(title=title, xlabel="Seconds", ylabel="KL from float, nats", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--out", type=Path, default=Path("out/benchmark"))
    parser.add_argument("--environments", type=Path, default=Path("out/environments"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    tokenizer, tokens = AutoTokenizer.from_pretrained(given.model), given.out / "tokens.pt"
    calibration, others = tools.windows(tokenizer, given.calibration.read_text("utf-8"), 128)
    test = tools.windows(tokenizer, given.test.read_text("utf-8"), 16)[0]
    torch.save({"calibration": calibration, "evaluation": others[:: len(others) // 8][:8], "test": test}, tokens)

    print("| Run | KL | Seconds | Peak GB |\n|---|---|---|---|")
    results = {}
    for name in given.runs:
        (tool, settings), out = RUNS[name], given.out / name
        command = [python_for(tool, given.environments), tools.__file__, tool, json.dumps(settings), given.model]
        with open(f"{out}.log", "w") as log:
            subprocess.run([*command, tokens, out], stdout=log, stderr=log, check=True)
        results[name] = result = json.loads(Path(f"{out}.json").read_text())
        print(f"| {name} | {result['kl']:.4f} | {result['seconds']:.0f} | {result['peak_gb']:.2f} |", flush=True)
    plot(results, Path(given.model).name, given.out / "quality-against-time.png")


if __name__ == "__main__":
    main()
