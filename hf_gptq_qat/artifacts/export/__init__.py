"""Write a packed model in another runtime's format, with the codes that it has. One file a format."""

from pathlib import Path
from typing import Any

from hf_gptq_qat.artifacts.export import dense, gguf_file, gptq
from hf_gptq_qat.artifacts.folder import check_writable, staged
from hf_gptq_qat.artifacts.save import write_processor
from hf_gptq_qat.model.task import Task, task_of

FORMATS = {"gguf": gguf_file, "gptq": gptq, "dense": dense}


def objection(model: Any, name: str) -> str | None:
    """Why format `name` cannot hold this model, if it cannot."""
    if model.hf_quantizer.quantization_config.activation_bits:
        return "it has no place for the scales of 8-bit activations"
    if name != "dense" and task_of(model) is not Task.CAUSAL:
        return "only causal language models are written"
    return FORMATS[name].objection(model)


def check_out(out: Path, name: str) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FileExistsError(f"{out} already exists, and an export never overwrites; choose another")
    check_writable(out.parent if _is_file(out, name) else out)


def export(model: Any, out: Path, name: str) -> Path:
    """Returns what was written. The model is used up."""
    check_out(out, name)
    if reason := objection(model, name):
        raise ValueError(f"the {name} format cannot hold this model: {reason}")
    if name != "gguf":
        with staged(out, set()) as new:
            write_processor(model, new)
            if (tokenizer := model.hf_quantizer.tokenizer) is not None:
                tokenizer.save_pretrained(new)
            FORMATS[name].write(model, new)
        return out
    file = out if _is_file(out, name) else out / "model.gguf"
    with staged(file.parent, set()) as new:
        gguf_file.write(model, new / file.name)
    return file


def _is_file(out: Path, name: str) -> bool:
    return name == "gguf" and out.suffix.lower() == ".gguf" and not out.is_dir()
