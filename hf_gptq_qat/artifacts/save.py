"""`save_pretrained` and `push_to_hub` for a quantized model: weights, tokenizer, card and manifest, all or nothing."""

import json
import os
import shutil
import tempfile
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

from hf_gptq_qat.artifacts.card import CARD_FILE, read_card, render_card
from hf_gptq_qat.artifacts.folder import check_destination, check_writable, clear_after_kill, staged
from hf_gptq_qat.artifacts.hub import Upload, check_gate, push_folder
from hf_gptq_qat.artifacts.manifest import MANIFEST_FILE, still_true, write_manifest
from hf_gptq_qat.data.origin import load_tokenizer
from hf_gptq_qat.model.layers import edited_layers, has_adapters
from hf_gptq_qat.workspace import locked

SHARD_SIZE = "5GB"


def save_checkpoint(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    """Takes the options of `PreTrainedModel.save_pretrained`, and with `push_to_hub` those of an `Upload`."""
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves the adapter alone
        options |= {"is_main_process": is_main_process, "push_to_hub": push_to_hub}
        return type(model).save_pretrained(model, save_directory, **options)
    if not model.should_save_on_this_rank(is_main_process):
        return
    folder = Path(save_directory)
    wishes = {field.name: options.pop(field.name) for field in fields(Upload) if field.name in options}
    check_writable(folder)
    with locked(folder):
        clear_after_kill(folder)
        _write(model, folder, options)
    model.hf_quantizer.workspace.clear()
    if push_to_hub:
        push_folder(folder, _upload(model, **{"repo_id": folder.absolute().name} | wishes))


def push_checkpoint(model: Any, repo_id: str, *, max_shard_size: int | str | None = None, **options: Any) -> Any:
    """Takes the options of `PreTrainedModel.push_to_hub`, and `force`. Returns the commit."""
    if getattr(model, "_hf_peft_config_loaded", False):
        return type(model).push_to_hub(model, repo_id, **options)
    if not model.should_save_on_this_rank(True):
        return None
    upload = _upload(model, repo_id, **options)
    check_gate(still_true(model.quantization_manifest, model), upload)
    with tempfile.TemporaryDirectory() as folder:
        _write(model, Path(folder), {"max_shard_size": max_shard_size or SHARD_SIZE})
        commit = push_folder(Path(folder), upload)
    model.hf_quantizer.workspace.clear()
    return commit


def _upload(model: Any, repo_id: str, tags: str | list[str] | None = None, **options: Any) -> Upload:
    given = [tags] if isinstance(tags, str) else tags or []
    return Upload(repo_id, tags=[*(model.model_tags or ()), *given], **options)


def _write(model: Any, folder: Path, options: dict[str, Any]) -> None:
    if has_adapters(model):
        raise ValueError("this model's layers are wrapped in adapters: save the PEFT model, or call convert on it")
    if edited_layers(model):
        raise ValueError("weights have been merged into packed layers: call hf_gptq_qat.convert(model) to pack them")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("an offloaded model cannot be saved: load it without offloading")
    outdated = check_destination(folder)
    users_own = {file.name for file in folder.glob("*")} - outdated
    tokenizer = model.hf_quantizer.tokenizer
    in_place = folder.resolve() == model.hf_quantizer.origin.folder.resolve()
    if tokenizer is None and "tokenizer_config.json" in outdated and in_place:
        raise FileExistsError(f"the tokenizer in {folder} did not load, and saving there would lose it; choose another")
    if tokenizer is not None and "tokenizer_config.json" in users_own:
        theirs = load_tokenizer(str(folder))
        if theirs is None or not tokenizer.get_vocab().items() <= theirs.get_vocab().items():
            raise FileExistsError(f"{folder} holds another model's tokenizer; choose another folder")
        tokenizer = None
    manifest = still_true(model.quantization_manifest, model)
    if manifest["evaluation"] != model.quantization_manifest["evaluation"]:
        warnings.warn("the weights have changed since they were evaluated, so no evaluation is saved", stacklevel=2)
    model.quantization_manifest = manifest

    with staged(folder, outdated) as new:
        # Tensors keep the names that they have in memory, which are the ones in the config.
        options = {"max_shard_size": SHARD_SIZE, **options, "save_original_format": False}
        type(model).save_pretrained(model, new, **options)
        for shard in new.glob("*.safetensors"):
            _sort_metadata(shard)
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        write_processor(model, new)
        for file in list(new.iterdir()):
            if file.name in users_own:
                shutil.rmtree(file) if file.is_dir() else file.unlink()
        write_manifest(manifest, new)
        (new / CARD_FILE).write_text(render_card(manifest, read_card(folder)), "utf-8")


def _sort_metadata(shard: Path) -> None:
    """safetensors writes it in a random order, which would give the same model another hash at each save."""
    with shard.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


def write_processor(model: Any, folder: Path) -> None:
    for name, content in model.hf_quantizer.processor_files.items():
        (folder / name).write_bytes(content)


def save_in_training(model: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
    """The stock `save_pretrained`, for a model between `prepare_qat` and `convert`, which `Trainer` resumes from."""
    if (Path(save_directory) / MANIFEST_FILE).exists():
        raise FileExistsError(f"{save_directory} holds a quantized model: call convert first, or choose another folder")
    if "state_dict" not in options:  # which `Trainer` passes for its checkpoints
        warnings.warn("this saves the training state, in float: for an INT4 model, call convert first", stacklevel=2)
    # `Trainer` looks for the names that tensors have in memory.
    type(model).save_pretrained(model, save_directory, *args, **{"save_original_format": False, **options})
