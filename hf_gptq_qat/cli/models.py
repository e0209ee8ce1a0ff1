"""Load the models that commands name."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_gptq_qat.hf.config import GptqQatConfig


def load(name: str, revision: str, dtype: Any, device: str | None, config: GptqQatConfig | None = None) -> Any:
    _config_of(name, revision)  # for its clearer errors
    options: dict[str, Any] = {} if config is None else {"quantization_config": config}
    return AutoModelForCausalLM.from_pretrained(
        name, revision=revision, dtype=dtype, device_map=choose_device(device), trust_remote_code=False, **options
    )


def choose_device(device: str | None) -> str:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise ValueError(f"--device {device} was asked for, but torch finds no CUDA device")
    return device


def load_base_model(model: Any, device: str | None) -> Any:
    """The Hub model, at the very commit, that `model` was quantized from; None if it came from elsewhere."""
    base = getattr(model, "quantization_manifest", {}).get("base_model")
    return load(base["id"], base["commit"], model.dtype, device) if base and base["commit"] else None


def require_float(name: str, revision: str) -> None:
    if hasattr(_config_of(name, revision), "quantization_config"):
        raise ValueError(f"{name} is already quantized; start from its float original")


def _config_of(name: str, revision: str) -> Any:
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise FileNotFoundError(f"no such model folder: {name}")
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except OSError as error:
        raise OSError(f"{name} could not be opened as a model folder or a Hub model: {error}") from error
