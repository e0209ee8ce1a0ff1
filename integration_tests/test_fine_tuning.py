"""The user's own training: `prepare_qat`, `Trainer`, torchao, and `convert`."""

import json

import pytest
import torch
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)
from torchao.quantization.qat import QATConfig
from transformers import AutoModelForCausalLM

from conftest import quantized, tiny_model, token_rows, trainer
from hf_gptq_qat import GptqQatConfig, convert, prepare_qat
from hf_gptq_qat.artifacts.export import objection
from hf_gptq_qat.model.layers import packed_layers
from hf_gptq_qat.model.torchao import dense_values, torchao_layers
from hf_gptq_qat.model.trainable import qat_layers

IDS = token_rows(4, 32, seed=5)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def take_steps(model, count, rate=1e-3):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate * 100)
    for _ in range(count):
        model.train()(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def reloaded(model, folder):
    model.save_pretrained(folder)
    again, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    return again


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "group_size"), [("qwen2", 32), ("qwen2", 64), ("gpt2", 64), ("llama", "tensor")])
def test_the_weights_seen_in_training_are_the_converted_ones(kind, group_size, dtype, tmp_path):
    model = take_steps(prepare_qat(tiny_model(kind, dtype), GptqQatConfig(group_size=group_size)), 2)
    layers = qat_layers(model)
    assert all(one.weight.dtype == torch.float32 and one.weight_quantizer.log_gain.any() for one in layers.values())
    seen = {name: layer.weight_quantizer(layer.matrix) for name, layer in layers.items()}
    for name, layer in packed_layers(reloaded(convert(model), tmp_path)).items():
        assert torch.equal(layer.packed.unpack().dequantize(), seen.pop(name))
        assert layer.bias is layers[name].bias is None or torch.equal(layer.bias, layers[name].bias)
    assert not seen and model.quantization_manifest["qat"]["steps"] == 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", [{}, {"bits": 8, "activation_bits": 8}], ids=["w4", "w8a8"])
def test_zero_steps_keep_the_codes_and_the_evaluation(saved_model, dtype, settings, tmp_path):
    start = quantized(saved_model(dtype=dtype), **settings)
    again = reloaded(convert(prepare_qat(reloaded(start, tmp_path))), tmp_path)
    torch.testing.assert_close(again.state_dict(), start.state_dict(), atol=0, rtol=0)
    assert again.quantization_manifest == start.quantization_manifest


def test_trained_weights_never_get_the_old_evaluation(llama, tmp_path):
    model = take_steps(prepare_qat(reloaded(quantized(llama), tmp_path)), 1)
    with pytest.raises(FileExistsError, match="call convert"):
        model.save_pretrained(tmp_path)
    reloaded(convert(model), tmp_path)
    manifest = json.loads((tmp_path / "quantization_manifest.json").read_text())
    assert (manifest["evaluation"], manifest["decision"]["verdict"]) == (None, "not evaluated")
    assert "NLL" not in (tmp_path / "README.md").read_text()


def test_convert_evaluates_against_a_reference_and_loses_nothing_on_bad_input(llama):
    model = take_steps(prepare_qat(AutoModelForCausalLM.from_pretrained(llama)), 5)
    with pytest.raises(ValueError, match="reference"):
        convert(model, eval_dataset=IDS)
    with pytest.raises(FileNotFoundError):
        convert(model, reference=llama, eval_dataset="missing.txt")
    with pytest.raises(TypeError, match="bits"):
        convert(model, bits=8)
    loss = model(IDS, labels=IDS).loss.item()
    manifest = convert(model, reference=llama, eval_dataset=IDS).quantization_manifest
    assert manifest["evaluation"]["quantized_nll"] == pytest.approx(loss, rel=1e-4)
    assert loss < manifest["evaluation"]["float_nll"]
    assert manifest["base_model"] == {"id": llama.name, "commit": None}


def test_input_scales_are_observed_frozen_and_applied(tmp_path):
    model = prepare_qat(tiny_model(), GptqQatConfig(activation_bits=8, observer_batches=2))
    with pytest.raises(RuntimeError, match="seen no data"):
        convert(model)
    trained = take_steps(model, 3)(IDS).logits
    again = reloaded(convert(model), tmp_path)
    assert again.quantization_manifest["qat"]["observer"]["frozen_after_batches"] == 2
    error = (again(IDS).logits - trained).abs().mean()
    for layer in packed_layers(again).values():
        layer.round_inputs(None)
    assert error < 0.2 * (again(IDS).logits - trained).abs().mean()


