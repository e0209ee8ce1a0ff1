import copy
import hashlib
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from conftest import quantized, text_lines, tiny_model


@pytest.fixture
def model(llama):
    return quantized(llama, method="rtn")


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


def manifest_of(folder):
    return json.loads((folder / "quantization_manifest.json").read_text())


def test_the_manifest_hashes_every_file_but_the_card(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    files, manifest = contents(tmp_path), manifest_of(tmp_path)
    del files["README.md"], files["quantization_manifest.json"]
    assert {"model.safetensors.index.json", "tokenizer.json", "config.json"} < files.keys()
    assert manifest["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert manifest["evaluation"]["kernels"] == ["cpu_decode"]
    assert f"{manifest['evaluation']['quantized_nll']:.4f}" in ModelCard.load(tmp_path / "README.md").text


def test_no_text_or_path_is_saved(llama, tmp_path):
    source = tmp_path / "alice-diary.txt"
    source.write_text("\n".join(f"{line} SECRET" for line in text_lines(60)), "utf-8")
    quantized(llama, dataset=source, eval_dataset=None).save_pretrained(tmp_path / "out")
    everything = b"".join(contents(tmp_path / "out").values())
    for private in ("SECRET", "alice", str(llama.parent)):
        assert private.encode() not in everything


def test_saving_again_replaces_ours_and_keeps_the_rest(model, llama, tmp_path):
    (tmp_path / "README.md").write_text("Mine, above.")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "README.md").write_text((tmp_path / "README.md").read_text() + "Mine, below.")
    quantized(llama, method="rtn", bits=8).save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    card = (tmp_path / "README.md").read_text()
    assert "---\n\nMine, above.\n" in card and card.endswith("Mine, below.\n")
    assert "INT8" in card and "INT4" not in card


@pytest.mark.parametrize("over_ours", [False, True])
def test_a_tokenizer_that_the_user_saved_is_kept(model, tokenizer, tmp_path, over_ours):
    if over_ours:
        model.save_pretrained(tmp_path)
    tokenizer.add_tokens(["<mine>"])
    theirs = {Path(file): Path(file).read_bytes() for file in tokenizer.save_pretrained(tmp_path)}
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert {file: file.read_bytes() for file in theirs} == theirs


def test_a_tokenizer_that_does_not_fit_the_model_is_refused(model, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    model.hf_quantizer.tokenizer.add_tokens(["<only ours>"])
    with pytest.raises(FileExistsError, match="another model's tokenizer"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("over_ours", [False, True])
def test_a_folder_with_another_model_is_refused(model, tmp_path, over_ours):
    if over_ours:
        model.save_pretrained(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="another model"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_nothing(model, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path / "out")
    assert not contents(tmp_path)


@pytest.mark.parametrize("failing_move", range(1, 15))
def test_a_failure_at_any_move_leaves_the_old_checkpoint(model, llama, tmp_path, monkeypatch, failing_move):
    quantized(llama, method="rtn", bits=8).save_pretrained(tmp_path)
    before, moves, replace = contents(tmp_path), [], Path.replace

    def move(source, target):
        now = {name: content for name, content in contents(tmp_path).items() if content}
        assert "config.json" not in now or now == before, "a kill here would leave a mixture that loads"
        moves.append(source)
        if len(moves) == failing_move:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(KeyboardInterrupt):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_an_evaluation_stays_with_its_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    first = manifest_of(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    changed = copy.deepcopy(reloaded)
    with torch.no_grad():
        changed.model.norm.weight[0] += 1
    with pytest.warns(UserWarning, match="no evaluation is saved"):
        changed.save_pretrained(tmp_path / "changed")
    assert manifest_of(tmp_path / "changed")["evaluation"] is None
    assert "Perplexity" not in (tmp_path / "changed" / "README.md").read_text()
    reloaded.save_pretrained(tmp_path)
    assert manifest_of(tmp_path)["evaluation"] == first["evaluation"]


def test_saving_in_place_keeps_a_tokenizer_that_did_not_load(model, tmp_path):
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    again.hf_quantizer.tokenizer = None
    with pytest.raises(FileExistsError, match="did not load"):
        again.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
