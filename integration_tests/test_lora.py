"""PEFT's LoRA on packed layers, and back to INT4."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from conftest import quantized, token_rows, trainer
from hf_gptq_qat import convert
from hf_gptq_qat.model.layers import packed_layers

ROWS = token_rows(8)  # those that `trainer` teaches
TEXT = {"dataset": token_rows(32, seed=3), "eval_dataset": ROWS}


def loss(model):
    return model.eval()(ROWS, labels=ROWS).loss.item()


@pytest.mark.parametrize("route", ["peft model", "merge_and_unload", "add_adapter"])
@pytest.mark.parametrize(("kind", "targets"), [("llama", ["v_proj", "down_proj"]), ("gpt2", ["c_proj"])])
def test_a_trained_adapter_merges_back_to_int4(saved_model, tmp_path, kind, targets, route):
    model = quantized(saved_model(kind))
    untuned, before = loss(model), copy.deepcopy(packed_layers(model))
    config = LoraConfig(target_modules=targets, lora_alpha=32, fan_in_fan_out=kind == "gpt2")
    tuned = (model.add_adapter(config) or model) if route == "add_adapter" else get_peft_model(model, config)
    trainer(tuned, tmp_path / "run", gradient_checkpointing=True).train()
    adapted = loss(tuned)
    assert adapted < untuned - 0.2

    if route == "merge_and_unload":
        tuned = tuned.merge_and_unload()
        assert loss(tuned) == pytest.approx(adapted, rel=1e-4)
        with pytest.raises(ValueError, match="convert"):
            tuned.save_pretrained(tmp_path / "out")
    convert(tuned, **TEXT).save_pretrained(tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    figures = merged.quantization_manifest["evaluation"]
    assert (figures["float_nll"], figures["quantized_nll"]) == pytest.approx((adapted, loss(merged)), rel=1e-4)
    assert loss(merged) - adapted < 0.2 * (untuned - adapted)
    for name, layer in before.items():
        same = torch.equal(merged.get_submodule(name).weight_packed, layer.weight_packed)
        assert same != name.endswith(tuple(targets)), name


def test_an_adapter_is_saved_alone_and_loads_onto_the_checkpoint(llama, tmp_path):
    quantized(llama).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tuned = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert loss(again) == loss(tuned)
    with pytest.raises(ValueError, match="adapters"):
        base.save_pretrained(tmp_path / "base")
    with pytest.raises(FileNotFoundError):
        convert(tuned, dataset="missing.txt")
    assert loss(again) == loss(tuned) and any("lora" in name for name in tuned.state_dict())


def test_an_adapter_on_some_experts_merges_and_one_on_a_packed_head_is_refused(saved_model):
    folder = saved_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    text = {"dataset": token_rows(16), "eval_dataset": token_rows(4, seed=1)}

    def adapted(target):
        model = quantized(folder, method="rtn", head_bits=4)
        return get_peft_model(model, LoraConfig(target_modules=target, init_lora_weights=False))

    merged = convert(adapted(r".*experts\.1\.down_proj"), **text)
    assert merged.quantization_manifest["evaluation"]["kl"] < 0.01
    assert merged.lm_head.weight_packed is merged.model.embed_tokens.weight_packed
    with pytest.raises(ValueError, match="packed embedding or head"):
        convert(adapted("lm_head"), **text)
