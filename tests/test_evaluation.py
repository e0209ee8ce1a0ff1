import pytest
import torch
from transformers import AutoModelForCausalLM

from conftest import quantized, text_lines, tiny_model, token_rows
from hf_gptq_qat import evaluate
from hf_gptq_qat.model import head


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("gpt2", {}), ("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 32})]
)
@torch.no_grad()
def test_figures_are_those_of_the_models_own_loss_and_logits(saved_model, monkeypatch, kind, settings):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 260 * 40)
    folder, rows = saved_model(kind, **settings), [token_rows(1, length, seed=length)[0] for length in (2, 17, 100)]
    original, model = AutoModelForCausalLM.from_pretrained(folder), quantized(folder, eval_dataset=rows)

    def own_loss(which):
        return sum(which(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in rows) / 116

    p, q = (torch.cat([m(row[None]).logits[0, :-1] for row in rows]).log_softmax(1) for m in (original, model))
    for figures in (model.quantization_manifest["evaluation"], evaluate(model, rows, original)):
        assert figures["tokens"] == 116
        assert figures["float_nll"] == pytest.approx(own_loss(original), rel=1e-6)
        assert figures["quantized_nll"] == pytest.approx(own_loss(model), rel=1e-6)
        assert figures["kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-3)
        assert figures["top1_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
        assert figures["kl_interval"][0] < figures["kl"] < figures["kl_interval"][1]


def test_the_interval_narrows_with_more_rows():
    model = tiny_model()
    few, many = (evaluate(model, token_rows(count))["quantized_nll_interval"] for count in (8, 128))
    assert 2 < (few[1] - few[0]) / (many[1] - many[0]) < 8
    assert evaluate(model, token_rows(1))["quantized_nll_interval"] is None


@pytest.mark.parametrize(("rows", "tabulated_t"), [(2, 12.706), (4, 3.182), (16, 2.131), (121, 1.980)])
def test_with_equal_rows_the_interval_is_students(rows, tabulated_t):
    model, ids = tiny_model(), token_rows(rows, 8)
    losses = torch.tensor([model(row[None], labels=row[None]).loss.item() for row in ids])
    figures = evaluate(model, ids)
    margin = figures["quantized_nll_interval"][1] - figures["quantized_nll"]
    assert margin == pytest.approx(tabulated_t * losses.std().item() / rows**0.5, rel=2e-3)


def test_dropout_is_off_and_the_mode_is_kept():
    model = tiny_model("gpt2").train()
    assert evaluate(model, token_rows(2)) == evaluate(model, token_rows(2))
    assert all(module.training for module in model.modules())


def test_the_tokenizer_is_found_and_sampled_text_is_labelled(llama):
    model = AutoModelForCausalLM.from_pretrained(llama)
    assert evaluate(model, text_lines(9), llama)["kl"] == 0
    assert evaluate(model, max_length=16)["text"] == "self-sampled"
