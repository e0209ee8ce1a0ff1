"""`head_bits`, and `torch.compile`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

from conftest import quantized, token_rows
from hf_gptq_qat import convert, evaluate, prepare_qat
from scripts.sweep_architectures import without_plugin

IDS = token_rows(2, 12, seed=5)


@pytest.mark.parametrize(
    ("kind", "tied", "settings"),
    [
        ("llama", True, {"head_bits": 4}),
        ("llama", True, {"head_bits": 8, "method": "qat", "qat_steps": 1}),
        ("llama", False, {"head_bits": 4, "symmetric": True, "method": "rtn"}),
        ("gemma2", True, {"head_bits": 8, "bits": 8}),
    ],
)
def test_a_packed_embedding_and_head_make_the_round_trip(saved_model, tmp_path, kind, tied, settings):
    folder = saved_model(kind, tie_word_embeddings=tied, head_dim=32)
    model = quantized(folder, **settings)
    expected, manifest = model(IDS).logits, model.quantization_manifest
    assert manifest["evaluation"]["kl"] == pytest.approx(evaluate(model, token_rows(4, seed=1), folder)["kl"], rel=1e-3)
    assert manifest["size"]["float_bytes"] == sum(
        one.nbytes for one in load_file(folder / "model.safetensors").values()
    )
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert ("lm_head.weight_packed" not in stored) == tied and "model.embed_tokens.weight" not in stored

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (loaded.lm_head.weight_packed is loaded.model.embed_tokens.weight_packed) == tied
    assert torch.equal(loaded(IDS).logits, expected)
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(IDS)[0], loaded.model(IDS)[0])
    assert torch.equal(convert(prepare_qat(loaded))(IDS).logits, expected)
    dense = loaded.dequantize()
    assert (dense.lm_head.weight is dense.model.embed_tokens.weight) == tied
    torch.testing.assert_close(dense(IDS).logits, expected, atol=1e-4, rtol=0)
    with without_plugin():
        try:
            found = AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
        except Exception as error:
            assert "import hf_gptq_qat" in str(error)
            assert len(manifest["runtimes"]) == 1 or "5.23" in str(error)
        else:
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("head_bits", [4, 8])
def test_gguf_carries_the_packed_embedding(run, llama, head_bits):
    model = quantized(llama, method="rtn", head_bits=head_bits)
    model.save_pretrained("out")
    assert run("export", "out", "new.gguf", "--format", "gguf")[0] == run("verify", "out")[0] == 0
    read = AutoModelForCausalLM.from_pretrained(".", gguf_file="new.gguf", dtype=torch.float32)
    torch.testing.assert_close(read(IDS).logits, model(IDS).logits, rtol=0, atol=0.02)


@torch.no_grad()
def test_decoding_compiles_to_one_graph_with_a_static_cache(llama):
    model, graphs = quantized(llama, method="rtn", head_bits=4), []
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}
    expected, plain = model.generate(IDS[:1, :1], **options), model.forward
    model.forward = torch.compile(plain, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert torch.equal(model.generate(IDS[:1, :1], **options), expected)
    assert 0 < len(graphs) <= 2 and graphs[-1].count("hf_gptq_qat.matmul(") == 15


def test_tables_that_differ_stay_apart_whatever_the_config_says(saved_model, tmp_path):
    config = (folder := saved_model("llama", tie_word_embeddings=False)) / "config.json"
    config.write_text(config.read_text().replace('"tie_word_embeddings": false', '"tie_word_embeddings": true'))
    model = quantized(folder, method="rtn", head_bits=4)
    model.save_pretrained(tmp_path)
    assert model.quantization_manifest["evaluation"]["kl"] < 0.05
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
