import math

import pytest
import torch

from conftest import text_lines, tiny_model, token_rows
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.sampling import sample_rows
from hf_gptq_qat.data.splits import make_splits


@pytest.fixture
def split(tokenizer):
    def run(dataset, eval_dataset=None, **settings):
        recipe = Recipe(**{"num_samples": 32, "max_length": 64} | settings)
        return make_splits(tiny_model(), tokenizer, recipe, dataset, eval_dataset)

    return run


def as_set(rows):
    return {tuple(row.tolist()) for row in rows}


@pytest.mark.parametrize(
    "dataset", [None, text_lines(400), token_rows(20).repeat(3, 1)], ids=["none", "text", "repeats"]
)
def test_splits_are_apart_seeded_and_the_same_for_every_method(split, dataset):
    first, again, other = split(dataset), split(dataset), split(dataset, seed=1)
    assert (len(first.calibration), len(first.test)) == (32, 4)
    assert not as_set(first.calibration) & as_set(first.test)
    assert as_set(first.calibration) == as_set(again.calibration) != as_set(other.calibration)
    assert as_set(split(dataset, method="rtn").test) == as_set(first.test)


def test_calibration_gives_way_to_test_text_even_when_shifted(split):
    stream = token_rows(1, 640)[0]
    splits = split(stream.view(10, 64), stream[None, 96:160])
    assert as_set(stream.view(10, 64)) - as_set(splits.calibration) == as_set([stream[64:128], stream[128:192]])


def test_test_lines_are_kept_out_in_any_order(split):
    lines = text_lines(60)
    assert as_set(split(lines, lines[::-2]).calibration) == as_set(split(lines[::2], lines[::-2]).calibration)


@pytest.mark.parametrize("both", [text_lines(30), token_rows(8), token_rows(8, 5)], ids=["text", "ids", "short"])
def test_the_same_data_for_both_is_refused(split, both):
    with pytest.raises(ValueError, match="also"):
        split(both, both)


def test_a_shared_system_prompt_is_no_leak(split):
    rows = token_rows(24, 64)
    rows[:, :48] = rows[0, :48]
    assert len(split(rows[:20], rows[20:]).calibration) == 20


def test_a_single_row_is_cut_and_one_too_short_is_tested_on_sampled_text(split):
    cut = split(token_rows(1, 64))
    assert torch.equal(torch.cat(cut.calibration + cut.test), token_rows(1, 64)[0])
    assert split(token_rows(1, 8)).test_source == "self-sampled"


def test_an_empty_source_is_refused(split):
    with pytest.raises(ValueError, match="dataset is empty"):
        split(["", " "])


def test_sampling_is_varied_uses_the_chat_template_and_disturbs_nothing(tokenizer):
    model = tiny_model()
    model.generation_config.update(num_beams=3, suppress_tokens=list(range(260)))
    state = torch.get_rng_state()
    rows = sample_rows(model, tokenizer, 8, 1000, 0, "test")
    assert torch.stack(rows).shape == (8, 128)
    assert len(as_set(rows)) == 8
    assert 0 < sum(tokenizer.decode(row).startswith("<s>[user] ") for row in rows) < 8
    assert torch.equal(state, torch.get_rng_state())
    assert model.generation_config.num_beams == 3


@pytest.mark.parametrize("dataset", [None, text_lines(400), token_rows(1, 8)], ids=["none", "text", "one row"])
def test_qat_keeps_validation_apart_and_adds_sampled_rows(split, dataset):
    splits = split(dataset, method="qat")
    parts = [as_set(rows) for rows in (splits.calibration, splits.extra, splits.validation, splits.test)]
    assert len(set.union(*parts)) == sum(map(len, parts))
    assert parts[3] == as_set(split(dataset).test)
    assert (len(splits.validation), len(splits.extra)) == (
        4,
        0 if dataset is None else math.ceil(len(splits.calibration) / 2),
    )
