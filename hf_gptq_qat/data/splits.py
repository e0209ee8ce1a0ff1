"""Choose calibration and test rows that share no text."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.rows import tokenize
from hf_gptq_qat.data.sampling import sample_rows
from hf_gptq_qat.data.sources import Document, documents

SELF_SAMPLED = "self-sampled"
POOL = 4  # read this many times the rows that are needed, and choose among them
PASSAGE = 32  # tokens in a row that two texts do not share by chance


@dataclass(frozen=True)
class Splits:
    calibration: list[Tensor]
    test: list[Tensor]
    calibration_source: str
    test_source: str


def make_splits(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, dataset: Any, eval_dataset: Any) -> Splits:
    """The test rows are settled first, and are the same for every method. Calibration gives way to them."""
    chance = random.Random(recipe.seed)
    test_texts: set[str] = set()
    test: list[Tensor] = []
    pool: list[Tensor] = []
    calibrates = recipe.method != "rtn"

    if eval_dataset is not None:
        found = _noting(documents(eval_dataset, "test"), test_texts)
        test = read_rows(found, model, tokenizer, recipe.max_length, recipe.eval_samples, "eval_dataset")
    if dataset is not None and (calibrates or not test):
        unseen = (one for one in documents(dataset, "train") if not (isinstance(one, str) and one in test_texts))
        name = "dataset, apart from the text that is also in eval_dataset," if test_texts else "dataset"
        pool = read_rows(unseen, model, tokenizer, recipe.max_length, POOL * recipe.num_samples, name)

    test_source = "eval_dataset"
    if not test and pool:
        (pool, test), test_source = _set_aside(pool, _slice_size(recipe), chance), "held out from dataset"
    if not test:
        test, test_source = sample_test_rows(model, tokenizer, recipe), SELF_SAMPLED
    if not calibrates:
        return Splits([], test, "none", test_source)

    if dataset is None:
        pool = sample_rows(model, tokenizer, recipe.num_samples, recipe.max_length, recipe.seed, "calibration")
    pool = _apart_from(test, pool)
    if not pool:
        raise ValueError("all of the calibration text is also test text; pass a different eval_dataset, or none")
    kept = sorted(chance.sample(range(len(pool)), min(len(pool), recipe.num_samples)))
    return Splits([pool[index] for index in kept], test, SELF_SAMPLED if dataset is None else "dataset", test_source)


def read_rows(
    found: Iterable[Document], model: PreTrainedModel, tokenizer: Any, max_length: int, limit: int, name: str
) -> list[Tensor]:
    rows = list(islice(tokenize(found, model, tokenizer, max_length), limit))
    if not rows:
        raise ValueError(f"{name} is empty: it has no row of two tokens or more")
    return rows


def sample_test_rows(model: PreTrainedModel, tokenizer: Any, recipe: Recipe) -> list[Tensor]:
    return sample_rows(model, tokenizer, _slice_size(recipe), recipe.max_length, recipe.seed, "test")


def _slice_size(recipe: Recipe) -> int:
    return min(recipe.eval_samples, max(4, recipe.num_samples // 8))


def _noting(found: Iterable[Document], texts: set[str]) -> Iterator[Document]:
    for document in found:
        if isinstance(document, str):
            texts.add(document)
        yield document


def _set_aside(rows: list[Tensor], most: int, chance: random.Random) -> tuple[list[Tensor], list[Tensor]]:
    """Calibration and test rows; no test rows if the source is too short or too repetitive to spare any."""
    if len(rows) == 1:
        cut = len(rows[0]) - len(rows[0]) // 8
        rest, test = [rows[0][:cut]], [rows[0][cut:]]
    else:
        # The short row that ends a text would make a poor test, so the longer half is drawn from.
        median = sorted(map(len, rows))[len(rows) // 2]
        candidates = [index for index, row in enumerate(rows) if len(row) >= median]
        chosen = chance.sample(candidates, min(most, max(1, len(rows) // 8)))
        rest, test = [row for index, row in enumerate(rows) if index not in chosen], [rows[index] for index in chosen]
    return (rest, test) if len(test[0]) > 1 and _apart_from(test, rest) else (rows, [])


def _apart_from(test: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
    """The rows that share no passage with a test row, and neither hold one nor lie within one."""
    # One character a token makes passages substrings.
    tests, texts = (["".join(map(chr, row.tolist())) for row in part] for part in (test, rows))
    reserved = {passage for text in tests for passage in _passages(text)}
    shared = [reserved.intersection(_passages(text)) for text in texts]
    # What recurs all over the source, such as a system prompt, is no leak.
    counts = Counter(passage for passages in shared for passage in passages)
    boilerplate = {passage for passage, count in counts.items() if count > max(2, len(rows) // 16)}
    return [
        row
        for row, text, passages in zip(rows, texts, shared, strict=True)
        if passages <= boilerplate and not any(text in other or other in text for other in tests)
    ]


def _passages(text: str) -> Iterator[str]:
    return (text[start : start + PASSAGE] for start in range(len(text) - PASSAGE + 1))
