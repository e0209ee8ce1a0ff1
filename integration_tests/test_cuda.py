"""Each path on a GPU, against the same on the CPU. The tests of the commands also use a GPU where there is one."""

import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from conftest import quantized, token_rows, trainer
from hf_gptq_qat import GptqQatConfig, calibration, convert, evaluate, prepare_qat
from hf_gptq_qat.model import variables
from hf_gptq_qat.model.offload import is_offloaded
from integration_tests.test_scale import MIXTURE, UNTRAINED, assert_same, count_calls
from integration_tests.test_tasks import CASES, save_tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda", 0)
TEXT = {"dataset": token_rows(32, 64), "eval_dataset": token_rows(16, seed=1)}
BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
QAT = {"method": "qat", "qat_steps": 2, "extra_samples": 2, "max_length": 64}


def on_gpu(folder, placement=None, **settings):
    config = GptqQatConfig(**TEXT | settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **placement or {"device_map": GPU})


def kl(model):
    return model.quantization_manifest["evaluation"]["kl"]


@torch.no_grad()
def assert_agree(first, second, ids):
    found, expected = (model(ids.to(model.device)).logits.float().cpu() for model in (first, second))
    # The median, as rounding may send a token to another expert.
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < (1e-4 if first.dtype is torch.float32 else 0.03)


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("llama", {}, {}),
        ("llama", BF16, {"head_bits": 4}),
        ("llama", BF16, {"dataset": None, "num_samples": 32, "max_length": 64}),
        ("llama", BF16, {"method": "rtn", "activation_bits": 8}),
        ("qwen2", FP16, {"group_size": 32, "symmetric": True}),
        ("qwen2", BF16, QAT),
        ("llama", {}, {"bits": 8, "group_size": -1}),
        ("gpt2", {}, {"group_size": "tensor"}),
        ("gpt2", FP16, QAT),
        ("qwen3_moe", MIXTURE, {}),
        ("qwen3_moe", MIXTURE | BF16, QAT),
    ],
)
def test_a_run_is_as_good_as_on_the_cpu_and_its_checkpoint_loads_on_both(saved_model, tmp_path, kind, sizes, settings):
    folder = saved_model(kind, **sizes)
    model = on_gpu(folder, **settings)
    assert {parameter.device for parameter in model.parameters()} == {GPU}
    assert kl(model) == pytest.approx(kl(quantized(folder, **TEXT | settings)), rel=0.2)
    assert {name.split("_")[0] for name in model.quantization_manifest["evaluation"]["kernels"]} == {GPU.type}
    assert evaluate(model, TEXT["eval_dataset"], folder)["kl"] == pytest.approx(kl(model), rel=1e-3)
    model.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=GPU), model)
    moved = AutoModelForCausalLM.from_pretrained(tmp_path)
    for length in 1, 3, 20, 100:
        assert_agree(model, moved, token_rows(3, length))
    assert_agree(model, moved.to(GPU), token_rows(1, 1))


@pytest.mark.parametrize("host_memory", ["1GB", "1KB"])
@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("llama", BF16, {"dataset": None, "num_samples": 8, "max_length": 32, "head_bits": 4}),
        ("llama", {}, {"method": "rtn", "blocks": [1], "activation_bits": 8}),
        ("gpt2", {}, {}),
        ("qwen3_moe", MIXTURE, {}),
        ("qwen2", BF16, UNTRAINED),
    ],
)
def test_a_streamed_run_gives_the_same_model(saved_model, tmp_path, monkeypatch, kind, sizes, settings, host_memory):
    folder = saved_model(kind, num_hidden_layers=5, **sizes)
    expected = on_gpu(folder, **settings)
    monkeypatch.setattr(variables, "SMALLEST", 1000)
    placement = {"device_map": "auto", "max_memory": {0: "50MB", "cpu": host_memory}, "offload_folder": tmp_path / "o"}
    model = on_gpu(folder, placement, **settings)
    assert_same(model, expected)
    assert kl(model) == pytest.approx(kl(expected), rel=1e-3)
    model.save_pretrained(tmp_path / "out")
    if kind != "gpt2":
        places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0)
        places["model.layers"] = "cpu" if host_memory == "1GB" else "disk"
        loaded = AutoModelForCausalLM.from_pretrained(
            tmp_path / "out", device_map=places, offload_folder=tmp_path / "o"
        )
        ids = token_rows(1).to(GPU)
        assert is_offloaded(loaded) and torch.equal(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("settings", [{"head_bits": 8}, QAT], ids=["gptq", "qat"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(saved_model, tmp_path, monkeypatch, settings):
    folder = saved_model(**BF16)
    count_calls(monkeypatch, calibration, "gptq", stop_at=5)
    with pytest.raises(KeyboardInterrupt):
        on_gpu(folder, work_dir=tmp_path, **settings)
    assert_same(on_gpu(folder, work_dir=tmp_path, **settings), on_gpu(folder, **settings))


@pytest.mark.parametrize("route", ["qat", "lora"])
def test_fine_tuning_returns_int4(saved_model, tmp_path, route):
    folder, rows = saved_model(**BF16), token_rows(8)
    model = on_gpu(folder)
    before = evaluate(model, rows)["quantized_nll"]
    adapter = LoraConfig(target_modules="all-linear", lora_alpha=32)
    tuned = prepare_qat(model) if route == "qat" else get_peft_model(model, adapter)
    trainer(tuned, tmp_path / "run", use_cpu=False, bf16=True).train()
    text = {"reference": folder, "eval_dataset": rows} if route == "qat" else TEXT
    convert(tuned, **text).save_pretrained(tmp_path / "out")
    assert evaluate(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), rows)["quantized_nll"] < before - 0.2


@pytest.mark.parametrize("method", ["gptq", "qat"])
@pytest.mark.parametrize("name", CASES)
def test_other_tasks(tmp_path, name, method):
    kind = save_tiny(name, tmp_path)
    config = GptqQatConfig(method=method, dataset=CASES[name][0], num_samples=16, qat_steps=1, extra_samples=0)
    figures = kind.from_pretrained(tmp_path, quantization_config=config, device_map=GPU).quantization_manifest
    assert 0 < figures["evaluation"].get("kl", figures["evaluation"].get("relative_error")) < 0.1


def test_a_static_cache_compiles_and_writes_the_same_text(llama):
    model, ids = on_gpu(llama, method="rtn", head_bits=4), token_rows(2, 5).to(GPU)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    assert torch.equal(model.generate(ids, **options, cache_implementation="static"), model.generate(ids, **options))
    assert hasattr(model, "_compiled_call")


WORKER = """
import sys, torch
from transformers import AutoModelForCausalLM
from hf_gptq_qat import GptqQatConfig
rank, work = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{work}/group", world_size=2, rank=rank)
folder, device, settings = torch.load(f"{work}/job.pt")
model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=GptqQatConfig(**settings), device_map=device)
torch.save((model.state_dict(), model.quantization_manifest["evaluation"]["kl"]), f"{work}/{rank}.pt")
"""


def test_two_processes_share_a_run(saved_model, tmp_path):
    """On one GPU, which NCCL does not allow."""
    folder = saved_model(hidden_size=256, intermediate_size=512)
    settings = QAT | {"dataset": token_rows(41, 64), "eval_dataset": token_rows(64, seed=1)}
    torch.save((str(folder), GPU, settings), tmp_path / "job.pt")
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first[1] == pytest.approx(kl(on_gpu(folder, **settings)), rel=0.05)
