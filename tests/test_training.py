import pytest
import torch
from transformers import AutoModelForCausalLM

from conftest import quantized, tiny_model, token_rows
from hf_gptq_qat.core.hessian import OutputMoments
from hf_gptq_qat.model.head import Head
from hf_gptq_qat.stages.sensitivity import Sensitivity, measure_sensitivity

DATA = {"dataset": token_rows(96, 64), "eval_dataset": token_rows(32, 64, seed=1), "extra_samples": 0}


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("llama", {"mlp_bias": True, "num_key_value_heads": 4}), ("gpt2", {})]
)
def test_qat_beats_gptq(saved_model, kind, settings):
    ours, gptq = (
        quantized(saved_model(kind, **settings), method=method, qat_steps=8, **DATA) for method in ("qat", "gptq")
    )
    assert ours.quantization_manifest["evaluation"]["kl"] < 0.95 * gptq.quantization_manifest["evaluation"]["kl"]


def test_balancing_helps_where_channels_differ_in_size(tmp_path, monkeypatch):
    model = tiny_model(mlp_bias=True)
    for block in model.model.layers:  # the same model, with its scale split unevenly between the two layers
        uneven = torch.randn(192).exp()
        block.mlp.up_proj.weight.data *= uneven[:, None]
        block.mlp.up_proj.bias.data *= uneven
        block.mlp.down_proj.weight.data /= uneven
    model.save_pretrained(tmp_path)

    def kl():
        settings = {"method": "qat", "qat_steps": 0, "ignore": ["self_attn"], **DATA}
        return quantized(tmp_path, **settings).quantization_manifest["evaluation"]["kl"]

    balanced = kl()
    monkeypatch.setattr("hf_gptq_qat.stages.gptq.BALANCE", 0)
    assert balanced < 0.6 * kl()


def test_validation_picks_the_budget_and_the_manifest_says_how_it_was_made(llama):
    settings = {"method": "qat", "group_size": "tensor", "activation_bits": 8, "observer_batches": 2, **DATA}
    model = quantized(llama, qat_steps=[24, 3], **settings)
    qat, data = model.quantization_manifest["qat"], model.quantization_manifest["data"]
    scores = {one["steps"]: one["validation"]["kl"] for one in qat["candidates"]}
    assert list(scores) == [0, 3, 24]
    assert 0 < qat["steps"] == min(scores, key=scores.get)
    assert qat["observer"] == {"momentum": 0.9, "frozen_after_batches": 2}
    assert qat["granularity"] == {"weights": "tensor", "activations": "tensor"}
    assert qat["dtypes"] == {"weights": "int4", "scales": "float32", "activations": "int8"}
    assert [data[split]["rows"] for split in ("calibration", "validation", "test")] == [88, 8, 32]
    # A candidate owes nothing to those before it.
    alone = quantized(llama, qat_steps=qat["steps"], **settings)
    torch.testing.assert_close(alone.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("rate", [30, 1e9])
def test_harmful_training_is_thrown_away(llama, rate):
    harmed = quantized(llama, method="qat", qat_steps=3, learning_rate=rate)
    assert harmed.quantization_manifest["qat"]["steps"] == 0
    untrained = quantized(llama, method="qat", qat_steps=0)
    torch.testing.assert_close(harmed.state_dict(), untrained.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_run_touches_only_the_chosen_layers(saved_model, dtype):
    folder = saved_model("qwen2", dtype=dtype)
    original, state = AutoModelForCausalLM.from_pretrained(folder), torch.get_rng_state()
    model = quantized(folder, method="qat", qat_steps=2, blocks=[1], dataset=None, num_samples=4, max_length=16)
    assert torch.equal(state, torch.get_rng_state())
    kept = {name: parameter for name, parameter in model.named_parameters() if "weight_" not in name}
    for name, parameter in kept.items():
        assert torch.equal(parameter, original.get_parameter(name)), name
        assert parameter.requires_grad and parameter.grad is None


def test_inference_mode_is_refused_early(llama):
    with torch.inference_mode(), pytest.raises(ValueError, match="inference_mode"):
        quantized(llama, method="qat")


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("gemma2", {"final_logit_softcapping": 0.5})])
def test_gradients_through_the_head_are_the_models_own(saved_model, kind, settings):
    model, ids = AutoModelForCausalLM.from_pretrained(saved_model(kind, **settings)), token_rows(3, 40)
    weight = model.model.layers[0].mlp.up_proj.weight
    (wanted,) = torch.autograd.grad(model(ids).logits[:, :-1].square().sum(), weight)
    Head(model, ids).backpropagate(ids, lambda logits, _: 2 * logits)
    torch.testing.assert_close(weight.grad, wanted, atol=1e-4 * float(wanted.abs().max()), rtol=0)


def test_sensitivity_at_the_logits_is_the_hessian_of_kl(llama):
    model, ids = AutoModelForCausalLM.from_pretrained(llama), torch.full((400, 2), 7)
    gradients = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputMoments, "add", lambda _, gradient, batch: gradients.append(gradient[::2]))
        measure_sensitivity(model, ["model.norm"], [ids] * 4, 0, Sensitivity())
    p, head = model(ids[:1]).logits[0, 0].softmax(0).detach(), model.lm_head.weight.detach()
    wanted, found = head.T @ (p.diag() - p.outer(p)) @ head, torch.cat(gradients).T @ torch.cat(gradients) / 1600
    assert float(found.trace()) == pytest.approx(float(wanted.trace()), rel=0.05)
    assert torch.cosine_similarity(found.flatten(), wanted.flatten(), 0) > 0.85
