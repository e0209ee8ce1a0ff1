"""Turn documents into rows of token ids, and rows into batches. No row is ever padded."""

import hashlib
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat.data.examples import examples_of, signature
from hf_gptq_qat.data.sources import NO_TOKENIZER, Chat, Document, Record
from hf_gptq_qat.model.task import Batch, Task, task_of

STEP_TOKENS = 1024


def row_length(model: PreTrainedModel, max_length: int) -> int:
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if context and any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        context -= 2  # RoBERTa and its kin count positions from the padding token's id
    return min(max_length, context) if context and context > 0 else max_length


def vocabulary_size(model: PreTrainedModel) -> int:
    embedding = model.get_input_embeddings()
    return getattr(embedding, "num_embeddings", None) or len(embedding.get_parameter("weight"))


def opening_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, if this tokenizer starts texts with one."""
    adds_bos = tokenizer is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    return [tokenizer.bos_token_id] if adds_bos else []


def tokenize(documents: Iterable[Document], model: PreTrainedModel, tokenizer: Any, max_length: int) -> Iterator[Batch]:
    """Rows of at least two tokens, which is the least that can be scored."""
    length, causal = row_length(model, max_length), task_of(model) is Task.CAUSAL
    vocabulary = vocabulary_size(model) if model.main_input_name == "input_ids" else math.inf
    for part in _windows(documents, tokenizer, length) if causal else documents:
        for row in [part] if causal and isinstance(part, Tensor) else examples_of(part, model, tokenizer, length):
            ids = row if isinstance(row, Tensor) else row.get("input_ids", torch.zeros(0))
            if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
                raise ValueError(f"token id {int(outside[0])} is outside the model's vocabulary of {vocabulary}")
            if size(row) > 1:
                yield row


def size(row: Batch) -> int:
    """Its tokens. Sound counts a token a frame, and an image one a patch of 16 by 16."""
    if isinstance(row, Tensor):
        return row.numel()
    if "input_ids" in row:
        return row["input_ids"].numel()
    numbers_a_token = {"input_features": 160, "input_values": 320, "pixel_values": 768}
    return sum(row[name].numel() // numbers for name, numbers in numbers_a_token.items() if name in row)


def _windows(documents: Iterable[Document], tokenizer: Any, length: int) -> Iterator[Tensor | Record]:
    """Texts are packed end to end, one a line. A chat or a row of ids starts a row of its own."""
    opening = opening_tokens(tokenizer)
    room = length - len(opening)
    pending: list[int] = []
    for document in documents:
        if isinstance(document, Record):
            yield document
        elif isinstance(document, Tensor):
            yield from document.split(length)
        elif tokenizer is None:
            raise ValueError(NO_TOKENIZER)
        elif isinstance(document, str):
            pending += _encode(tokenizer, document + "\n")
            full = len(pending) // room * room
            yield from (torch.tensor(opening + pending[start : start + room]) for start in range(0, full, room))
            del pending[:full]
        else:
            yield from torch.tensor(_encode(tokenizer, _render(tokenizer, document))).split(length)
    if pending:
        yield torch.tensor(opening + pending)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _render(tokenizer: Any, chat: Chat) -> str:
    if not tokenizer.chat_template:
        raise ValueError("the dataset holds chats, but the tokenizer has no chat template: pass plain text")
    return tokenizer.apply_chat_template(chat, tokenize=False)


def chat_opening(tokenizer: Any) -> list[int]:
    """What the chat template writes before the user's first word; nothing if there is no template."""
    if tokenizer is None or not tokenizer.chat_template:
        return []
    mark = "PLACEHOLDER"
    before, found, _ = _render(tokenizer, [{"role": "user", "content": mark}]).partition(mark)
    return _encode(tokenizer, before) if found else []


def batches(rows: list[Batch], device: torch.device, tokens: int) -> list[Batch]:
    """Rows of equal shape, stacked."""
    by_shape: dict[Any, list[Any]] = {}
    for row in sorted(rows, key=size):
        shape = row.shape if isinstance(row, Tensor) else frozenset((name, part.shape) for name, part in row.items())
        by_shape.setdefault(shape, []).append(row)
    return [
        _stacked(alike[start : start + count], device)
        for alike in by_shape.values()
        for count in [max(1, tokens // size(alike[0]))]
        for start in range(0, len(alike), count)
    ]


def _stacked(rows: list[Any], device: torch.device) -> Batch:
    if isinstance(rows[0], Tensor):
        return torch.stack(rows).to(device)
    return {name: torch.cat([row[name] for row in rows]).to(device) for name in rows[0]}


def shuffled_batches(rows: list[Batch], device: torch.device, seed: int) -> list[Batch]:
    """Of the same size on every device, so that a step means the same everywhere."""
    chance = random.Random(seed)
    stacked = batches(chance.sample(rows, len(rows)), device, STEP_TOKENS)
    return chance.sample(stacked, len(stacked))


def describe(rows: list[Batch]) -> dict[str, Any]:
    """Counts and a hash, which identify the rows and give away none of their text."""
    digest = hashlib.sha256(repr([signature(row).tolist() for row in rows]).encode())
    return {"rows": len(rows), "tokens": sum(map(size, rows)), "sha256": digest.hexdigest()}
