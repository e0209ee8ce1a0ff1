"""Streaming, spilling, resuming and several processes."""

import json
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from conftest import quantized, token_rows
from hf_gptq_qat import GptqQatConfig, calibration, training
from hf_gptq_qat.artifacts.manifest import read_manifest
from hf_gptq_qat.cli import quantize as quantize_command
from hf_gptq_qat.model import spill, variables
from hf_gptq_qat.model.offload import is_offloaded
from scripts.tiny_models import tiny_config, tiny_random_model

MIXTURE = {"num_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
UNTRAINED = {"method": "qat", "qat_steps": 0, "extra_samples": 2, "max_length": 64}
SMALL = ["--dataset", "text.txt", "--num-samples", "9", "--max-length", "64"]


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def count_calls(monkeypatch, module, name, stop_at=None):
    calls, real = [], getattr(module, name)

    def counted(*args):
        calls.append(name)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(module, name, counted)
    return calls


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("llama", {}, {"dataset": token_rows(40, 64)}),
        ("llama", {"dtype": torch.bfloat16}, {"dataset": None, "num_samples": 4, "max_length": 16, "head_bits": 4}),
        ("llama", {}, {"method": "rtn", "blocks": [1], "activation_bits": 8}),
        ("gpt2", {}, {}),
        ("qwen3_moe", MIXTURE, {}),
        ("qwen2", {"dtype": torch.bfloat16}, UNTRAINED | {"dataset": token_rows(40, 64), "head_bits": 8}),
        ("gpt2", {}, UNTRAINED),
        ("qwen3_moe", MIXTURE, UNTRAINED),
    ],
)
def test_a_streamed_run_gives_the_same_model(saved_model, tmp_path, monkeypatch, kind, sizes, settings):
    folder, seen = saved_model(kind, num_hidden_layers=5, **sizes), []
    expected = quantized(folder, **settings)
    monkeypatch.setattr(variables, "SMALLEST", 1000)
    store = spill.Spill.store
    monkeypatch.setattr(spill.Spill, "store", lambda self, tensors: (store(self, tensors), seen.extend(self.files)))
    config = GptqQatConfig(**{"dataset": token_rows(16), "eval_dataset": token_rows(4, seed=1)} | settings)
    placement = {"device_map": "auto", "max_memory": {"cpu": "50MB"}, "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **placement)
    assert seen and not is_offloaded(model)
    assert_same(model, expected)
    assert [one.requires_grad for one in model.parameters()] == [one.requires_grad for one in expected.parameters()]
    found, wanted = (one.quantization_manifest["evaluation"]["kl"] for one in (model, expected))
    assert found == pytest.approx(wanted, rel=1e-3)
    model.save_pretrained(tmp_path / "out")
    placement["max_memory"] = {"cpu": "200KB"}
    if kind != "gpt2":
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **placement)
        assert is_offloaded(loaded) and torch.equal(loaded(token_rows(1)).logits, model(token_rows(1)).logits)