@pytest.mark.parametrize("start", ["float", "quantized"])
def test_a_resumed_trainer_ends_where_an_unbroken_one_does(llama, tmp_path, start):
    def run(**options):
        model = quantized(llama) if start == "quantized" else AutoModelForCausalLM.from_pretrained(llama)
        prepare_qat(model, GptqQatConfig(activation_bits=8, observer_batches=4))
        trainer(model, tmp_path, bf16=True, gradient_checkpointing=True, save_steps=3).train(**options)
        return convert(model)

    unbroken, resumed = run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    qat = reloaded(resumed, tmp_path / "out").quantization_manifest["qat"]
    assert (qat["steps"], qat["observer"]["frozen_after_batches"]) == (6, 4)
    rows = token_rows(8)
    assert resumed(rows, labels=rows).loss < 0.9 * tiny_model()(rows, labels=rows).loss


def test_saving_before_convert_warns(tmp_path):
    with pytest.warns(UserWarning, match="call convert first"):
        prepare_qat(tiny_model()).save_pretrained(tmp_path)


def test_misuse_is_refused(llama, tmp_path):
    for function in (prepare_qat, convert):
        with pytest.raises(TypeError, match="has loaded"):
            function(llama)
    with pytest.raises(ValueError, match="nothing to convert"):
        convert(tiny_model())
    with pytest.raises(ValueError, match="already been prepared"):
        prepare_qat(prepare_qat(tiny_model()))
    with pytest.raises(ValueError, match="group_size=64"):
        prepare_qat(quantized(llama), GptqQatConfig(group_size=32))
    with pytest.raises(ValueError, match="Conv1D"):
        prepare_qat(tiny_model("gpt2"), GptqQatConfig(activation_bits=8))
    with pytest.raises(ValueError, match="adapters"):
        trainer(quantized(llama), tmp_path)
    diverged = prepare_qat(tiny_model())
    diverged.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj holds NaN"):
        convert(diverged)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", ["prepare", "convert"])
@pytest.mark.parametrize(("kind", "granularity"), [(torch.int4, PerGroup(32)), (torch.int8, PerAxis(0))])
def test_torchao_models_are_packed_with_no_change_of_value(dtype, step, kind, granularity, tmp_path):
    model, config = tiny_model("qwen2", dtype), IntxWeightOnlyConfig(weight_dtype=kind, granularity=granularity)
    quantize_(model, QATConfig(config, step="prepare"))
    take_steps(model, 1)
    if step == "convert":
        quantize_(model, QATConfig(config, step="convert"))
    logits, values = model(IDS).logits, {name: dense_values(layer) for name, layer in torchao_layers(model).items()}
    again = reloaded(convert(model), tmp_path)
    assert "lm_head" in values and packed_layers(again).keys() == values.keys()
    assert all(torch.equal(layer.weight, values[name]) for name, layer in packed_layers(again).items())
    torch.testing.assert_close(again(IDS).logits, logits, atol=64 * torch.finfo(dtype).eps, rtol=0)


def test_a_torchao_embedding_keeps_its_rounded_values(tmp_path):
    model, config = tiny_model(), IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))
    quantize_(model, QATConfig(config, step="prepare"), lambda _, name: name.endswith(("embed_tokens", "up_proj")))
    logits = model(IDS).logits
    torch.testing.assert_close(reloaded(convert(model), tmp_path)(IDS).logits, logits, atol=1e-5, rtol=0)


def test_a_head_that_torchao_packed_is_on_the_card_and_stops_a_gptq_export(tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    quantize_(model, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32)))
    convert(model).save_pretrained(tmp_path)
    assert "| Float, and 4 bits |" in (tmp_path / "README.md").read_text()
    assert "head" in objection(model, "gptq")


def test_torchao_activations_are_refused():
    model = tiny_model()
    quantize_(model, QATConfig(Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), step="prepare"))
    with pytest.raises(ValueError, match="IntxWeightOnlyConfig"):
        convert(model)


def test_a_dataset_that_convert_will_not_read_is_pointed_out():
    with pytest.warns(UserWarning, match="pass eval_dataset"):
        convert(prepare_qat(tiny_model()), dataset=IDS)
