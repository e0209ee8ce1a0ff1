"""`save_pretrained` for a quantized model: weights, tokenizer, card and manifest, all or nothing."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from hf_gptq_qat.artifacts.card import CARD_FILE, render_card
from hf_gptq_qat.artifacts.folder import check_destination, staged
from hf_gptq_qat.artifacts.manifest import MANIFEST_FILE, still_true, write_manifest
from hf_gptq_qat.data.origin import load_tokenizer
from hf_gptq_qat.model.layers import edited_layers, has_adapters

SHARD_SIZE = "5GB"


def save_checkpoint(
    model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
) -> None:
    """Takes the options of `PreTrainedModel.save_pretrained`, except `push_to_hub`."""
    if options.get("push_to_hub"):
        raise ValueError("push_to_hub=True is not supported yet: save the model, then upload its folder")
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves the adapter alone
        return type(model).save_pretrained(model, save_directory, is_main_process=is_main_process, **options)
    if has_adapters(model):
        raise ValueError("this model's layers are wrapped in adapters: save the PEFT model, or call convert on it")
    if edited_layers(model):
        raise ValueError("weights have been merged into packed layers: call hf_gptq_qat.convert(model) to pack them")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("an offloaded model cannot be saved: load it without offloading")
    if not model.should_save_on_this_rank(is_main_process):
        return
    folder = Path(save_directory)
    outdated = check_destination(folder)
    users_own = {file.name for file in folder.glob("*")} - outdated
    tokenizer = model.hf_quantizer.tokenizer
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
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        for file in list(new.iterdir()):
            if file.name in users_own:
                shutil.rmtree(file) if file.is_dir() else file.unlink()
        write_manifest(manifest, new)
        card = folder / CARD_FILE
        (new / CARD_FILE).write_text(render_card(manifest, card.read_text("utf-8") if card.exists() else None), "utf-8")


def save_in_training(model: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
    """The stock `save_pretrained`, for a model between `prepare_qat` and `convert`, which `Trainer` resumes from."""
    if (Path(save_directory) / MANIFEST_FILE).exists():
        raise FileExistsError(f"{save_directory} holds a quantized model: call convert first, or choose another folder")
    # `Trainer` looks for the names that tensors have in memory.
    type(model).save_pretrained(model, save_directory, *args, **{"save_original_format": False, **options})