@pytest.mark.parametrize(("kind", "dtype"), [("gpt_oss", torch.float16), ("jamba", torch.float32)])
def test_streaming_keeps_float32_parts_and_weights_that_are_read_outside_their_layer(tmp_path, kind, dtype):
    tiny_random_model(AutoModelForCausalLM, tiny_config(kind)).to(dtype).save_pretrained(tmp_path / "float")
    config = GptqQatConfig(dataset=token_rows(4) % 250, eval_dataset=token_rows(1, seed=1) % 250, **UNTRAINED)
    load = partial(AutoModelForCausalLM.from_pretrained, tmp_path / "float", quantization_config=config)
    assert_same(model := load(), load(device_map="auto", max_memory={"cpu": "1MB"}, offload_folder=tmp_path / "work"))
    model.save_pretrained(tmp_path / "out")
    assert_same(model, AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


def test_training_says_beforehand_that_it_cannot_stream(run, llama):
    status, _, error = run("quantize", llama, "out", "--method", "qat", "--max-memory", "50MB", "--dry-run")
    assert status == 1 and "set qat_steps to 0" in error


@pytest.mark.parametrize(
    ("kind", "sizes", "settings", "stop_at"),
    [
        ("llama", {}, {"head_bits": 8}, 5),
        ("llama", {"dtype": torch.bfloat16}, {"method": "qat", "qat_steps": 2}, 6),
        ("qwen3_moe", MIXTURE, {}, 20),
    ],
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(saved_model, tmp_path, kind, sizes, settings, stop_at):
    folder, work = saved_model(kind, **sizes), tmp_path / "work"
    with pytest.MonkeyPatch.context() as patch:
        whole = count_calls(patch, calibration, "gptq")
        expected = quantized(folder, **settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_calls(patch, calibration, "gptq", stop_at)
        quantized(folder, work_dir=work, **settings)
    with pytest.MonkeyPatch.context() as patch:
        rest = count_calls(patch, calibration, "gptq")
        model = quantized(folder, work_dir=work, **settings)
    assert len(rest) < len(whole) - stop_at + 3
    assert_same(model, expected)
    model.save_pretrained(tmp_path / "out")
    assert not work.exists()


def test_finished_budgets_are_not_trained_again(llama, tmp_path, monkeypatch):
    settings = {"method": "qat", "qat_steps": [1, 3], "work_dir": tmp_path}
    calls = count_calls(monkeypatch, training, "train", stop_at=2)
    with pytest.raises(KeyboardInterrupt):
        quantized(llama, **settings)
    model = quantized(llama, **settings)
    assert len(calls) == 3
    assert_same(model, quantized(llama, **settings | {"work_dir": None}))


def test_a_changed_input_never_reuses_the_work(llama, tmp_path, monkeypatch):
    source = AutoModelForCausalLM.from_pretrained(llama)
    source.save_pretrained(tmp_path / "float")
    calls = count_calls(monkeypatch, calibration, "gptq")

    def solved(**settings):
        calls.clear()
        quantized(tmp_path / "float", work_dir=tmp_path / "work", **settings)
        return len(calls)

    assert [solved(), solved(), solved(damp=0.02), solved(dataset=token_rows(16, seed=9))] == [8, 0, 8, 8]
    assert solved(max_nll_ratio=2) == 0
    source.model.norm.weight.data[0] += 1
    source.save_pretrained(tmp_path / "float")
    assert solved() == 8


def test_ctrl_c_says_how_to_go_on_and_success_leaves_no_working_files(run, llama, monkeypatch):
    calls = count_calls(monkeypatch, calibration, "gptq", stop_at=4)
    status, _, error = run("quantize", llama, "out", *SMALL, "--max-memory", "50MB")
    assert status == 130 and "Run the same command" in error
    assert run("quantize", llama, "out", *SMALL)[0] == 0 and len(calls) == 9
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize(
    ("kind", "sizes", "flags"),
    [
        ("llama", {}, "--head-bits 4 --max-memory 50MB"),
        ("qwen2", {}, "--method qat --qat-steps 1 --extra-samples 0 --activation-bits 8"),
        ("gpt2", {}, ""),
        ("qwen3_moe", MIXTURE, "--max-memory 50MB"),
    ],
)
def test_a_run_that_was_stopped_after_saving_solves_nothing_again(run, saved_model, monkeypatch, kind, sizes, flags):
    command = ["quantize", saved_model(kind, **sizes), "out", *SMALL, *flags.split(), "--json"]
    with pytest.MonkeyPatch.context() as patch:
        count_calls(patch, quantize_command, "read_manifest", stop_at=1)  # by when the work folder has gone
        assert run(*command)[0] == 130
    before, calls = read_manifest(Path("out")), count_calls(monkeypatch, calibration, "gptq")
    _, printed, error = run(*command)
    assert json.loads(printed) == before  # which holds the hash of every file
    assert not calls and not list(Path("out").glob(".*")) and "an earlier run is here" in error


@pytest.mark.filterwarnings("ignore::hf_gptq_qat.QualityGateWarning")
def test_a_saved_result_serves_only_its_own_inputs_and_only_while_it_is_whole(run, saved_model, monkeypatch):
    source, calls = saved_model(), count_calls(monkeypatch, calibration, "gptq")

    def solved(*flags):
        calls.clear()
        return run("quantize", source, "out", *SMALL, *flags)[0], len(calls)

    assert [solved("--damp", "0.02"), solved(), solved("--max-nll-ratio", "0.5")] == [(0, 8), (0, 8), (3, 0)]
    Path("out/generation_config.json").write_text("{}")
    (source / "chat_template.jinja").write_text("another")
    assert solved() == (0, 0) and Path("out/chat_template.jinja").read_text() == "another"
    weights = Path("out/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert solved() == (0, 8)
    edited = AutoModelForCausalLM.from_pretrained("out")
    edited.model.layers[0].mlp.up_proj.weight_scale.data *= 2
    with pytest.warns(UserWarning, match="have changed"):
        edited.save_pretrained("out")
    assert solved() == (0, 8)


def test_a_second_run_on_one_folder_is_turned_away(run, llama):
    Path("out").mkdir()
    holding = "import filelock\nwith filelock.FileLock('out/.hf-gptq-qat.lock'): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        status, _, error = run("quantize", llama, "out", *SMALL)
        with pytest.raises(FileExistsError, match="another run"):
            quantized(llama, method="rtn").save_pretrained("out")
        other.kill()
    assert status == 1 and "another run is writing" in error
    assert run("quantize", llama, "out", *SMALL)[0] == 0


WORKER = """
import os, sys, torch
from transformers import AutoModelForCausalLM
from hf_gptq_qat import GptqQatConfig, calibration
for index, (folder, settings) in enumerate(torch.load("jobs.pt")):
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=GptqQatConfig(**settings, work_dir="work"))
    torch.save(model.state_dict(), f"{index}-{os.environ['RANK']}.pt")
    model.save_pretrained(f"out{index}")
print("saved", flush=True)
if os.environ["RANK"] == "1":
    calibration.gptq = lambda *_: os._exit(9)
AutoModelForCausalLM.from_pretrained(folder, quantization_config=GptqQatConfig(**settings))
"""


def test_two_processes_share_a_run_and_the_death_of_one_ends_the_other(saved_model, llama, tmp_path, monkeypatch):
    # With rows of two lengths, each process gets one batch. The second has too few tokens to reach every expert.
    uneven = {"dataset": [*token_rows(15, 64), token_rows(1, 3, seed=2)[0]], "eval_dataset": token_rows(64, seed=1)}
    odd = uneven | {"dataset": token_rows(41, 64)}
    wide = saved_model(hidden_size=256, intermediate_size=512)  # chance alone moves a smaller one's KL by 3%
    jobs = [
        (str(wide), odd),
        (str(wide), odd | {"method": "qat", "qat_steps": 2, "max_length": 64}),
        (str(saved_model("qwen3_moe", **MIXTURE)), uneven),
        (str(llama), odd | {"dataset": token_rows(3, 64)}),
    ]
    monkeypatch.chdir(tmp_path)
    torch.save(jobs, "jobs.pt")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    group = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    workers = []
    for rank in range(2):  # by hand, as a launcher would kill the survivor itself
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (group | {"RANK": rank, "LOCAL_RANK": rank}).items():
                patch.setenv(name, str(value))
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            workers.append(subprocess.Popen([sys.executable, "-c", WORKER], **pipes))
    try:
        printed = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("saved" in text for text in printed), printed[0][-2000:] + printed[1][-2000:]
    assert [worker.returncode for worker in workers] == [1, 9]
    for index, (folder, settings) in enumerate(jobs):
        torch.testing.assert_close(*(torch.load(f"{index}-{rank}.pt") for rank in range(2)), atol=0, rtol=0)
        shared = json.loads(Path(f"out{index}/quantization_manifest.json").read_text())
        alone = quantized(folder, **settings).quantization_manifest
        assert shared["evaluation"]["kl"] == pytest.approx(alone["evaluation"]["kl"], rel=0.05), index
        assert shared["data"] == alone["data"] and load_file(f"out{index}/model.safetensors")
        first = next(iter(alone["layers"]))
        assert shared["layers"][first]["tokens"] == alone["layers"][first]["tokens"]
