"""Each export is read back by code that is not ours, or straight from its format's definition."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from conftest import quantized, token_rows
from hf_gptq_qat.model.layers import packed_layers

IDS = token_rows(2, 20, seed=5)


def exported(run, source, kind, out="new", **settings):
    model = quantized(source, method="rtn", **settings)
    model.save_pretrained("out")
    status, _, error = run("export", "out", out, "--format", kind)
    assert status == 0, error
    return model


def test_dense_is_a_plain_model_with_the_same_values(run, llama):
    model = exported(run, llama, "dense")
    dense = AutoModelForCausalLM.from_pretrained("new")
    assert not hasattr(dense.config, "quantization_config") and AutoTokenizer.from_pretrained("new")("a")
    for name, layer in packed_layers(model).items():
        assert torch.equal(dense.get_submodule(name).weight, layer.values())
    assert run("export", "out", "new", "--format", "dense")[0] == 1  # it never overwrites


@pytest.mark.parametrize(
    ("kind", "settings", "stored"),
    [
        ("llama", {}, "Q4_1"),
        ("llama", {"symmetric": True, "group_size": -1, "ignore": ["k_proj"]}, "Q4_0"),
        ("qwen2", {"symmetric": True, "bits": 8, "group_size": 32}, "Q8_0"),
        ("qwen3", {"group_size": 128}, "Q4_1"),
    ],
)
def test_transformers_reads_the_gguf_as_the_same_model(run, saved_model, kind, settings, stored):
    source = saved_model(kind, tie_word_embeddings=kind == "llama", head_dim=128 if kind == "qwen3" else 32)
    model = exported(run, source, "gguf", "new.gguf", **settings)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("new.gguf").tensors}
    assert kinds["blk.1.attn_q.weight"] == stored
    read = AutoModelForCausalLM.from_pretrained(".", gguf_file="new.gguf", dtype=torch.float32)
    torch.testing.assert_close(read(IDS).logits, model(IDS).logits, rtol=0, atol=0.02)


def test_gguf_keeps_every_code(run, saved_model):
    model = exported(run, saved_model("llama", dtype=torch.bfloat16), "gguf", symmetric=True)
    tensor = next(one for one in gguf.GGUFReader("new/model.gguf").tensors if one.name == "blk.0.ffn_up.weight")
    values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
    assert torch.equal(values, model.model.layers[0].mlp.up_proj.values())


@pytest.mark.parametrize("settings", [{}, {"bits": 8, "group_size": 128}, {"group_size": "tensor", "blocks": [0]}])
def test_the_gptq_layout_needs_no_zero_point_of_minus_one(run, saved_model, tmp_path, settings):
    source = AutoModelForCausalLM.from_pretrained(saved_model("qwen2", dtype=torch.bfloat16))
    source.model.layers[0].mlp.up_proj.weight.data.abs_()
    source.save_pretrained("float")
    model = exported(run, "float", "gptq", **settings)
    assert (model.model.layers[0].mlp.up_proj.packed.unpack().grid.zero == 0).all()
    tensors, config = load_file("new/model.safetensors"), json.loads(Path("new/config.json").read_text())
    bits = config["quantization_config"]["bits"]

    def fields(words):
        return ((words[..., None] >> torch.arange(0, 32, bits)) & (2**bits - 1)).flatten(-2)

    for name, layer in packed_layers(model).items():
        codes, zeros, group = (
            fields(tensors[f"{name}.qweight"].T).T,
            tensors[f"{name}.qzeros"],
            tensors[f"{name}.g_idx"],
        )
        # Readers add the 1 to each field, with or without a mask, or to the whole word.
        whole = fields(zeros.long() + sum(1 << shift for shift in range(0, 32, bits)))
        assert torch.equal(whole, fields(zeros) + 1)
        assert torch.equal(((codes - whole[group]) * tensors[f"{name}.scales"].float()[group]).T, layer.values())
        assert layer.bias is None or torch.equal(tensors[f"{name}.bias"], layer.bias)


@pytest.mark.parametrize(
    ("kind", "sizes", "settings", "target", "reason"),
    [
        ("llama", {}, {"group_size": 16}, "gguf", "groups of 16"),
        ("llama", {}, {"bits": 8}, "gguf", "symmetric"),
        ("gpt2", {}, {}, "gguf", "gpt2"),
        ("llama", {"hidden_act": "gelu"}, {}, "gguf", "gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "gguf", "dynamic"),
        ("llama", {"hidden_size": 72}, {}, "gptq", "multiples of 32"),
        ("llama", {}, {"activation_bits": 8}, "dense", "activations"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(run, saved_model, kind, sizes, settings, target, reason):
    quantized(saved_model(kind, **sizes), method="rtn", **settings).save_pretrained("out")
    status, _, error = run("export", "out", "new", "--format", target)
    assert status == 1 and reason in error and not Path("new").exists()
