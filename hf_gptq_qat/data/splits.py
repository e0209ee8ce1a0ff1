"""Choose calibration, validation and test rows that share no text."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.examples import add_targets, signature
from hf_gptq_qat.data.rows import describe, size, tokenize
from hf_gptq_qat.data.sampling import sample_rows
from hf_gptq_qat.data.sources import Document, Record, documents, hub_parts
from hf_gptq_qat.model.task import Batch, Task, task_of

SELF_SAMPLED = "self-sampled"
HELD_OUT = "held out from dataset"
POOL = 4  # read this many times the rows that are needed, and choose among them
EXTRA_SHARE = 1 / 2  # self-sampled rows that QAT adds for each of the user's
PASSAGE = 32  # tokens in a row that two texts do not share by chance


@dataclass(frozen=True)
class Splits:
    calibration: list[Batch]
    test: list[Batch]
    calibration_source: str
    test_source: str
    validation: list[Batch] = field(default_factory=list)
    validation_source: str = "none"
    extra: list[Batch] = field(default_factory=list)
    """Self-sampled rows that are used beside the calibration rows."""
    hub_datasets: dict[str, Any] = field(default_factory=dict)
    """By the kind of source."""

    def describe(self) -> dict[str, Any]:
        parts = {
            "calibration": (self.calibration_source, self.calibration),
            "extra": (SELF_SAMPLED, self.extra),
            "validation": (self.validation_source, self.validation),
            "test": (self.test_source, self.test),
        }
        return {
            name: {"source": source, **describe(rows)}
            | ({"dataset": self.hub_datasets[source]} if self.hub_datasets.get(source) else {})
            for name, (source, rows) in parts.items()
            if rows or name == "calibration"
        }


def make_splits(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, dataset: Any, eval_dataset: Any) -> Splits:
    """The test rows are settled first, and are the same for every method. Calibration gives way to them."""
    own = hub_parts(dataset, "train")
    hub = {"dataset": own, HELD_OUT: own, "eval_dataset": hub_parts(eval_dataset, "test")}
    splits = _choose(model, tokenizer, recipe, dataset, eval_dataset)
    parts: dict[str, Any] = {
        name: add_targets(model, tokenizer, getattr(splits, name), recipe.seed)
        for name in ("calibration", "validation", "test")
    }
    return replace(splits, hub_datasets=hub, **parts)


def read_documents(source: Any, split: str, model: PreTrainedModel) -> Iterator[Document]:
    return documents(source, split, whole_records=task_of(model) is not Task.CAUSAL)


def _choose(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, dataset: Any, eval_dataset: Any) -> Splits:
    chance = random.Random(recipe.seed)
    test_texts: set[str] = set()
    test: list[Batch] = []
    pool: list[Batch] = []
    calibrates = recipe.method != "rtn" or recipe.activation_bits

    if eval_dataset is not None:
        found = _noting(read_documents(eval_dataset, "test", model), test_texts)
        test = read_rows(found, model, tokenizer, recipe.max_length, recipe.eval_samples, "eval_dataset")
    if dataset is not None and (calibrates or not test):
        unseen = (one for one in read_documents(dataset, "train", model) if _text_of(one) not in test_texts)
        name = "dataset, apart from the text that is also in eval_dataset," if test_texts else "dataset"
        pool = read_rows(unseen, model, tokenizer, recipe.max_length, POOL * recipe.num_samples, name)

    test_source = "eval_dataset"
    if not test and pool:
        (pool, test), test_source = _set_aside(pool, slice_size(recipe), chance), HELD_OUT
    if not test:
        test, test_source = sample_test_rows(model, tokenizer, recipe), SELF_SAMPLED
    if not calibrates:
        return Splits([], test, "none", test_source)

    if dataset is None:
        pool = sample_rows(model, tokenizer, recipe.num_samples, recipe.max_length, recipe.seed, "calibration")
    pool = _apart_from(test, pool)
    if not pool:
        raise ValueError("all of the calibration text is also test text; pass a different eval_dataset, or none")
    source = SELF_SAMPLED if dataset is None else "dataset"
    if recipe.method != "qat":
        return Splits(_some(pool, recipe.num_samples, chance), test, source, test_source)

    def sample(count: int, length: int, split: str) -> list[Batch]:
        return _apart_from(test, sample_rows(model, tokenizer, count, length, recipe.seed, split)) if count else []

    wanted, validation, validation_source = max(4, recipe.num_samples // 16), list[Batch](), HELD_OUT
    if dataset is not None:
        pool, validation = _set_aside(pool, wanted, chance)
    if not validation:
        validation, validation_source = sample(wanted, recipe.max_length, "validation"), SELF_SAMPLED
    calibration = _some(_apart_from(validation, pool), recipe.num_samples, chance)
    if not (calibration and validation):
        raise ValueError("there is too little distinct text to set validation rows aside; pass a larger dataset")
    count = extra_rows(model, recipe, 0 if dataset is None else len(calibration))
    extra = _apart_from(validation, sample(count, max(map(size, calibration)), "extra"))
    return Splits(calibration, test, source, test_source, validation, validation_source, extra)


def three_splits(
    model: PreTrainedModel, tokenizer: Any, recipe: Recipe, sources: dict[str, Any], counts: dict[str, int]
) -> Splits:
    """From a source each for `test`, `validation` and `train`, which give way in that order. None is self-sampled."""
    chance, chosen = random.Random(recipe.seed), dict[str, list[Batch]]()
    for split in ("test", "validation", "train"):
        pool = _pool(model, tokenizer, recipe, sources[split], split, counts[split])
        chosen[split] = _some(_apart_from(list(chain(*chosen.values())), pool), counts[split], chance)
        if not chosen[split]:
            raise ValueError(f"all of the {split} text is also in another split; pass three different texts")
    source = SELF_SAMPLED if sources["train"] is None else "dataset"
    return Splits(chosen["train"], chosen["test"], source, source, chosen["validation"], source)


def drawn_test_rows(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, source: Any) -> list[Batch]:
    """The test rows of `three_splits`."""
    pool = _pool(model, tokenizer, recipe, source, "test", recipe.eval_samples)
    return _some(pool, recipe.eval_samples, random.Random(recipe.seed))


def _pool(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, source: Any, split: str, count: int) -> list[Batch]:
    if source is None:
        return sample_rows(model, tokenizer, count, recipe.max_length, recipe.seed, split)
    return read_rows(documents(source, split), model, tokenizer, recipe.max_length, POOL * count, f"the {split} text")


def read_rows(
    found: Iterable[Document], model: PreTrainedModel, tokenizer: Any, max_length: int, limit: int, name: str
) -> list[Batch]:
    rows = list(islice(tokenize(found, model, tokenizer, max_length), limit))
    if not rows:
        raise ValueError(f"{name} is empty: it has no row of two tokens or more")
    return rows


def sample_test_rows(model: PreTrainedModel, tokenizer: Any, recipe: Recipe) -> list[Batch]:
    return sample_rows(model, tokenizer, slice_size(recipe), recipe.max_length, recipe.seed, "test")


def extra_rows(model: PreTrainedModel, recipe: Recipe, users_rows: int) -> int:
    usual = math.ceil(users_rows * EXTRA_SHARE) if task_of(model) is Task.CAUSAL else 0
    return usual if recipe.extra_samples is None else recipe.extra_samples


def slice_size(recipe: Recipe) -> int:
    return min(recipe.eval_samples, max(4, recipe.num_samples // 8))


def _some(rows: list[Batch], most: int, chance: random.Random) -> list[Batch]:
    return [rows[index] for index in sorted(chance.sample(range(len(rows)), min(len(rows), most)))]


def _noting(found: Iterable[Document], texts: set[str]) -> Iterator[Document]:
    for document in found:
        if text := _text_of(document):
            texts.add(text)
        yield document


def _text_of(document: Document) -> str | None:
    text = document.text if isinstance(document, Record) else document
    return text if isinstance(text, str) else None


def _set_aside(rows: list[Batch], most: int, chance: random.Random) -> tuple[list[Batch], list[Batch]]:
    """The rest, and the rows set aside: none if the source is too short or too repetitive to spare any."""
    rest: list[Batch]
    test: list[Batch]
    if len(rows) == 1 and isinstance(rows[0], Tensor):
        cut = len(rows[0]) - len(rows[0]) // 8
        rest, test = [rows[0][:cut]], [rows[0][cut:]]
    else:
        # The short row that ends a text would make a poor test, so the longer half is drawn from.
        median = sorted(map(size, rows))[len(rows) // 2]
        candidates = [index for index, row in enumerate(rows) if size(row) >= median]
        chosen = chance.sample(candidates, min(most, max(1, len(rows) // 8)))
        rest, test = [row for index, row in enumerate(rows) if index not in chosen], [rows[index] for index in chosen]
    return (rest, test) if size(test[0]) > 1 and _apart_from(test, rest) else (rows, [])


def _apart_from(test: list[Batch], rows: list[Batch]) -> list[Batch]:
    """The rows that share no passage with a test row, and neither hold one nor lie within one."""
    # One character a token makes passages substrings.
    tests, texts = (["".join(map(chr, signature(row).tolist())) for row in part] for part in (test, rows))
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
