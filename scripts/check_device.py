"""Check every kernel on a device, and time each stage there, on random models of real shapes. It needs no network.

python -m scripts.check_device --device cuda
"""

import argparse
import gc
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_gptq_qat import GptqQatConfig, kernels
from hf_gptq_qat.artifacts.manifest import fingerprint
from hf_gptq_qat.core.solver import round_columns
from hf_gptq_qat.data.sampling import sample_rows
from hf_gptq_qat.evaluation import inference
from hf_gptq_qat.model.footprint import weight_bytes
from hf_gptq_qat.model.mixtures import find_experts
from hf_gptq_qat.reports.speed import compile_decoding, decode_rate, seconds_to_generate

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
SHAPES = {
    "small-mixture": ("qwen3_moe", (512, 1024, 4, 8, 2), EXPERTS | {"vocab_size": 4096, "head_dim": 64}),
    "Qwen2.5-0.5B": ("qwen2", (896, 4864, 24, 14, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "Llama-7B": ("llama", (4096, 11008, 32, 32, 32), {"vocab_size": 32000}),
}


def random_model(name, device):
    kind, sizes, more = SHAPES[name]
    config = AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **more)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@contextmanager
def timed(label, device):
    """The block may add notes."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    started, notes = time.perf_counter(), []
    yield notes
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        notes.append(f"peak {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")
    print(", ".join([f"  {label}: {time.perf_counter() - started:.1f} s", *notes]), flush=True)


def speed(label, model):
    rates = {f"batch {size}": decode_rate(model, batch=size) for size in (1, 8, 32)}
    rates["prefill"] = 512 / seconds_to_generate(model, 512, 1)
    if model.device.type == "cuda" and not find_experts(model):
        rates["CUDA graphs"] = decode_rate(compile_decoding(model), 128)
        torch.compiler.reset()
    print(f"  {label}, tokens/s: {', '.join(f'{key} {rate:.0f}' for key, rate in rates.items())}", flush=True)


def check(name, folder, device, rows, length):
    print(name, flush=True)
    model, source, out = random_model(name, device), folder / "float", folder / "packed"
    model.save_pretrained(source)
    ids, size = torch.randint(model.config.vocab_size, (rows + 8, length)), weight_bytes(model)
    with timed("sampling", device), inference(model):
        sample_rows(model, None, rows, length, 0, "calibration")
    speed("bfloat16", model)
    del model

    def quantize(label, placement=None, **settings):
        config = GptqQatConfig(dataset=ids[8:], eval_dataset=ids[:8], max_length=length, **settings)
        with timed(label, device) as notes:
            options = placement or {"device_map": device}
            model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, **options)
            figures = model.quantization_manifest["evaluation"]
            notes.append(f"KL {figures['kl']:.4f}")
        assert "reference" not in figures["kernels"], "a slow kernel ran"
        return model

    model = quantize("GPTQ", head_bits=4)
    with timed("saving", device):
        model.save_pretrained(out)
    del model
    with timed("loading", device):
        model = AutoModelForCausalLM.from_pretrained(out, device_map=device)
    speed("INT4", model)
    codes = fingerprint(model)
    del model
    memory = {"cpu": 4 * size} | {"cpu" if device.type == "cpu" else device.index or 0: size // 2}
    placement = {"device_map": "sequential", "max_memory": memory, "offload_folder": folder / "offload"}
    assert fingerprint(quantize("GPTQ, streamed", placement, head_bits=4)) == codes, "streaming changed the codes"
    if size < 2e9:
        trained = quantize("QAT", method="qat", extra_samples=0).quantization_manifest["qat"]["candidates"][1]
        print(f"  a training step: {trained['median_step_seconds']:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--length", type=int, default=512)
    given = parser.parse_args()
    warnings.filterwarnings("error", ".* is not used on ")  # a back end that fails its trial
    torch.manual_seed(0)
    assert kernels.column_rounder(given.device) is not round_columns, "this device has no fast column loop"
    for name in given.shapes:
        with tempfile.TemporaryDirectory() as folder:
            check(name, Path(folder), given.device, given.rows, given.length)
