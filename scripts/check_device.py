"""Check every kernel on a device, and time each stage there, on random models of real shapes. It needs no network.

python -m scripts.check_device --device cuda
"""

import argparse
import tempfile
import time
import warnings

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_gptq_qat import GptqQatConfig, kernels
from hf_gptq_qat.core.solver import round_columns
from hf_gptq_qat.reports.speed import compile_decoding, decode_rate, seconds_to_generate

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
SHAPES = {
    "small-mixture": ("qwen3_moe", (512, 1024, 4, 8, 2), EXPERTS | {"vocab_size": 4096, "head_dim": 64}),
    "Qwen2.5-0.5B": ("qwen2", (896, 4864, 24, 14, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "Llama-7B": ("llama", (4096, 11008, 32, 32, 32), {"vocab_size": 32000}),
}


def check(name, folder, given):
    kind, sizes, more = SHAPES[name]
    config, device = AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **more), given.device
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    ids = torch.randint(config.vocab_size, (given.rows + 2, given.length))

    def quantize(label, placement=None, rows=given.rows, **settings):
        text = {"dataset": ids[2 : 2 + rows], "eval_dataset": ids[:2], "max_length": given.length}
        options = {"quantization_config": GptqQatConfig(**text, **settings), **(placement or {"device_map": device})}
        started = time.perf_counter()
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        figures = model.quantization_manifest["evaluation"]
        print(f"{name}, {label}: {time.perf_counter() - started:.1f} s, KL {figures['kl']:.4f}, {figures['kernels']}")
        assert "reference" not in figures["kernels"], "a slow kernel ran"
        return model

    def speed(label, model):
        rates = {f"batch {size}": decode_rate(model, batch=size) for size in (1, 8, 32)}
        rates["prefill"] = 512 / seconds_to_generate(model, 512, 1)
        if device.type == "cuda" and "num_experts" not in more:
            rates["CUDA graphs"] = decode_rate(compile_decoding(model), 128)
        print(f"{name}, {label}, tokens/s: {', '.join(f'{key} {rate:.0f}' for key, rate in rates.items())}", flush=True)

    speed("bfloat16", model)
    size = sum(parameter.nbytes for parameter in model.parameters())
    del model
    speed("INT4", quantize("GPTQ", head_bits=4))
    memory = {"cpu": 4 * size} | {"cpu" if device.type == "cpu" else device.index or 0: size}
    quantize("streamed", {"device_map": "sequential", "max_memory": memory, "offload_folder": folder}, rows=4)
    if size < 2e9:
        trained = quantize("QAT", rows=8, method="qat", qat_steps=3).quantization_manifest["qat"]["candidates"][1]
        print(f"{name}, a training step: {trained['median_step_seconds']:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    given = parser.parse_args()
    warnings.filterwarnings("error", ".* is not used on ")  # a back end that fails its trial
    torch.manual_seed(0)
    assert kernels.column_rounder(given.device) is not round_columns, "this device has no fast column loop"
    for name in given.shapes:
        with tempfile.TemporaryDirectory() as folder:
            check(name, folder, given)
