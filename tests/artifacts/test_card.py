import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from conftest import quantized
from hf_gptq_qat.artifacts.card import END, render_card

HOSTILE = f"a/b: [x](y) `z`\n---\n# <img src=x> {{{{ 7 * 7 }}}}\n```\n{END}\nlicense: mine"


@pytest.fixture(scope="module")
def manifest(llama):
    return quantized(llama).quantization_manifest


def based_on(manifest, name, **changes):
    return manifest | {"base_model": {"id": name, "commit": "0" * 40}} | changes


def outline(card):
    """The kinds of Markdown element in it."""
    blocks = MarkdownIt().parse(ModelCard(card).text)
    return [token.type for block in blocks for token in (block, *(block.children or ()))]


def test_names_that_hold_yaml_or_markdown_stay_text(manifest):
    def card(name):
        where = {"dataset": {"id": name, "revision": None, "config": None, "split": "test"}}
        data = {split: facts | where for split, facts in manifest["data"].items()}
        named = based_on(manifest, name, data=data, recipe=manifest["recipe"] | {"ignore": [name]})
        first = render_card(named, [])
        assert render_card(named, [first]) == first
        return first

    data = ModelCard(card(HOSTILE)).data
    assert data.base_model == data.eval_results[0].dataset_type == HOSTILE and data.license is None
    assert outline(card(HOSTILE)) == outline(card("plain/name"))


def test_a_licence_follows_the_base_model_unless_the_owner_chose_one(manifest):
    first = based_on(manifest, "a/first", license={"license": "mit"})
    edited = render_card(first, []).replace("license: mit", "license: cc-by-4.0")
    assert ModelCard(render_card(first, [edited])).data.license == "cc-by-4.0"
    second = based_on(manifest, "a/second", license={"license": "gemma"})
    assert ModelCard(render_card(second, [edited])).data.license == "gemma"
    data = ModelCard(render_card(manifest, [edited])).data
    assert data.license is data.base_model is None


def test_the_owners_results_stay_and_ours_go_with_the_evaluation(manifest):
    theirs = "model-index:\n- name: m\n  results:\n  - task: {type: t}\n    dataset: {name: n, type: d}\n"
    card = render_card(manifest, [f"---\n{theirs}    metrics: [{{type: accuracy, value: 1}}]\n---\n"])
    assert len(ModelCard(card).data.eval_results) == 4
    results = ModelCard(render_card(manifest | {"evaluation": None}, [card])).data.eval_results
    assert [result.metric_type for result in results] == ["accuracy"]


def test_a_lost_end_mark_costs_the_owner_no_text(manifest):
    card = render_card(manifest, []).replace(END, "Mine.")
    for _ in range(2):
        card = render_card(manifest, [card])
    assert "Mine." in card


def test_metadata_that_is_not_yaml_is_refused(manifest):
    with pytest.raises(ValueError, match=r"README\.md"):
        render_card(manifest, ["---\ntags: [open\n---\n"])
