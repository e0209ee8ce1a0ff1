import pytest
import torch

from conftest import tiny_model
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.plan import make_plan

MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def group_sizes(model, **settings):
    return {name.rpartition(".")[2]: s.group_size for name, s in make_plan(model, Recipe(**settings)).schemes.items()}


def test_a_misfit_layer_gets_a_smaller_group():
    assert group_sizes(tiny_model(), group_size=128)["down_proj"] == 64
    odd = group_sizes(tiny_model(hidden_size=72, intermediate_size=200))
    assert (odd["q_proj"], odd["down_proj"]) == (24, 40)


def test_a_layer_that_no_group_fits_stays_in_float():
    plan = make_plan(tiny_model(intermediate_size=101), Recipe())
    assert "101 columns" in plan.left_in_float["model.layers.0.mlp.down_proj"]


def test_conv1d_layers_share_one_group_size():
    assert set(group_sizes(tiny_model("gpt2", n_inner=160)).values()) == {32}


@pytest.mark.parametrize("pattern", ["mlp", "*.mlp.*", "mlp.*_proj", r"re:.*\.mlp\."])
def test_blocks_and_ignore(pattern):
    plan = make_plan(tiny_model(), Recipe(blocks=[1], ignore=[pattern, "lm_head"]))
    assert list(plan.schemes) == [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkvo"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": [2]}, "blocks 0 to 1"),
        ({"ignore": ["kproj"]}, "matches no linear layer"),
        ({"ignore": ["re:("]}, "not a regular expression"),
        ({"ignore": ["*"]}, "no layer is left"),
    ],
)
def test_mistakes_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        make_plan(tiny_model(), Recipe(**settings))


def test_experts_are_symmetric_and_routers_stay_in_float():
    plan = make_plan(tiny_model("qwen2_moe", **MIXTURE, shared_expert_intermediate_size=64), Recipe())
    assert {scheme.symmetric for name, scheme in plan.schemes.items() if ".experts." in name} == {True}
    assert not plan.schemes["model.layers.0.mlp.shared_expert.gate_proj"].symmetric
    assert "routes" in plan.left_in_float["model.layers.0.mlp.shared_expert_gate"]


def test_ignoring_one_expert_leaves_its_whole_module_in_float():
    plan = make_plan(tiny_model("qwen3_moe", **MIXTURE), Recipe(ignore=["layers.0.mlp.experts.1"]))
    assert plan.left_in_float["model.layers.0.mlp.experts"] == "ignored"
    assert list(plan.experts) == ["model.layers.1.mlp.experts"]


def test_a_subclass_of_linear_is_taken_only_if_it_computes_the_same():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny_model("falcon")
    model.transformer.h[0].mlp.dense_h_to_4h = Doubled(128, 512)
    assert set(make_plan(model, Recipe()).left_in_float) == {"transformer.h.0.mlp.dense_h_to_4h", "lm_head"}
