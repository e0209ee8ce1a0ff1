"""Text that the model writes itself, for when the user has none."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from hf_gptq_qat import crew
from hf_gptq_qat.data.rows import chat_opening, opening_tokens, row_length, vocabulary_size
from hf_gptq_qat.kernels.cpu_attention import FastAttention
from hf_gptq_qat.model.checks import blame_overflow
from hf_gptq_qat.model.task import Batch, require_causal
from hf_gptq_qat.progress import progress

PIECE_LENGTH = 128  # a row joins several pieces: they cost less attention than one long text, and vary more
BATCH_PIECES = 256
CACHE_BYTES = 1.2e9  # a GPU takes four times both
CHAT_EVERY = 8
TOP_K = 1000
SHELF = 256  # tokens
DRAW_ROWS = 16  # their scores stay in cache


def sample_rows(
    model: PreTrainedModel, tokenizer: Any, count: int, max_length: int, seed: int, split: str
) -> list[Batch]:
    """`count` rows. Each `split` has its own random numbers, so one's text does not depend on another's size."""
    require_causal(model, f"write its own {split} text: pass a dataset with enough rows to set some aside")
    length = row_length(model, max_length)
    pieces_a_row = math.ceil(length / PIECE_LENGTH)
    piece_length = math.ceil(length / pieces_a_row)
    chance = random.Random(f"{split} {seed}")
    prompts = _prompts(model, tokenizer, count * pieces_a_row, piece_length, chance)
    most = _batch_pieces(model, piece_length)
    jobs = [(start, chance.getrandbits(63)) for start in range(0, len(prompts), most)]
    steps = len(prompts) * (piece_length - 1) // crew.size()
    with progress(f"Sampling {split} text", steps, "token") as bar, FastAttention():
        own = {
            start: _continue(
                model, prompts[start : start + most], piece_length, torch.Generator().manual_seed(key), bar
            )
            for start, key in crew.share(jobs)
        }
    pieces = {start: part for parts in crew.gathered(own) for start, part in parts.items()}
    return list(torch.cat([pieces[start] for start, _ in jobs]).view(count, -1)[:, :length])


def _batch_pieces(model: Any, length: int) -> int:
    """As many as keep the device busy, and keep their cache within `CACHE_BYTES`. No other memory decides the text."""
    config, on_cpu = model.config.get_text_config(), model.device.type == "cpu"
    heads = getattr(config, "num_attention_heads", 1)
    shared = getattr(config, "num_key_value_heads", None)
    width = getattr(config, "hidden_size", 1) * (
        shared / heads if isinstance(shared, int) and isinstance(heads, int) else 1
    )
    cache = 2 * getattr(config, "num_hidden_layers", 1) * width * length * model.dtype.itemsize
    return max(1, min(BATCH_PIECES, int(CACHE_BYTES // cache)) * (1 if on_cpu else 4))


def _prompts(model: PreTrainedModel, tokenizer: Any, count: int, length: int, chance: random.Random) -> list[list[int]]:
    """Each is a random token, as the first of a text or of a user's turn in a chat."""
    ordinary = list(range(vocabulary_size(model)))
    if tokenizer is not None:
        ordinary = sorted(set(ordinary[: len(tokenizer)]) - set(tokenizer.added_tokens_decoder)) or ordinary
    plain, chat = opening_tokens(tokenizer), chat_opening(tokenizer)
    if not 0 < len(chat) < length - 1:
        chat = plain
    openings = [chat if index % CHAT_EVERY == CHAT_EVERY - 1 else plain for index in range(count)]
    chance.shuffle(openings)
    return [[*opening, chance.choice(ordinary)] for opening in openings]


def _draw(scores: Tensor, generator: torch.Generator) -> Tensor:
    """A token from each row's `TOP_K` likeliest.

    Finding those is slow, so we draw from all, a shelf and then a token on it, and again only where that misses them.
    """
    shelves = F.pad(scores.softmax(1), (0, -scores.shape[1] % SHELF)).view(len(scores), -1, SHELF)
    shelf = torch.multinomial(shelves.sum(2).cpu(), 1, generator=generator)
    drawn = shelf * SHELF + torch.multinomial(shelves[range(len(scores)), shelf[:, 0]].cpu(), 1, generator=generator)
    missed = (scores - scores.gather(1, drawn.to(scores.device))).clamp_(min=0).sign_().sum(1) >= TOP_K
    if missed.any():
        best, tokens = (part.cpu() for part in scores[missed].topk(TOP_K))
        drawn[missed.cpu()] = tokens.gather(1, torch.multinomial(best.softmax(1), 1, generator=generator))
    return drawn


def _continue(model: Any, prompts: list[list[int]], length: int, generator: torch.Generator, bar: Any) -> Tensor:
    """Extend every prompt to `length` tokens. Prompts are fed a token a step, so they need no padding."""
    given = torch.tensor([prompt + [-1] * (length - len(prompt)) for prompt in prompts])

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.amax(1).isfinite().all():
            blame_overflow(model, ids)
        drawn = torch.cat([_draw(few, generator) for few in scores.split(DRAW_ROWS if scores.is_cpu else len(scores))])
        forced = given[:, ids.shape[1], None]
        bar.update(len(ids))
        return scores.scatter_(1, forced.where(forced >= 0, drawn).to(scores.device), math.inf)

    # The model's own settings (stop tokens, penalties, beams) would fill in whatever we left unset.
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        first = given[:, :1].to(model.device)
        return model.generate(
            first,
            attention_mask=torch.ones_like(first),
            max_new_tokens=length - 1,
            use_cache=True,
            logits_processor=LogitsProcessorList([choose]),
        ).cpu()
    finally:
        model.generation_config = own_settings
