"""Rows for all that is not a causal model's plain text: dicts of the model's inputs, each a batch of one."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_gptq_qat.data.columns import LABELS, named
from hf_gptq_qat.data.sources import MEDIA, NO_TOKENIZER, Document, Record
from hf_gptq_qat.model.task import UNLABELLED, UNSCORED, Batch, Task, as_batch, task_of
from hf_gptq_qat.progress import progress

Example = dict[str, Tensor]

MASKED_SHARE = 0.15
ANSWER_TOKENS = 64


def examples_of(document: Document, model: Any, tokenizer: Any, length: int) -> Iterator[Example]:
    """Without padding, so that nothing later needs a mask."""
    record = document if isinstance(document, Record) else Record(document, {})
    inputs = dict(record.columns)
    if isinstance(record.text, str):
        if tokenizer is None:
            raise ValueError(NO_TOKENIZER)
        inputs = {**inputs, **tokenizer(record.text, truncation=True, max_length=length)}
    elif isinstance(record.text, list):
        raise ValueError(f"{type(model).__name__} reads no chats: pass plain text, or a processor's output")
    elif record.text is not None:
        inputs["input_ids"] = record.text
    if model.main_input_name not in inputs:
        raise ValueError(f"{type(model).__name__} reads {model.main_input_name}: pass its processor's output")
    labels = next((inputs[name] for name in named(inputs, LABELS)), None)
    accepted = {*inspect.signature(model.forward).parameters, *MEDIA} - {"labels"}
    batch = {name: _tensor(name, value, model) for name, value in inputs.items() if name in accepted}
    if (labels := _labels(labels, model, tokenizer, length)) is not None:
        batch["labels"] = labels
    main = model.main_input_name
    if batch[main].dim() == MEDIA.get(main, 1):
        batch = {name: tensor if _has_batch(name, tensor) else tensor[None] for name, tensor in batch.items()}
    for example in _one_by_one(batch, main):
        yield _unpadded(example, main, length, task_of(model))


def _has_batch(name: str, tensor: Tensor) -> bool:
    """Beside one text there may be several images."""
    return name in MEDIA and tensor.dim() > MEDIA[name]


def _tensor(name: str, value: Any, model: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} is not an array of numbers: pad the batch, or pass one example at a time") from None
    return tensor.to(model.dtype) if tensor.is_floating_point() else tensor


def _labels(value: Any, model: Any, tokenizer: Any, length: int) -> Tensor | None:
    """Those that line up with the model's outputs."""
    task, kind = task_of(model), type(model).__name__
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if task is Task.SEQUENCE and isinstance(value, str):
        return torch.tensor(tokenizer(text_target=value, truncation=True, max_length=length)["input_ids"])
    if task is Task.CLASSES and "Classification" in kind:
        if isinstance(value, str):
            names = {str(index): index for index in (UNLABELLED, *model.config.id2label)}
            names |= {name.lower(): index for index, name in model.config.id2label.items()}
            if (value := names.get(text := value.strip().lower())) is None:
                raise ValueError(f"the label {text!r} is none of the model's: {', '.join(names)}")
        labels = _tensor("labels", value, model).long()
        if (labels >= model.config.num_labels).any():
            raise ValueError(f"the label {int(labels.max())} is beyond the model's {model.config.num_labels} classes")
        return labels
    if task in (Task.SEQUENCE, Task.MASKED) and not isinstance(value, str):
        labels = _tensor("labels", value, model).long()
        return labels if labels.dim() else None  # a class, which is not what this model predicts
    return None


def _one_by_one(batch: Example, main: str) -> Iterable[Example]:
    count = len(batch[main])
    if all(tensor.dim() and len(tensor) == count for tensor in batch.values()):
        return ({name: tensor[index : index + 1] for name, tensor in batch.items()} for index in range(count))
    if not batch.get("attention_mask", torch.ones(1)).all():
        raise ValueError("this batch is padded, and its images cannot be told apart: pass one example at a time")
    return [batch]


