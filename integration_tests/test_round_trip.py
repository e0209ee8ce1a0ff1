"""Quantize, save and load again, with the plugin and without."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from torchao.quantization.qat import QATConfig
from transformers import AutoModelForCausalLM, pipeline

from conftest import quantized, token_rows
from hf_gptq_qat import convert, evaluate
from hf_gptq_qat.kernels import cpu_attention
from hf_gptq_qat.model.layers import packed_layers

IDS = token_rows(2, 20, seed=5)
BF16 = {"dtype": torch.bfloat16}
CASES = {
    "llama": ("llama", {}, {}),
    "bf16": ("llama", BF16, {}),
    "fp16": ("llama", {"dtype": torch.float16}, {"group_size": 32, "symmetric": True}),
    "untied": ("llama", {"tie_word_embeddings": False}, {"method": "rtn", "act_order": False}),
    "8 bits": ("llama", BF16, {"bits": 8, "group_size": 32}),
    "rows": ("llama", {"intermediate_size": 101}, {"group_size": -1}),
    "tensor": ("llama", {}, {"group_size": "tensor"}),
    "tensor, symmetric": ("llama", {}, {"group_size": "tensor", "symmetric": True, "bits": 8}),
    "mixed groups": ("llama", {"hidden_size": 72, "intermediate_size": 200}, {}),
    "some layers": ("llama", {}, {"blocks": [1], "ignore": ["k_proj"]}),
    "qat": ("llama", BF16, {"method": "qat", "qat_steps": 2}),
    "w4a8": ("qwen2", {}, {"method": "qat", "qat_steps": 2, "activation_bits": 8}),
    "w8a8": ("llama", BF16, {"method": "rtn", "bits": 8, "group_size": "tensor", "activation_bits": 8}),
    "torchao": ("llama", BF16, {}),
    "qwen2": ("qwen2", BF16, {}),
    "gpt_neox": ("gpt_neox", {}, {}),
    "gpt2": ("gpt2", {}, {}),
    "gpt2, rows": ("gpt2", {}, {"group_size": -1}),
    "gpt2, tensor": ("gpt2", {}, {"group_size": "tensor"}),
    "gpt2, 8 bits": ("gpt2", BF16, {"bits": 8, "group_size": 32}),
    "gpt2, some layers": ("gpt2", {}, {"symmetric": True, "blocks": [0], "ignore": ["c_fc"]}),
}


def through_torchao(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    quantize_(model, QATConfig(IntxWeightOnlyConfig(torch.int4, PerGroup(32)), step="prepare"))
    return convert(model)


@pytest.fixture(scope="module")
def checkpoints(saved_model, tmp_path_factory):
    made = {}
    for case, (kind, sizes, settings) in CASES.items():
        source, folder = saved_model(kind, **sizes), tmp_path_factory.mktemp("quantized")
        model = through_torchao(source) if case == "torchao" else quantized(source, **settings)
        model.save_pretrained(folder, max_shard_size="200KB")
        made[case] = model, folder
    return made


@pytest.fixture(scope="module")
def read_by_stock(checkpoints, tmp_path_factory):
    pytest.importorskip("compressed_tensors")
    ids_file = tmp_path_factory.mktemp("ids") / "ids.pt"
    torch.save(IDS, ids_file)
    folders = [folder for _, folder in checkpoints.values()]
    subprocess.run([sys.executable, Path(__file__).with_name("stock_reader.py"), ids_file, *folders], check=True)


def assert_same_logits(left, right):
    torch.testing.assert_close(left, right, atol=32 * torch.finfo(left.dtype).eps * right.abs().max().item(), rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_plugin_reloads_the_same_packed_model(checkpoints, case, tmp_path):
    model, folder = checkpoints[case]
    reloaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert packed_layers(reloaded).keys() == model.quantization_manifest["layers"].keys()
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(reloaded(IDS).logits, model(IDS).logits)
    tied = reloaded.get_output_embeddings().weight is reloaded.get_input_embeddings().weight
    assert tied == model.config.tie_word_embeddings

    reloaded.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert again.quantization_manifest == model.quantization_manifest


@pytest.mark.parametrize("case", CASES)
def test_stock_transformers_loads_the_same_model(checkpoints, read_by_stock, case):
    model, folder = checkpoints[case]
    stock = torch.load(folder / "stock.pt")
    if case.startswith("gpt2") and "refusal" in stock and Version(transformers.__version__) < Version("5.23"):
        assert "transformers 5.23 or later" in stock["refusal"]
        return
    for name, layer in packed_layers(model).items():
        assert torch.equal(stock["weights"][f"{name}.weight"], layer.weight), name
    if case == "w4a8":  # a last bit can move an input to the next code, so only most logits agree that closely
        assert (stock["logits"] - model(IDS).logits).abs().median() < 1e-5
    else:
        assert_same_logits(stock["logits"], model(IDS).logits)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0-activations", "0.2.0-experts", "0.2.0-tables"])
def test_a_checkpoint_of_an_earlier_release_still_loads_and_saves(release, tmp_path):
    folder = Path(__file__).with_name("released") / release
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path)
    figures = json.loads((folder / "quantization_manifest.json").read_text())["evaluation"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path).quantization_manifest["evaluation"] == figures
    rows = token_rows(4, seed=1)
    assert model(rows, labels=rows).loss.item() == pytest.approx(figures["quantized_nll"], rel=1e-5)


@pytest.mark.parametrize("case", ["llama", "gpt2"])
def test_generate_pipeline_and_dequantize(checkpoints, case, tmp_path):
    folder, greedy = checkpoints[case][1], {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    text = pipeline("text-generation", str(folder), device="cpu")
    model = text.model
    assert len(text("hello", return_tensors=True, **greedy)[0]["generated_token_ids"]) >= 11
    written, logits = model.generate(IDS, **greedy), model(IDS).logits
    assert all("hf_gptq_qat.kernels.cpu_decode" in layer.kernels_run for layer in packed_layers(model).values())

    model.dequantize().save_pretrained(tmp_path)
    dense = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not packed_layers(model) and not hasattr(dense.config, "quantization_config")
    assert_same_logits(dense(IDS).logits, logits)
    assert torch.equal(dense.generate(IDS, **greedy), written)


@torch.no_grad()
def test_only_our_own_models_get_the_fused_attention(saved_model, monkeypatch):
    folder, ids, asked = saved_model(dtype=torch.bfloat16), token_rows(2, 100), []
    model, original = quantized(folder, method="rtn"), AutoModelForCausalLM.from_pretrained(folder)
    is_plain = cpu_attention._is_plain
    monkeypatch.setattr(cpu_attention, "_is_plain", lambda *parts: asked.append(parts) or is_plain(*parts))
    original(ids)
    assert not asked
    fused = model(ids).logits
    assert len(asked) == 2
    model.set_attn_implementation("eager")
    torch.testing.assert_close(fused, model(ids).logits, atol=0.05, rtol=0.02)
    model.set_attn_implementation("sdpa")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert evaluate(model, ids, original)["kl"] < 0.05


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it stands in for an older x86 CPU")
def test_a_cpu_with_no_bfloat16_instructions_quantizes(saved_model, tmp_path):
    older = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    folder = saved_model(dtype=torch.bfloat16)
    code = f"from conftest import *; print(quantized({str(folder)!r}).quantization_manifest['evaluation']['kl'])"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | older, cwd=Path(__file__).parents[1], capture_output=True
    )
    assert done.returncode == 0 and b"is not used" not in done.stderr, done.stderr
    assert float(done.stdout) == pytest.approx(quantized(folder).quantization_manifest["evaluation"]["kl"], rel=0.2)
