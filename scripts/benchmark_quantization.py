"""Time a run with default settings, on saved token ids or on self-sampled text.

The time runs from `from_pretrained` to its return, so it covers loading, any sampling, and evaluation.
"""

import argparse
import json
import resource
import time

import torch
from transformers import AutoModelForCausalLM

from hf_gptq_qat import GptqQatConfig

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("calibration", nargs="?", type=torch.load, help="a 2-D tensor of token ids, saved by torch")
    parser.add_argument("test", nargs="?", type=torch.load, help="another")
    parser.add_argument("--method", default="gptq")
    given = parser.parse_args()
    started = time.perf_counter()
    config = GptqQatConfig(method=given.method, dataset=given.calibration, eval_dataset=given.test)
    model = AutoModelForCausalLM.from_pretrained(given.model, quantization_config=config)
    seconds = time.perf_counter() - started
    model.save_pretrained(given.out)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts it in kB
    figures = {key: model.quantization_manifest.get(key) for key in ("data", "evaluation", "qat")}
    print(json.dumps({"seconds": round(seconds, 1), "peak_gb": round(peak_gb, 2), **figures}))
