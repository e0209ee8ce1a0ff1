"""Time a default run on saved token ids: python scripts/benchmark_quantization.py MODEL OUT [CALIBRATION.pt TEST.pt]

The time runs from `from_pretrained` to its return, so it covers loading, any sampling, and evaluation.
"""

import json
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from hf_gptq_qat import GptqQatConfig

if __name__ == "__main__":
    name, out, *files = sys.argv[1:]
    dataset, eval_dataset = [torch.load(file) for file in files] or (None, None)
    started = time.perf_counter()
    config = GptqQatConfig(dataset=dataset, eval_dataset=eval_dataset)
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    seconds = time.perf_counter() - started
    model.save_pretrained(out)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts it in kB
    figures = {key: model.quantization_manifest[key] for key in ("data", "evaluation")}
    print(json.dumps({"seconds": round(seconds, 1), "peak_gb": round(peak_gb, 2), **figures}))
