"""Score GGUF exports in llama.cpp, beside its own quantizations. Needs `pip install llama-cpp-python`."""

import argparse
import ctypes
import tempfile
from pathlib import Path

import llama_cpp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_gptq_qat import evaluate
from hf_gptq_qat.artifacts.export import export, gguf_file
from hf_gptq_qat.model.layers import packed_layers, put_layers
from scripts.tools import divergence, windows


def report(name, file, original, rows):
    runtime = llama_cpp.Llama(str(file), n_ctx=rows.shape[1], logits_all=True, n_threads=2, verbose=False)

    def logits(row):
        runtime.reset()
        runtime.eval(row.tolist())
        return torch.from_numpy(runtime.scores[: len(row)])

    figures = divergence(original, logits, rows)
    print(f"| {name} | {file.stat().st_size / 1e6:.1f} | {figures['perplexity']:.2f} | {figures['kl']:.4f} |")
    return runtime


def main(model_id, text_file, folders, scratch):
    text, tokenizer = Path(text_file).read_text("utf-8"), AutoTokenizer.from_pretrained(model_id)
    rows, original = windows(tokenizer, text)[0], AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    rows = rows[:: len(rows) // 8][:8]
    print("| Weights | MB | Perplexity | KL |\n|---|---|---|---|")
    for folder in folders:
        model = AutoModelForCausalLM.from_pretrained(folder)
        ours = evaluate(model, rows)["quantized_perplexity"]
        file = export(model, scratch / f"{Path(folder).name}.gguf", "gguf")
        runtime = report(f"{folder} (perplexity {ours:.2f} in transformers)", file, original, rows)
        sample = text[:200_000]
        assert runtime.tokenize(sample.encode(), add_bos=False) == tokenizer.encode(sample, add_special_tokens=False)
    floats = AutoModelForCausalLM.from_pretrained(model_id)
    put_layers(model, {name: floats.get_submodule(name) for name in packed_layers(model)})
    gguf_file.write(model, source := scratch / "float.gguf")
    for kind in ("Q4_0", "Q4_1", "Q4_K_M"):
        settings, file = llama_cpp.llama_model_quantize_default_params(), scratch / f"{kind}.gguf"
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert not llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings))
        report(f"llama.cpp's {kind}", file, original, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("test", help="a text file")
    parser.add_argument("folders", nargs="+", help="checkpoints of the model")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.model, given.test, given.folders, Path(scratch))
