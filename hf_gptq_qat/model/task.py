"""What a model predicts, and how a batch is given to it.

A causal model's text is a tensor of token ids. Any other batch is a dict of the model's inputs, perhaps with `labels`
that line up with its outputs.
"""

import re
from enum import StrEnum
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

Batch = Tensor | dict[str, Tensor]

UNSCORED = -100  # as in transformers
UNLABELLED = -1  # scored against the float model's whole prediction


class Task(StrEnum):
    """The values are the Hub's names for them."""

    CAUSAL = "text-generation"
    SEQUENCE = "text2text-generation"
    MASKED = "fill-mask"
    CLASSES = "classification"
    VECTORS = "feature-extraction"


def task_of(model: PreTrainedModel) -> Task:
    config = model.config
    if re.search("Classification|CTC|QuestionAnswering|MultipleChoice", type(model).__name__):
        # A softmax over one score is always 1, and would hide any error.
        scores = "Classification" in type(model).__name__ and config.num_labels == 1
        independent = getattr(config, "problem_type", None) in ("regression", "multi_label_classification")
        return Task.VECTORS if scores or independent else Task.CLASSES
    if model.get_output_embeddings() is None:
        return Task.VECTORS
    if config.is_encoder_decoder:
        return Task.SEQUENCE
    return Task.CAUSAL if model.can_generate() else Task.MASKED


def class_for(config: Any) -> Any:
    """The class that saved a model, so that its head is loaded too."""
    named = getattr(transformers, (config.architectures or [""])[0], None)
    return (
        named if isinstance(named, type) and issubclass(named, PreTrainedModel) else transformers.AutoModelForCausalLM
    )


def require_causal(model: PreTrainedModel, purpose: str) -> None:
    if task_of(model) is not Task.CAUSAL:
        raise ValueError(f"{type(model).__name__} is not a causal language model, so it cannot {purpose}")


def run(model: Any, batch: Batch) -> Any:
    inputs = {"input_ids": batch} if isinstance(batch, Tensor) else {k: v for k, v in batch.items() if k != "labels"}
    return model(**inputs, **({"use_cache": False} if model.can_generate() else {}), return_dict=True)


def targets_of(batch: Batch) -> Tensor | None:
    """The right answer at each scored position, in order."""
    if isinstance(batch, Tensor):
        return batch[..., 1:].flatten()
    return batch["labels"][batch["labels"] != UNSCORED] if "labels" in batch else None


def as_batch(row: Batch, device: torch.device, tokens: int | None = None) -> Batch:
    """One row on its own, cut to `tokens` if it is plain text."""
    if isinstance(row, Tensor):
        return row[None, :tokens].to(device)
    return {name: tensor.to(device) for name, tensor in row.items()}
