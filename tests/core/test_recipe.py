import pytest

from hf_gptq_qat.core.recipe import Recipe

BAD = {
    "method": ["awq", None],
    "bits": [3, 4.0],
    "group_size": [0, 8, 512, "row", 64.0],
    "symmetric": ["yes"],
    "num_samples": [0, True],
    "max_length": [1],
    "seed": [-1],
    "blocks": [[-1], "0", [0.5]],
    "ignore": [[3]],
    "damp": [-0.1, float("nan")],
    "block_size": [0],
    "qat_steps": [-1, [], None, [5, 0.5]],
    "learning_rate": [0, float("inf")],
    "extra_samples": [-1],
    "activation_bits": [4, 8.0],
    "observer_momentum": [1, -0.1],
    "observer_batches": [0],
    "max_nll_ratio": [0, float("nan")],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in BAD.items() for value in values])
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        Recipe(**{name: value})


def test_one_item_stands_for_a_list():
    assert Recipe(blocks=3, ignore="k_proj") == Recipe(blocks=range(3, 4), ignore=("k_proj",))
