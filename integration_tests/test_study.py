import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from conftest import quantized, text_lines
from hf_gptq_qat.artifacts.manifest import fingerprint
from hf_gptq_qat.reports import study_folder
from hf_gptq_qat.reports.study import recovery

SMALL = [
    "--num-samples",
    "16",
    "--validation-samples",
    "8",
    "--eval-samples",
    "8",
    "--max-length",
    "32",
    "--qat-steps",
    "2,12",
    "--out",
    "out",
]
FILES = ["--dataset", "text.txt", "--validation-dataset", "validation.txt", "--eval-dataset", "test.txt"]


@pytest.fixture
def study(run):
    for seed, name in enumerate(["validation.txt", "test.txt"], 1):
        Path(name).write_text("\n".join(text_lines(40, seed)), "utf-8")
    return lambda *arguments: run("study", *arguments)


def saved():
    return json.loads(Path("out/study.json").read_text())


def test_a_study_selects_saves_and_shows_again(study, llama):
    status, out, _ = study(llama, *SMALL, *FILES, "--start", "rtn")
    result = saved()
    selected, scores = result["selected"], {one["steps"]: one["validation"]["kl"] for one in result["candidates"]}
    assert (status, result["status"], result["blocks"], result["decision"]["verdict"]) == (0, "finished", [1], "accept")
    assert 0 < selected["steps"] == min(scores, key=scores.get)
    assert len({one["first_loss"] for one in result["candidates"][1:]}) == 1
    assert sum(result["credit"].values()) == pytest.approx(selected["recovery"]["rtn"]["kl"])
    assert len({split["sha256"] for split in result["data"].values()}) == 3
    assert str(llama.parent) not in json.dumps(result)
    assert Path("out/recovery.png").read_bytes().startswith(b"\x89PNG")

    model = AutoModelForCausalLM.from_pretrained("out/model")
    figures = model.quantization_manifest["evaluation"]
    assert (figures["kl"], figures["weights_sha256"]) == (selected["test"]["kl"], fingerprint(model))

    assert out.startswith(study("--show", "out")[1])
    status, _, error = study(llama, *SMALL)
    assert status == 1 and "never overwrites" in error and saved() == result


def test_adapting_to_the_text_is_not_counted_as_recovery(study, llama):
    assert study(llama, *SMALL, *FILES, "--loss", "next-token", "--blocks", "all", "--learning-rate", "0.5")[0] == 0
    start, _, trained = (one["validation"] for one in saved()["candidates"])
    learnt = start["nll"] - trained["nll"]
    assert learnt > 0.2 and start["nll_gap"] - trained["nll_gap"] < 0.5 * learnt


def test_useless_training_asks_for_more_tuning(study, llama):
    assert "TUNE FURTHER" in study(llama, *SMALL, "--learning-rate", "100")[1]
    assert (saved()["selected"]["steps"], saved()["data"]["test"]["source"]) == (0, "self-sampled")


def test_a_hub_dataset_is_read_at_one_commit(study, llama, monkeypatch):
    def load_dataset(path, config, split, revision, streaming):
        assert (path, config, revision) == ("me/set", "raw", "c0ffee")
        return text_lines(60, seed=len(split))

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.setattr(
        study_folder, "dataset_info", lambda name, revision: SimpleNamespace(sha={"v1": "c0ffee"}[revision])
    )
    assert study(llama, *SMALL, "--dataset", "me/set@v1:raw")[0] == 0
    assert saved()["dataset"] == "me/set@c0ffee:raw"


def test_a_dry_run_opens_nothing_and_a_failure_names_its_stage(study, llama):
    assert study("./no/such/model", "--dry-run", "--out", "out")[0] == 0
    plan = json.loads(Path("out/plan.json").read_text())
    assert plan["rows"] == {"train": 128, "validation": 64, "test": 64}
    assert plan["recipe"] == plan["recipe"] | {"qat_steps": [5, 20, 50], "seed": 42, "max_length": 128}

    assert study(llama, *SMALL, *FILES, "--validation-dataset", "test.txt", "--eval-samples", "99")[0] == 1
    assert (saved()["status"], saved()["stage"]) == ("failed", "data")
    assert "another split" in study("--show", "out")[1]


@pytest.mark.parametrize("flags", [FILES[:2], [*FILES[:5], "gone.txt"], ["--group-size", "tensor"]])
def test_bad_flags_leave_no_folder(study, llama, flags):
    assert study(llama, *SMALL, *flags)[0] == 1
    assert not Path("out").exists()


def test_recovery_is_signed_and_finite():
    before, after = {"nll_gap": -0.2, "kl": 0.0}, {"nll_gap": -0.1, "kl": 1e-6}
    assert recovery(before, after) == pytest.approx({"nll": -0.5, "kl": -1})


def test_each_row_starts_from_the_float_weights(study, llama):
    study(llama, *SMALL, *FILES, "--start", "rtn", "--qat-steps", "0")
    rounded = quantized(llama, method="rtn", blocks=[1])
    assert fingerprint(AutoModelForCausalLM.from_pretrained("out/model")) == fingerprint(rounded)


@pytest.mark.parametrize("fault", ["model", "text"])
def test_a_failure_is_recorded_with_no_folder_or_text(study, llama, tmp_path, fault):
    Path("bad.csv").write_text("secret,words\n1,2\n")
    model = llama if fault == "text" else tmp_path / "secret folder" / "missing"
    status, _, error = study(model, *SMALL, *FILES, "--dataset", tmp_path / "bad.csv")
    record = json.dumps(saved())
    assert (status, saved()["status"]) == (1, "failed") and "secret" in error
    assert "secret" not in record and tmp_path.name not in record
