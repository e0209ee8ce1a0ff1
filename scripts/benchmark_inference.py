"""Time a checkpoint against its float original: python scripts/benchmark_inference.py MODEL FOLDER"""

import sys

import transformers

from hf_gptq_qat.artifacts.manifest import weight_bytes
from hf_gptq_qat.cli.output import print_table
from hf_gptq_qat.reports.speed import decode_rate, seconds_to_generate

PROMPT_TOKENS = 512


def measure(name: str) -> dict[str, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return {
        "Decode, tokens/s": decode_rate(model),
        f"Prefill of {PROMPT_TOKENS}, tokens/s": PROMPT_TOKENS / seconds_to_generate(model, PROMPT_TOKENS, 1),
        "Weights in memory, MB": weight_bytes(model) / 1e6,
    }


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    original, packed = map(measure, sys.argv[1:])
    rows = [
        [key, f"{original[key]:.1f}", f"{packed[key]:.1f}", f"{packed[key] / original[key]:.2f}x"] for key in packed
    ]
    print_table([["", "Float", "Quantized", "Ratio"], *rows])
