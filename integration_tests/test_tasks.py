"""Models that are not causal, or that read more than text."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from conftest import byte_tokenizer, text_lines, token_rows
from hf_gptq_qat import GptqQatConfig, evaluate
from hf_gptq_qat.model.layers import packed_layers
from scripts.sweep_architectures import without_plugin
from scripts.tiny_models import tiny_config

LINES = text_lines(60)
NOISE = torch.randn(24, 80, 32, generator=torch.Generator().manual_seed(0))
IDS = token_rows(2, 12, seed=3)
PICTURES = {
    "input_ids": torch.cat([torch.full((24, 4), 259), token_rows(24, 20)], 1),
    "pixel_values": NOISE.flatten(1)[:, :768].view(24, 3, 16, 16),
}
CASES = {
    "BertForMaskedLM": (LINES, {"input_ids": IDS}, "fill-mask"),
    "BertModel": (LINES, {"input_ids": IDS}, "feature-extraction"),
    "BertForQuestionAnswering": (LINES, {"input_ids": IDS}, "classification"),
    "DistilBertForSequenceClassification": (
        [{"sentence": line, "Label": index % 2} for index, line in enumerate(LINES)],
        {"input_ids": IDS},
        "classification",
    ),
    "T5ForConditionalGeneration": (
        [{"text": line, "target": line[::-1]} for line in LINES],
        {"input_ids": IDS, "decoder_input_ids": IDS},
        "text2text-generation",
    ),
    "WhisperForConditionalGeneration": (
        {"input_features": NOISE},
        {"input_features": NOISE[:2], "decoder_input_ids": IDS},
        "text2text-generation",
    ),
    "LlavaForConditionalGeneration": (PICTURES, {name: one[:2] for name, one in PICTURES.items()}, "text-generation"),
}


def save_tiny(name, folder):
    kind = getattr(transformers, name)
    changes = {
        "bert": {"is_decoder": False, "initializer_range": 0.05},
        "t5": {"decoder_start_token_id": 0},
        "whisper": {"max_source_positions": 16, "decoder_start_token_id": 0, "begin_suppress_tokens": None},
        "llava": {"vision_config": tiny_config("clip_vision_model", image_size=16, patch_size=8)},
    }
    torch.manual_seed(0)
    model_type = kind.config_class.model_type
    kind(tiny_config(model_type, **changes.get(model_type, {}))).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.save_pretrained(folder)
    return kind


@pytest.mark.parametrize("method", ["gptq", "qat"])
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_quantized_evaluated_and_reloaded(tmp_path, name, method):
    (dataset, inputs, task), kind = CASES[name], save_tiny(name, tmp_path / "float")
    config = GptqQatConfig(method=method, dataset=dataset, num_samples=16, qat_steps=1, extra_samples=0)
    model = kind.from_pretrained(tmp_path / "float", quantization_config=config)
    manifest, figures = model.quantization_manifest, model.quantization_manifest["evaluation"]
    assert manifest["task"] == task and manifest["decision"]["passed"]
    assert 0 < figures["relative_error" if task == "feature-extraction" else "kl"] < 0.1
    assert not any("no input" in note for layer in manifest["layers"].values() for note in layer["fallbacks"])
    assert not any("vision" in layer for layer in packed_layers(model))
    if model.config.is_encoder_decoder:
        assert all(any(f"{side}." in layer for layer in packed_layers(model)) for side in ("encoder", "decoder"))

    model.save_pretrained(tmp_path / "out")
    expected = model(**inputs)[0]
    assert torch.equal(kind.from_pretrained(tmp_path / "out")(**inputs)[0], expected)
    with without_plugin():
        torch.testing.assert_close(kind.from_pretrained(tmp_path / "out")(**inputs)[0], expected, atol=1e-3, rtol=0)


def test_a_classifier_is_scored_on_its_labels(tmp_path):
    model = save_tiny("DistilBertForSequenceClassification", tmp_path).from_pretrained(tmp_path)
    labels, mask = torch.tensor([0, 1]), torch.ones_like(IDS)
    mask[0, 5:] = 0
    batch = {"input_ids": IDS, "attention_mask": mask, "labels": labels}
    assert evaluate(model, batch)["quantized_nll"] == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    with pytest.raises(ValueError, match="none of the model's"):
        evaluate(model, [{"text": "good", "label": "great"}])
    with pytest.raises(ValueError, match="no labels can only be compared"):
        evaluate(model, ["good"])


def test_a_model_that_cannot_write_asks_for_a_dataset(tmp_path):
    with pytest.raises(ValueError, match="pass a dataset"):
        save_tiny("BertModel", tmp_path).from_pretrained(tmp_path, quantization_config=GptqQatConfig())


def test_the_commands_keep_the_head_that_was_saved(run):
    save_tiny("BertForMaskedLM", "float")
    assert run("quantize", "float", "out", "--dataset", "text.txt", "--num-samples", 16)[0] == 0
    assert json.loads(Path("out/config.json").read_text())["architectures"] == ["BertForMaskedLM"]
    assert "BertForMaskedLM.from_pretrained" in Path("out/README.md").read_text()
    status, report, _ = run("verify", "out", "--dataset", "text.txt", "--reference", "float")
    assert status == 0 and "Evaluation: ok" in report


def test_a_processor_is_saved_with_the_model(tmp_path):
    kind = save_tiny("WhisperForConditionalGeneration", tmp_path / "float")
    transformers.WhisperFeatureExtractor(chunk_length=7).save_pretrained(tmp_path / "float")
    config = GptqQatConfig(method="rtn", eval_dataset={"input_features": NOISE[:2]})
    kind.from_pretrained(tmp_path / "float", quantization_config=config).save_pretrained(tmp_path / "out")
    assert transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out").chunk_length == 7
