import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, CompressedTensorsConfig
from transformers.quantizers import AutoQuantizationConfig

from conftest import quantized, token_rows
from hf_gptq_qat.data.origin import Origin

LAYER = "model.layers.1.mlp.up_proj"


@pytest.fixture
def checkpoint(llama, tmp_path):
    quantized(llama, method="rtn").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("part", ["weight_packed", "weight_scale", "weight_zero_point"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [(None, "is missing"), (lambda t: t[1:], "has shape"), (lambda t: t.to(torch.int16), "has type")],
)
def test_a_damaged_tensor_is_named(checkpoint, part, damage, message):
    tensors, name = load_file(checkpoint / "model.safetensors"), f"{LAYER}.{part}"
    removed = tensors.pop(name)
    save_file(tensors | ({name: damage(removed)} if damage else {}), checkpoint / "model.safetensors")
    with pytest.raises(ValueError, match=f"{name} {message}"):
        AutoModelForCausalLM.from_pretrained(checkpoint)


def test_a_newer_format_is_refused(checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    config["quantization_config"]["hf_gptq_qat"]["format_version"] = 99
    (checkpoint / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format_version 99"):
        AutoModelForCausalLM.from_pretrained(checkpoint)


def test_quantizing_twice_is_refused(checkpoint):
    with pytest.raises(ValueError, match="is quantized"):
        quantized(checkpoint)


def test_other_peoples_checkpoints_go_to_the_stock_loader(checkpoint):
    pytest.importorskip("compressed_tensors")
    config = json.loads((checkpoint / "config.json").read_text())["quantization_config"]
    del config["hf_gptq_qat"]
    assert type(AutoQuantizationConfig.from_dict(config)) is CompressedTensorsConfig


def test_it_loads_without_the_head_and_with_offloading(checkpoint):
    ids = token_rows(1)
    expected = AutoModelForCausalLM.from_pretrained(checkpoint).model(ids).last_hidden_state
    with pytest.warns(UserWarning, match="no evaluation"):
        AutoModel.from_pretrained(checkpoint).save_pretrained(headless := checkpoint / "headless")
    assert torch.equal(AutoModel.from_pretrained(headless)(ids).last_hidden_state, expected)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(headless).model(ids).last_hidden_state, expected)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    offloaded = AutoModelForCausalLM.from_pretrained(
        checkpoint, device_map=places | {"model.layers.1": "disk"}, offload_folder=checkpoint / "offload"
    )
    assert torch.equal(offloaded.model(ids).last_hidden_state, expected)


def test_a_hub_model_is_known_by_its_place_in_the_cache(tmp_path):
    folder = tmp_path / "models--me--tiny-1" / "snapshots" / ("a" * 40)
    assert Origin(folder).identity() == Origin(folder / "sub").identity() == {"id": "me/tiny-1", "commit": "a" * 40}
