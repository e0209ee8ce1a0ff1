import pytest
import torch

from conftest import quantized, text_lines, tiny_model, token_rows
from hf_gptq_qat import QualityGateWarning
from hf_gptq_qat.stages import gptq


def kl(model):
    return model.quantization_manifest["evaluation"]["kl"]


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_gptq_beats_rounding_and_the_float_stream_helps(saved_model, monkeypatch, kind):
    folder, data = saved_model(kind), {"dataset": token_rows(128, 64), "eval_dataset": token_rows(32, 64, seed=1)}
    both_streams = kl(quantized(folder, **data))
    monkeypatch.setattr(gptq, "CORRECTION", 0)
    assert both_streams < kl(quantized(folder, **data)) < kl(quantized(folder, method="rtn", **data))


def test_a_run_is_repeatable_and_leaves_the_process_as_it_was(llama):
    def state():
        return torch.backends.mkldnn.matmul.fp32_precision, torch.is_grad_enabled(), torch.get_rng_state().tolist()

    before = state()
    first, second = (quantized(llama, dataset=None, eval_dataset=None, num_samples=4, max_length=24) for _ in range(2))
    assert state() == before
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert first.quantization_manifest["evaluation"]["text"] == "self-sampled"


@pytest.mark.parametrize("dataset", [token_rows(1, 8), torch.full((4, 32), 7)], ids=["8 tokens", "one token"])
@pytest.mark.parametrize("damp", [0, 0.01])
def test_starved_calibration_gives_a_sound_model(llama, dataset, damp):
    model = quantized(llama, dataset=dataset, eval_dataset=None, damp=damp, max_length=32)
    assert kl(model) < 3 * kl(quantized(llama, method="rtn", dataset=None, eval_dataset=None, max_length=32))
    fallbacks = model.quantization_manifest["layers"]["model.layers.0.mlp.down_proj"]["fallbacks"]
    assert any("damping raised" in note for note in fallbacks)


def test_dead_inputs_fall_back_and_say_so(tmp_path):
    model = tiny_model()
    model.model.layers[0].input_layernorm.weight.data[3] = 0
    model.model.layers[1].post_attention_layernorm.weight.data[:] = 0
    model.save_pretrained(tmp_path)
    layers = quantized(tmp_path, damp=0).quantization_manifest["layers"]
    assert "damping raised" in layers["model.layers.0.self_attn.q_proj"]["fallbacks"][0]
    assert "rounded to nearest" in layers["model.layers.1.mlp.up_proj"]["fallbacks"][0]


@pytest.mark.parametrize("value", [torch.nan, 6e4], ids=["nan", "overflow"])
@pytest.mark.parametrize("data", [{}, {"dataset": None, "eval_dataset": None}], ids=["given", "sampled"])
def test_values_that_are_not_finite_name_the_layer(tmp_path, value, data):
    model = tiny_model(dtype=torch.float16)
    model.model.layers[1].mlp.up_proj.weight.data[0] = value
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj"):
        quantized(tmp_path, **data)


def test_a_failed_gate_warns_and_is_recorded(llama):
    with pytest.warns(QualityGateWarning, match="limit is 0.5"):
        model = quantized(llama, max_nll_ratio=0.5)
    assert model.quantization_manifest["decision"]["verdict"] == "fail"


def test_text_needs_a_tokenizer_which_may_be_passed(tmp_path, tokenizer):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        quantized(tmp_path, dataset=text_lines(40))
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="no tokenizer could be loaded"):
        quantized(tmp_path, tokenizer=tmp_path / "empty")
    model = quantized(tmp_path, dataset=iter(text_lines(40)), tokenizer=tokenizer)
    assert model.quantization_manifest["data"]["calibration"]["tokens"] > 900


def test_a_model_that_rewrites_its_weights_is_refused(saved_model):
    with pytest.raises(ValueError, match="rewrites"):
        quantized(saved_model("rwkv", rescale_every=1), method="rtn")


def test_the_callers_autocast_changes_nothing(llama):
    with torch.autocast("cpu", torch.bfloat16):
        inside = quantized(llama)
    assert kl(inside) == kl(quantized(llama))
