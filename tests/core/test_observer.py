import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hf_gptq_qat.core.observer import RangeObserver


def feed(observer, *maxima):
    return [float(observer(torch.tensor([0.5, -maximum]))) for maximum in maxima]


def test_the_first_batch_sets_the_range_and_later_ones_move_it():
    assert feed(RangeObserver(), 2, 12, 1) == pytest.approx([2, 3, 2.8])
    assert feed(RangeObserver(momentum=0), 2, 12) == [2, 12]


def test_it_is_frozen_in_eval_mode_and_after_the_chosen_batch():
    observer = RangeObserver(0.5, freeze_after=3)
    assert feed(observer, 2) + feed(observer.eval(), 100) == [2, 2]
    assert feed(observer.train(), 4, 5, 100) == [3, 4, 4]


def test_it_raises_until_it_has_seen_data():
    with pytest.raises(RuntimeError, match="seen no data"):
        feed(RangeObserver().eval(), 1)


def test_its_state_carries_on_in_another_observer():
    first, second = RangeObserver(0.5, freeze_after=2), RangeObserver(0.5, freeze_after=2)
    feed(first, 2)
    second.load_state_dict(first.state_dict())
    assert feed(second, 4, 100) == [3, 3]


def test_an_overflow_and_a_recomputed_batch_do_not_count():
    observer, x = RangeObserver(0.5), torch.full((2,), 4.0, requires_grad=True)
    assert feed(observer, 2, torch.inf) == [2, 2]
    checkpoint(lambda x: x * observer(x), x, use_reentrant=False).sum().backward()
    assert (int(observer.batches), x.grad.tolist()) == (2, [3, 3])


@pytest.mark.parametrize("momentum", [-0.1, 1, float("nan")])
def test_a_bad_momentum_is_refused(momentum):
    with pytest.raises(ValueError, match="momentum"):
        RangeObserver(momentum)
