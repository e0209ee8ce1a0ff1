"""Uploads, by the real client, to the hub on loopback."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from conftest import quantized, text_lines, token_rows
from hf_gptq_qat import QualityGateWarning
from hf_gptq_qat.artifacts.hub import UploadError
from integration_tests.hub import READ_TOKEN, TOKEN

SMALL = ["--dataset", "text.txt", "--num-samples", 8, "--max-length", 32]
LOAD = """
import sys, torch
if sys.argv[1] == "plugin":
    import hf_gptq_qat
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("user/repo"), AutoTokenizer.from_pretrained("user/repo")
torch.save(model(**tokenizer("hello there", return_tensors="pt")).logits.detach(), sys.argv[2])
assert hasattr(model, "quantization_manifest") == (sys.argv[1] == "plugin")
"""


@pytest.fixture(scope="module")
def model(llama):
    return quantized(llama)


def publish_base(hub, folder, name="maker/base", card="---\nlicense: apache-2.0\n---\n"):
    return hub.add(name, {file.name: file.read_bytes() for file in folder.iterdir()} | {"README.md": card.encode()})


@pytest.mark.parametrize("loader", ["plugin", "stock"])
def test_a_pushed_model_loads_in_a_new_process_with_an_empty_cache(hub, model, tokenizer, tmp_path, loader):
    commit = model.push_to_hub("repo", max_shard_size="200KB")
    assert list(hub.repos["user/repo"].commits)[1:] == [commit.oid]
    environment = os.environ | {"HF_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", LOAD, loader, tmp_path / "logits.pt"], env=environment, check=True)
    ours = model(**tokenizer("hello there", return_tensors="pt")).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), ours, rtol=1e-4, atol=1e-4)


def test_the_card_has_the_figures_the_licence_and_a_command_that_reproduces_the_model(hub, llama, run):
    commit = publish_base(hub, llama)
    flags = ["--group-size", 32, "--ignore", "re:.*0.mlp|`$(x)", "--no-act-order", "--seed", 3]
    assert run("quantize", "maker/base", "out", *SMALL, *flags, "--push", "team/repo")[0] == 0
    manifest = json.loads(hub.repos["team/repo"].files()["quantization_manifest.json"])
    card, figures = ModelCard.load("team/repo"), manifest["evaluation"]
    assert {result.metric_type: result.metric_value for result in card.data.eval_results} == {
        "nll": figures["quantized_nll"],
        "perplexity": figures["quantized_perplexity"],
        "kl": figures["kl"],
    }
    assert "owner's text" in card.data.eval_results[0].dataset_name
    assert (card.data.base_model, card.data.base_model_relation) == ("maker/base", "quantized")
    assert card.data.license == "apache-2.0" and 'from_pretrained("team/repo")' in card.text

    _, *words = shlex.split(card.text.split("```sh\n")[1].splitlines()[0])
    assert commit in words
    again = json.loads(run(*({"TEXT": "text.txt"}.get(word, word) for word in words), "--json")[1])
    assert again["evaluation"] == figures
    assert run("verify", "team/repo", "--dataset", "text.txt")[0] == 0


def test_nothing_private_is_uploaded(hub, llama, run, tmp_path):
    Path("MARKERfile.txt").write_text("\n".join(f"MARKER {line}" for line in text_lines(100)), "utf-8")
    Path("out").mkdir()
    Path("out/notes.txt").write_text("MARKER")
    flags = ["--dataset", tmp_path / "MARKERfile.txt", "--num-samples", 8, "--max-length", 32, "--token", TOKEN]
    assert run("quantize", llama, "out", *flags, "--push", "user/repo")[0] == 0
    files = hub.repos["user/repo"].files()
    assert {"model.safetensors", "tokenizer.json", "quantization_manifest.json", "README.md"} <= files.keys()
    for name, content in files.items():
        assert not any(str(secret).encode() in content for secret in ("MARKER", TOKEN, tmp_path, llama.parent)), name


def test_stale_shards_go_and_what_the_owner_wrote_stays(hub, model, tmp_path):
    model.push_to_hub("user/repo", max_shard_size="200KB", tags=["first"])
    repo = hub.repos["user/repo"]
    card = ModelCard(repo.files()["README.md"].decode())
    card.data.language, card.text = "fr", f"On the Hub, above.\n{card.text}\nOn the Hub, below."
    repo.commit("main", repo.files() | {"README.md": str(card).encode(), "extras/model.safetensors": b"mine"})
    (tmp_path / "README.md").write_text("On disk.")
    for _ in range(2):
        model.save_pretrained(tmp_path, push_to_hub=True, repo_id="user/repo")
    assert len(repo.commits) == 4  # the second had nothing to change
    assert {name for name in repo.files() if "safetensors" in name} == {"model.safetensors", "extras/model.safetensors"}
    card = ModelCard.load("user/repo")
    assert [card.text.count(text) for text in ("Hub, above", "Hub, below", "On disk", "## Quality")] == [1] * 4
    assert card.data.language == "fr" and "first" in card.data.tags and len(card.data.eval_results) == 3


def test_an_edit_during_the_upload_is_not_overwritten(hub, model):
    hub.add("user/repo", {})
    repo = hub.repos["user/repo"]
    hub.faults["preupload"] = lambda: repo.commit("main", {"README.md": b"Just written."})
    with pytest.raises(UploadError, match="changed meanwhile"):
        model.push_to_hub("user/repo")
    assert repo.files() == {"README.md": b"Just written."}


def test_private_repos_branches_and_pull_requests(hub, model):
    model.push_to_hub("user/secret", private=True, revision="int4")
    secret = hub.repos["user/secret"]
    assert secret.private and "config.json" in secret.files("int4") and "config.json" not in secret.files()
    assert b'revision="int4"' in secret.files("int4")["README.md"]
    assert AutoModelForCausalLM.from_pretrained("user/secret", revision="int4").quantization_manifest["evaluation"]

    hub.add("stranger/repo", {})
    assert model.push_to_hub("stranger/repo", create_pr=True).pr_revision == "refs/pr/1"
    theirs = hub.repos["stranger/repo"]
    assert "config.json" in theirs.files("refs/pr/1") and "config.json" not in theirs.files()

    hub.add("user/open", {})
    with pytest.raises(ValueError, match="is public"):
        model.push_to_hub("user/open", private=True)
    assert len(hub.repos["user/open"].commits) == 1


@pytest.mark.parametrize("step", ["preupload", "batch", "put", "commit"])
@pytest.mark.parametrize(("fault", "message"), [(401, "401.*token"), (500, "500"), ("drop", "connection was lost")])
def test_a_failed_upload_commits_nothing_and_can_be_run_again(hub, model, tmp_path, step, fault, message):
    hub.faults[step] = fault
    with pytest.raises(UploadError, match=message):
        model.save_pretrained(tmp_path / "repo", push_to_hub=True)
    assert len(hub.repos["user/repo"].commits) == 1 and (tmp_path / "repo" / "model.safetensors").exists()
    hub.faults.clear()
    model.save_pretrained(tmp_path / "repo", push_to_hub=True)
    assert hub.repos["user/repo"].files()["model.safetensors"] == (tmp_path / "repo/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--push", "user/repo", "--token", "wrong"], "401"),
        (["--push", "user/repo", "--token", READ_TOKEN], "only read"),
        (["--push", "stranger/repo"], "not in stranger"),
        (["--push", "a/b/c"], "a/b/c"),
        (["--private"], "need --push"),
    ],
)
def test_the_token_and_the_name_are_checked_before_the_model_is_opened(hub, run, flags, message):
    status, _, error = run("quantize", "./no-such-model", "out", *flags)
    assert status and message in error and not hub.repos


def test_only_force_pushes_a_model_that_failed_or_changed(hub, llama, run):
    with pytest.warns(QualityGateWarning):
        failed = quantized(llama, max_nll_ratio=0.5)
    changed = quantized(llama)
    changed.save_pretrained("edited")
    changed.model.norm.weight.data += 1
    for model, message in ((failed, "limit is 0.5"), (changed, "not been evaluated")):
        with pytest.raises(ValueError, match=message):
            model.push_to_hub("user/repo")
    status, _, error = run("quantize", llama, "out", *SMALL, "--max-nll-ratio", 0.5, "--push", "user/repo")
    assert status == 3 and "hf-gptq-qat push out user/repo --force" in error
    assert run("push", "out", "user/repo")[0] == 1
    config = Path("edited/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    assert "config.json has changed" in run("push", "edited", "user/repo")[2]
    assert not hub.repos

    failed.push_to_hub("user/failed", force=True)
    assert "FAIL" in ModelCard.load("user/failed").text
    assert run("push", "edited", "user/edited", "--force")[0] == 0
    assert ModelCard.load("user/edited").data.eval_results is None


def test_an_edited_tokenizer_is_pushed_and_still_verifies(hub, model, run):
    model.save_pretrained("out")
    Path("out/chat_template.jinja").write_text("{{ messages }}")
    assert run("push", "out", "user/repo")[0] == 0
    assert hub.repos["user/repo"].files()["chat_template.jinja"] == b"{{ messages }}"
    assert run("verify", "user/repo")[0] == 0


def test_a_dequantized_model_is_pushed_as_any_float_one(hub, llama):
    model = quantized(llama).dequantize()
    model.push_to_hub("user/repo")
    ids = token_rows(1)
    assert torch.equal(AutoModelForCausalLM.from_pretrained("user/repo")(ids).logits, model(ids).logits)
