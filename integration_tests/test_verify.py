import json
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from conftest import quantized, text_lines
from hf_gptq_qat.artifacts.manifest import sha256

SMALL = ["--num-samples", 8, "--max-length", 32]
MANIFEST, WEIGHTS = Path("out/quantization_manifest.json"), Path("out/model.safetensors")


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def forge_hashes():
    edit(MANIFEST, lambda manifest: manifest["files"].update({n: sha256(Path("out", n)) for n in manifest["files"]}))


def edit_weights(change):
    with safe_open(WEIGHTS, "pt") as shard:
        metadata = shard.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(WEIGHTS).items()}
    change(tensors)
    save_file(tensors, WEIGHTS, metadata)
    forge_hashes()


def flip_a_byte():
    content = bytearray(WEIGHTS.read_bytes())
    content[-100] ^= 1
    WEIGHTS.write_bytes(content)


def change_the_group_size():
    groups = lambda config: config["quantization_config"]["config_groups"]  # noqa: E731
    edit(Path("out/config.json"), lambda config: groups(config)["group_0"]["weights"].update(group_size=32))
    forge_hashes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "model.safetensors has changed"),
        (lambda: Path("out/tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda: Path("out/model.safetensors.index.json").write_text("{}"), "index.json is not in the manifest"),
        (lambda: edit_weights(lambda tensors: tensors.pop("model.norm.weight")), "model.norm.weight is missing"),
        (lambda: edit_weights(lambda tensors: tensors["model.norm.weight"].add_(1)), "other weights"),
        (change_the_group_size, "config_groups"),
        (lambda: edit(MANIFEST, lambda manifest: manifest["evaluation"].update(kl=0)), "not the one"),
        (lambda: edit(MANIFEST, lambda manifest: manifest["decision"].update(max_nll_ratio=1)), "its verdict"),
        (lambda: edit(MANIFEST, lambda manifest: manifest["files"].update({"../text.txt": ""})), "outside"),
        (lambda: MANIFEST.write_text("{"), "damaged"),
    ],
)
def test_damage_is_named(run, llama, damage, message):
    quantized(llama, method="rtn").save_pretrained("out")
    assert run("verify", "out")[0] == 0
    damage()
    status, *printed = run("verify", "out")
    assert status == 1 and message in "".join(printed)


@pytest.mark.parametrize("flag", ["--dataset", "--eval-dataset", None])
def test_the_claimed_figures_are_recomputed(run, llama, flag):
    text = ["--dataset", "text.txt"] if flag else []
    run("quantize", llama, "out", *SMALL, *([flag, "text.txt"] if flag else []))
    status, printed, _ = run("verify", "out", *text, "--reference", llama, "--json")
    figures = json.loads(printed)["recomputed"]
    assert status == 0 and figures.keys() == {"quantized_nll", "float_nll", "kl"}
    assert all(pair["measured"] == pytest.approx(pair["claimed"], rel=1e-3) for pair in figures.values())
    Path("other.txt").write_text("\n".join(text_lines(100, seed=1)), "utf-8")
    assert run("verify", "out", "--dataset", "other.txt")[0] == 1


def test_a_false_claim_is_caught_by_the_text_alone(run, llama):
    model = quantized(llama, eval_dataset="text.txt")
    model.quantization_manifest["evaluation"]["quantized_nll"] *= 0.99
    model.save_pretrained("out")
    assert run("verify", "out")[0] == 0
    status, printed, _ = run("verify", "out", "--dataset", "text.txt")
    assert status == 1 and "the manifest claims" in printed


@pytest.mark.parametrize(
    ("kind", "sizes", "settings", "unfit", "parallel"),
    [
        ("llama", {"intermediate_size": 256}, {"group_size": 32}, [], [1, 2, 4]),
        ("llama", {"intermediate_size": 256}, {"ignore": ["k_proj"]}, ["Marlin"], [1, 2]),
        ("llama", {}, {"group_size": 16, "bits": 8}, ["Marlin", "gguf"], [1, 2, 4]),
        ("gpt_bigcode", {}, {}, ["gguf"], [1]),
    ],
)
def test_runtimes_and_parallel_sizes(run, saved_model, kind, sizes, settings, unfit, parallel):
    quantized(saved_model(kind, **sizes), method="rtn", **settings).save_pretrained("out")
    result = json.loads(run("verify", "out", "--json")[1])
    objecting = [name for name, reason in result["objections"].items() if reason]
    assert len(objecting) == len(unfit) and all(word in name for word, name in zip(unfit, objecting, strict=True))
    assert result["tensor_parallel_sizes"] == parallel
