"""A dozen of the architectures in scripts/sweep_architectures.py, and what is particular to mixtures of experts."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from conftest import quantized, tiny_model, token_rows
from hf_gptq_qat import convert, prepare_qat
from hf_gptq_qat.model.layers import packed_layers
from scripts.sweep_architectures import PLUGIN_ONLY, REFUSED, SAME, round_trip

DENSE = ["falcon", "phi3", "gpt_bigcode"]
HYBRIDS = ["gemma2", "gemma3n_text", "qwen3_next", "lfm2", "mamba"]
MIXTURES = ["mixtral", "qwen2_moe", "deepseek_v3"]


@pytest.mark.parametrize(
    ("kind", "method", "outcome"),
    [
        *((kind, "gptq", SAME) for kind in DENSE + HYBRIDS + MIXTURES),
        *((kind, "qat", SAME) for kind in ("gemma3n_text", "qwen3_next")),
        ("gpt_oss", "gptq", PLUGIN_ONLY),
        ("llama4_text", "gptq", REFUSED),
    ],
)
def test_the_round_trip(tmp_path, kind, method, outcome):
    result = round_trip(kind, tmp_path, method=method, qat_steps=1, extra_samples=0)
    assert result.outcome == outcome, result.note
    assert outcome == REFUSED or int(result.packed.split()[1][:-1]) > 75


@pytest.fixture(scope="module")
def mixture(saved_model):
    return saved_model("qwen3_moe", num_experts=16, num_experts_per_tok=1, moe_intermediate_size=64)


def test_sixteen_experts_and_eight_tokens(mixture, tmp_path):
    model = quantized(mixture, dataset=token_rows(1, 8))
    experts = {name: one for name, one in model.quantization_manifest["layers"].items() if ".experts." in name}
    assert len(experts) == 2 * 16 * 3 and experts.keys() <= packed_layers(model).keys()
    assert all(one["fallbacks"] and one["symmetric"] for one in experts.values())
    assert sum(one.get("tokens", 0) for name, one in experts.items() if name.endswith("down_proj")) == 2 * 8
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.gate.weight"].is_floating_point()
    assert (tmp_path / "model.safetensors").stat().st_size < (mixture / "model.safetensors").stat().st_size / 4


def test_each_expert_gains_from_its_own_tokens(saved_model):
    folder = saved_model("mixtral", num_local_experts=4)
    data = {"dataset": token_rows(128, 64), "eval_dataset": token_rows(32, 64, seed=1), "ignore": ["self_attn"]}
    gptq, rtn = (quantized(folder, method=method, **data).quantization_manifest for method in ("gptq", "rtn"))
    assert gptq["evaluation"]["kl"] < 0.9 * rtn["evaluation"]["kl"]


def test_a_mixture_trains_and_dequantizes_to_its_own_layout(mixture, tmp_path):
    model, ids = quantized(mixture), token_rows(2)
    expected = model(ids).logits
    prepare_qat(model)(ids, labels=ids).loss.backward()
    assert any(one.grad is not None for one in model.model.layers[0].mlp.experts.parameters())
    convert(model).dequantize().save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, expected, atol=1e-4, rtol=0)


def test_tensors_that_the_class_does_not_load_are_reported(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | {"mtp.head.weight": torch.ones(2, 2)})
    with pytest.warns(UserWarning, match="mtp.head.weight"):
        assert quantized(tmp_path).quantization_manifest["unloaded_tensors"] == ["mtp.head.weight"]


def test_a_lone_ignored_projection_warns_of_runtimes_that_fuse(llama):
    with pytest.warns(UserWarning, match="fuses .*q_proj.* with .*k_proj"):
        model = quantized(llama, ignore=["k_proj"])
    assert "model.layers.1.self_attn.k_proj" in model.config.quantization_config.to_dict()["ignore"]


def test_a_source_in_a_method_that_transformers_does_not_know_is_refused(tmp_path):
    model = tiny_model()
    model.config.quantization_config = {"quant_method": "something new"}
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already quantized"):
        quantized(tmp_path)
