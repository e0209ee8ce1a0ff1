"""Load the models that commands name."""

import os
from pathlib import Path
from typing import Any

import click
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from hf_gptq_qat.artifacts.hub import WEIGHT_FILES
from hf_gptq_qat.artifacts.layout import MARKER
from hf_gptq_qat.artifacts.manifest import MANIFEST_FILE, read_manifest
from hf_gptq_qat.artifacts.source import require_float
from hf_gptq_qat.cli.options import TRUST
from hf_gptq_qat.data.origin import load_tokenizer
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.model.task import class_for


def load(
    name: str,
    revision: str,
    dtype: Any,
    device: str | None,
    config: GptqQatConfig | None = None,
    only_ours: bool = False,
    **placement: Any,
) -> Any:
    settings = _config_of(name, revision)
    if only_ours and MARKER not in getattr(settings, "quantization_config", {}):
        raise ValueError(f"{name} is not a checkpoint of hf_gptq_qat")
    options = {"device_map": choose_device(device)} | placement | ({"quantization_config": config} if config else {})
    try:
        return class_for(settings).from_pretrained(
            name, revision=revision, dtype=dtype, trust_remote_code=_trusts(), **options
        )
    except SafetensorError as error:
        raise OSError(f"the weights of {name} are damaged or incomplete, so fetch them again: {error}") from error


def load_original(name: str, dtype: Any, device: str | None) -> Any:
    """For `--reference`."""
    require_float_model(name, "main")
    return load(name, "main", dtype, device)


def load_skeleton(name: str, revision: str, dtype: str) -> Any:
    """The model with no weights."""
    settings = _config_of(name, revision)
    kind = class_for(settings)
    options = {"dtype": (settings.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)}
    with torch.device("meta"):
        if kind is AutoModelForCausalLM:
            model = kind.from_config(settings, trust_remote_code=_trusts(), **options)
        else:
            model = kind._from_config(settings, **options)
    return model


def _trusts() -> bool:
    return click.get_current_context().meta.get(TRUST, False)


def checkpoint_folder(name: str, revision: str) -> Path:
    """A local folder, or the files that the manifest of a Hub repo lists, all from one commit."""
    if os.path.isdir(name) or name.startswith((".", "/", "~")):
        return Path(name)
    try:
        folder = Path(hf_hub_download(name, MANIFEST_FILE, revision=revision)).parent
    except Exception as error:
        raise OSError(f"{name} is neither a folder nor a Hub repo with a {MANIFEST_FILE}: {error}") from error
    wanted = [*read_manifest(folder)["files"], *WEIGHT_FILES[:3]]
    return Path(snapshot_download(name, revision=folder.name, allow_patterns=wanted))


def choose_device(device: str | None) -> str:
    device = device or (f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    try:
        torch.device(device)
    except RuntimeError:
        raise ValueError(f"--device takes a name such as cpu, cuda or cuda:1, not {device}") from None
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise ValueError(f"--device {device} was asked for, but torch finds no CUDA device")
    return device


def load_base_model(model: Any, device: str | None) -> Any:
    """The Hub model, at the very commit, that `model` was quantized from; None if it came from elsewhere."""
    base = getattr(model, "quantization_manifest", {}).get("base_model")
    return load(base["id"], base["commit"], model.dtype, device) if base and base["commit"] else None


def require_float_model(name: str, revision: str) -> None:
    require_float(_config_of(name, revision).to_dict(), name)


def tokenizer_of(name: str, revision: str) -> Any:
    return load_tokenizer(name, _trusts(), revision=revision)


def _config_of(name: str, revision: str) -> Any:
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise FileNotFoundError(f"no such model folder: {name}")
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=_trusts())
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} comes with code of its own: read it, then pass --trust-remote-code") from error
        raise
    except OSError as error:
        raise OSError(f"{name} could not be opened as a model folder or a Hub model: {error}") from error
