"""Time a checkpoint against its float original, and against llama.cpp's Q4_0 through llama-cpp-python."""

import argparse
import ctypes
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from hf_gptq_qat import evaluate
from hf_gptq_qat.artifacts.export import export
from hf_gptq_qat.cli.output import print_table
from hf_gptq_qat.reports.speed import compile_decoding, decode_rate, seconds_to_generate

PROMPT = 512
FIRST_TOKEN = """
import sys, time, torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM
started = time.perf_counter()
if sys.argv[2] == "ours":
    import hf_gptq_qat
imported = time.perf_counter()
AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(torch.arange(10, 18)[None], max_new_tokens=1)
print(imported - started, time.perf_counter() - imported)
"""


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(name, kind, given):
    starts = [
        subprocess.run([sys.executable, "-c", FIRST_TOKEN, name, kind], capture_output=True, check=True).stdout.split()
        for _ in range(2)
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    figures = {
        f"Decode at batch {size}, tokens/s": decode_rate(model, 32 if size == 1 else 12, size) for size in given.batches
    }
    figures[f"Prefill of {PROMPT}, tokens/s"] = PROMPT / seconds_to_generate(model, PROMPT, 1, repeats=2)
    figures["Import of the plugin, s"], figures["Load to first token, s"] = map(float, starts[-1])
    figures["Evaluate 1,024 tokens, s"] = timed(lambda: evaluate(model, torch.arange(10, 1034).view(2, -1)))
    with tempfile.TemporaryDirectory() as folder:
        figures["Save, s"] = timed(lambda: model.save_pretrained(folder))
        figures["File, MB"] = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 1e6
    if given.compile and kind == "ours":
        figures["Decode compiled, tokens/s"] = decode_rate(compile_decoding(model))
    return figures


def measure_llama_cpp(folder):
    import llama_cpp

    with tempfile.TemporaryDirectory() as scratch:
        model, ours, theirs = (
            transformers.AutoModelForCausalLM.from_pretrained(folder),
            *map(Path(scratch).joinpath, "ab"),
        )
        print(f"Export to GGUF: {timed(lambda: export(model, ours, 'gguf')):.1f} s")
        settings = llama_cpp.llama_model_quantize_default_params()  # only its speed is of interest
        settings.ftype, settings.allow_requantize = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
        assert not llama_cpp.llama_model_quantize(bytes(ours / "model.gguf"), bytes(theirs), ctypes.byref(settings))
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        runtime = llama_cpp.Llama(str(theirs), n_ctx=1024, verbose=False, **threads)

        def rate(steps):
            times = [timed(lambda: [runtime.reset(), *map(runtime.eval, steps)]) for _ in range(3)]
            return sum(map(len, steps)) / min(times)

        return {
            "Decode at batch 1, tokens/s": rate([[token] for token in range(10, 42)]),
            f"Prefill of {PROMPT}, tokens/s": rate([list(range(10, 10 + PROMPT))]),
            "File, MB": theirs.stat().st_size / 1e6,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 2, 8, 32])
    parser.add_argument("--compile", action="store_true", help="it takes minutes, and a C++ compiler")
    parser.add_argument("--llama-cpp", action="store_true")
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    columns = {"Float": measure(given.model, "float", given)}
    if given.llama_cpp:
        columns["llama.cpp Q4_0"] = measure_llama_cpp(given.folder)
    columns["Quantized"] = measure(given.folder, "ours", given)
    rows = [
        [key, *(f"{one[key]:.2f}" if key in one else "" for one in columns.values())] for key in columns["Quantized"]
    ]
    print_table([["", *columns], *rows])
