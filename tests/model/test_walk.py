import pytest
import torch

from conftest import quantized, tiny_model, token_rows
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model import variables
from hf_gptq_qat.model.feeders import find_feeders
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.model.streams import two_streams
from hf_gptq_qat.model.trace import trace


def wire(model):
    plan = make_plan(model, Recipe())
    return plan, trace(model, plan, token_rows(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "settings", "writers"),
    [
        ("llama", {}, {"o_proj", "down_proj"}),
        ("gpt2", {}, {"c_proj"}),
        ("gpt_neox", {}, {"dense", "dense_4h_to_h"}),
        ("olmo2", {}, set()),
        ("granite", {"residual_multiplier": 0.5}, set()),
    ],
)
def test_writers_to_the_residual_stream_are_found(kind, settings, writers, dtype):
    _, wiring = wire(tiny_model(kind, dtype, **settings))
    assert {name.rpartition(".")[2] for name in wiring.writers} == writers
    assert len(wiring.writers) == (4 if writers else 0)


def test_layers_that_share_an_input_form_a_set():
    names = [[name.rpartition(".")[2] for name in names] for names in wire(tiny_model())[1].sets]
    assert names == [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]] * 2


@torch.no_grad()
def test_paused_passes_see_what_plain_ones_do_and_leave_no_hooks():
    model = tiny_model("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    plan, wiring = wire(model)
    batches, seen = [token_rows(2), token_rows(3, 9)], []
    last = model.model.layers[1]
    with (
        last.post_attention_layernorm.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        last.mlp.down_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
    ):
        for ids in batches:
            model(ids)
    with two_streams(model, plan.blocks, wiring, batches) as (floats, _):
        for names in wiring.sets:
            for one in floats:
                one.advance(names[0])
        torch.testing.assert_close([part for one in floats for part in (one.residual, one.input)], seen)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in last.modules())


@pytest.mark.parametrize(
    ("kind", "settings", "wanted"),
    [
        ("llama", {}, {("down_proj", "up_proj")}),
        ("llama", {"num_key_value_heads": 4}, {("down_proj", "up_proj"), ("o_proj", "v_proj")}),
        ("opt", {"ffn_dim": 192}, {("fc2", "fc1"), ("out_proj", "v_proj")}),
        ("gpt2", {}, set()),
    ],
)
@torch.no_grad()
def test_feeders_are_the_layers_whose_scale_can_move_on(kind, settings, wanted):
    model, ids = tiny_model(kind, **settings), token_rows(1)
    plan = make_plan(model, Recipe())
    found = find_feeders(model, plan, trace(model, plan, ids), ids)
    assert {tuple(name.split(".")[-1] for name in pair) for pair in found.items()} == wanted
    assert len(found) == 2 * len(wanted)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "gemma2", "qwen3_moe"])
def test_freeing_spent_tensors_changes_no_code(saved_model, monkeypatch, kind):
    folder = saved_model(
        kind, **({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64} if "moe" in kind else {})
    )
    monkeypatch.setattr(variables, "SMALLEST", 2**40)
    untouched = quantized(folder).state_dict()
    monkeypatch.setattr(variables, "SMALLEST", 1000)
    torch.testing.assert_close(quantized(folder).state_dict(), untouched, atol=0, rtol=0)


@torch.no_grad()
def test_a_resting_pass_holds_only_its_input_and_residual_and_spares_caches(monkeypatch):
    monkeypatch.setattr(variables, "SMALLEST", 10_000)
    model, cached = tiny_model(), torch.ones(8, 32, 128)
    plan, wiring = wire(model)
    last = model.model.layers[1].mlp
    last.forward = lambda x, forward=last.forward, mask=cached: forward(x * mask)
    with two_streams(model, plan.blocks, wiring, [token_rows(8)]) as ([one], _):
        for name, *_ in wiring.sets[:-2]:
            one.advance(name)
            one.rest()
            held = {tensor.untyped_storage() for _, tensor in one.held()}
            assert held == {one.input.untyped_storage(), one.residual.untyped_storage()}
        one.advance(wiring.sets[-1][0])
        one.rest()
    assert cached.eq(1).all()
