import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conftest import quantized

SMALL = ("--dataset", "text.txt", "--num-samples", 8)


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {"hidden_size": 72}), ("mixtral", {}), ("gpt2", {})])
def test_a_dry_run_needs_no_weights_and_foretells_the_real_one(run, saved_model, kind, sizes):
    folder = saved_model(kind, **sizes)
    shutil.copytree(folder, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    status, printed, error = run("quantize", "bare", "out", *SMALL, "--dry-run", "--json")
    assert status == 0 and not Path("out").exists(), error
    forecast, manifest = json.loads(printed), json.loads(run("quantize", folder, "out", *SMALL, "--json")[1])
    assert forecast["left_in_float"] == manifest["left_in_float"]
    assert all(one.items() <= manifest["layers"][name].items() for name, one in forecast["layers"].items())
    assert forecast["output_bytes"] == pytest.approx(Path("out/model.safetensors").stat().st_size, rel=0.03)
    assert "float: outside the blocks" in run("quantize", "bare", "new", "--dry-run")[1]


def test_bad_text_and_a_full_disk_are_found_before_the_weights_are_read(run, llama, monkeypatch):
    shutil.copytree(llama, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("empty.txt").touch()
    assert "dataset is empty" in run("quantize", "bare", "out", "--dataset", "empty.txt")[2]
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "MB free" in run("quantize", "bare", "out")[2]


@pytest.mark.parametrize("damage", ["missing", "shape"])
def test_a_damaged_float_tensor_is_refused_too(llama, tmp_path, damage):
    quantized(llama, method="rtn").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    norm = tensors.pop("model.norm.weight")
    save_file(tensors | ({"model.norm.weight": norm[:5]} if damage == "shape" else {}), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=rf"model\.norm\.weight .*{damage}"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_stale_shard_index_is_named(llama, tmp_path):
    quantized(llama, method="rtn").save_pretrained(tmp_path, max_shard_size="150KB")
    index = json.loads((file := tmp_path / "model.safetensors.index.json").read_text())
    last = max(index["weight_map"].values())
    file.write_text(json.dumps(index | {"weight_map": {k: v for k, v in index["weight_map"].items() if v != last}}))
    with pytest.raises(ValueError, match="is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    file.write_text(json.dumps(index))
    (tmp_path / last).unlink()
    with pytest.raises(OSError, match=last):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_models_own_code_runs_only_when_allowed(run, llama):
    shutil.copytree(llama, "custom")
    Path("custom/code.py").write_text(
        "import pathlib, transformers\n"
        "pathlib.Path('ran').touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads(Path("custom/config.json").read_text())
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    own = {"model_type": "custom", "auto_map": classes, "architectures": ["Model"]}
    Path("custom/config.json").write_text(json.dumps(config | own))
    status, _, error = run("quantize", "custom", "out", *SMALL)
    assert status == 1 and "--trust-remote-code" in error and not Path("ran").exists()
    status, _, error = run("quantize", "custom", "out", *SMALL, "--trust-remote-code")
    assert status == 0 and Path("ran").exists(), error


STATE = """
import logging, os, random, sys, warnings
import numpy, torch, transformers
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(max_new_tokens=1)
transformers.AutoTokenizer.from_pretrained(sys.argv[1])

def state():
    return {
        "environment": dict(os.environ),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "logging": (logging.root.manager.disable, logging.root.level, transformers.logging.get_verbosity()),
        "bars": transformers.logging.is_progress_bar_enabled(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "precision": (torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision),
        "process": (os.getcwd(), sys.getrecursionlimit(), warnings.showwarning, __import__("csv").field_size_limit()),
    }

before = state()
from hf_gptq_qat import GptqQatConfig
config = GptqQatConfig(method="qat", num_samples=4, max_length=16, qat_steps=1)
AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=config).save_pretrained(sys.argv[2])
after = state()
assert before == after, [name for name in before if before[name] != after[name]]
"""


def test_importing_and_running_leave_the_process_as_it_was(llama, tmp_path):
    done = subprocess.run([sys.executable, "-c", STATE, llama, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
