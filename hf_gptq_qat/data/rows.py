"""Turn documents into rows of token ids, and rows into batches. No row is ever padded."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat.data.sources import Chat, Document

STEP_TOKENS = 1024


def row_length(model: PreTrainedModel, max_length: int) -> int:
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return min(max_length, context) if context and context > 0 else max_length


def vocabulary_size(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().get_parameter("weight"))


def opening_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, if this tokenizer starts texts with one."""
    adds_bos = tokenizer is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    return [tokenizer.bos_token_id] if adds_bos else []


def tokenize(
    documents: Iterable[Document], model: PreTrainedModel, tokenizer: Any, max_length: int
) -> Iterator[Tensor]:
    """Rows of at least two tokens, which is the least that can be scored."""
    vocabulary = vocabulary_size(model)
    for row in _windows(documents, tokenizer, row_length(model, max_length)):
        if len(outside := row[(row < 0) | (row >= vocabulary)]):
            raise ValueError(f"token id {int(outside[0])} is outside the model's vocabulary of {vocabulary}")
        if len(row) > 1:
            yield row


def _windows(documents: Iterable[Document], tokenizer: Any, length: int) -> Iterator[Tensor]:
    """Texts are packed end to end, one a line. A chat or a row of ids starts a row of its own."""
    opening = opening_tokens(tokenizer)
    room = length - len(opening)
    pending: list[int] = []
    for document in documents:
        if isinstance(document, Tensor):
            yield from document.split(length)
        elif tokenizer is None:
            raise ValueError("text needs a tokenizer, and the model came with none: pass tokenizer=, or token ids")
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


def batches(rows: list[Tensor], device: torch.device, tokens: int | None = None) -> list[Tensor]:
    """Rows of equal length, stacked. On a CPU a batch's activations should stay in cache."""
    tokens = tokens or (1024 if device.type == "cpu" else 16384)
    stacks = (torch.stack(list(alike)) for _, alike in groupby(sorted(rows, key=len), key=len))
    return [batch.to(device) for stack in stacks for batch in stack.split(max(1, tokens // stack.shape[1]))]


def shuffled_batches(rows: list[Tensor], device: torch.device, seed: int) -> list[Tensor]:
    """Of the same size on every device, so that a step means the same everywhere."""
    chance = random.Random(seed)
    stacked = batches(chance.sample(rows, len(rows)), device, STEP_TOKENS)
    return chance.sample(stacked, len(stacked))


def describe(rows: list[Tensor]) -> dict[str, Any]:
    """Counts and a hash, which identify the rows and give away none of their text."""
    digest = hashlib.sha256(repr([row.tolist() for row in rows]).encode())
    return {"rows": len(rows), "tokens": sum(map(len, rows)), "sha256": digest.hexdigest()}