def _unpadded(example: Example, main: str, length: int, task: Task) -> Example:
    own = {name for name in example if name.startswith("decoder_") or (name == "labels" and task is Task.SEQUENCE)}
    for prefix, names, anchor in (("", example.keys() - own, main), ("decoder_", own, "decoder_input_ids")):
        if anchor not in example or example[anchor].shape[:-1] != (1,):
            continue
        kept = example.get(f"{prefix}attention_mask", torch.ones_like(example[anchor]))[0].bool().clone()
        if example.keys().isdisjoint(MEDIA):  # cutting might part an image from its placeholders
            kept &= kept.cumsum(0) <= length
        alike = {name for name in names if example[name].shape == example[anchor].shape}
        example = {name: tensor[:, kept] if name in alike else tensor for name, tensor in example.items()}
    return example


def signature(row: Batch) -> Tensor:
    """Token ids that stand for a row when splits are compared or hashed."""
    if isinstance(row, Tensor):
        return row
    if row.keys().isdisjoint(MEDIA):
        return row["input_ids"].flatten()
    digest = hashlib.sha256()
    for name in sorted(row.keys() & {"input_ids", *MEDIA}):
        digest.update(row[name].float().contiguous().numpy().data)
    return torch.tensor(list(digest.digest()[:16]))


def add_targets(model: Any, tokenizer: Any, rows: list[Batch], seed: int) -> list[Batch]:
    """Give each example something to predict. For an encoder-decoder that may take the float model's own answer."""
    task, generator = task_of(model), torch.Generator().manual_seed(seed)
    if task in (Task.CLASSES, Task.VECTORS) or all(isinstance(row, Tensor) for row in rows):
        return rows
    done: list[Batch] = []
    with progress("Preparing targets", len(rows), "row") as bar:
        for row in rows:
            if isinstance(row, Tensor):
                done.append(row)
            elif task is Task.CAUSAL:
                done.append(_with_next_tokens(row, model))
            else:
                done.append(_with_masks(row, tokenizer, generator) if task is Task.MASKED else _with_answer(row, model))
            bar.update()
    return done


def _with_next_tokens(example: Example, model: Any) -> Example:
    labels = example["input_ids"].roll(-1, 1)
    labels[:, -1] = UNSCORED
    for medium in ("image", "video", "audio"):
        if (placeholder := getattr(model.config, f"{medium}_token_id", None)) is not None:
            labels[labels == placeholder] = UNSCORED
    return example | {"labels": labels}


def _with_masks(example: Example, tokenizer: Any, generator: torch.Generator) -> Example:
    ids = example["input_ids"]
    if "labels" in example:
        return example
    if getattr(tokenizer, "mask_token_id", None) is None:
        raise ValueError("a masked language model needs a tokenizer with a mask token, or rows with labels")
    draws = torch.rand(ids.shape, generator=generator) + torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
    masked = (draws < MASKED_SHARE) | (draws == draws.min())
    return example | {
        "input_ids": ids.masked_fill(masked, tokenizer.mask_token_id),
        "labels": ids.where(masked, UNSCORED),
    }


def _with_answer(example: Mapping[str, Tensor], model: Any) -> Example:
    if "decoder_input_ids" in example:
        return {"labels": torch.full_like(example["decoder_input_ids"], UNLABELLED), **example}
    if "labels" in example:
        labels = example["labels"][example["labels"] != UNSCORED][None]
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            shifted = model.prepare_decoder_input_ids_from_labels(labels=labels)
        else:
            start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
            labels = labels[:, 1:] if labels[0, 0] == start[0, 0] else labels  # Whisper's tokenizer writes it too
            shifted = torch.cat([start, labels[:, :-1]], 1)
        return {**example, "decoder_input_ids": shifted, "labels": labels}
    inputs: Any = as_batch(dict(example), model.device)
    greedy = {"do_sample": False, "num_beams": 1, "min_length": 0, "return_dict_in_generate": True}
    answer = model.generate(**inputs, max_length=ANSWER_TOKENS, **greedy).sequences[:, :-1].cpu()
    return _with_answer({**example, "decoder_input_ids": answer}, model)
