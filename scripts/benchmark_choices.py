"""The figures of docs/choosing.md: 8-bit activations, and ways to fine-tune. Prints one JSON line each."""

import argparse
import json
import tempfile
import time
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_gptq_qat import GptqQatConfig, convert, evaluate, prepare_qat

STEPS = 30


def load(name, **settings):
    options = {"quantization_config": GptqQatConfig(**settings)} if settings else {}
    return AutoModelForCausalLM.from_pretrained(name, **options)


def report(name, **figures):
    print(json.dumps({"name": name} | {key: round(value, 4) for key, value in figures.items()}), flush=True)


def train(model, rows, rate):
    started = time.perf_counter()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], rate, weight_decay=0)
    for row in rows[:STEPS, None]:
        model(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - started


def activations(model_id, text):
    for bits, method in ((8, "rtn"), (4, "gptq")):
        for activation_bits, ignore in ((None, ()), (8, ()), (8, "down_proj")):
            model = load(model_id, method=method, bits=bits, activation_bits=activation_bits, ignore=ignore, **text)
            manifest = model.quantization_manifest
            name = f"W{bits}A{activation_bits or 16}{', down_proj in float' if ignore else ''}"
            report(name, kl=manifest["evaluation"]["kl"], megabytes=manifest["size"]["quantized_bytes"] / 1e6)
            if (bits, activation_bits) == (4, None):
                plain = model
    return plain


def fine_tuning(model_id, folder):
    ids = torch.tensor(AutoTokenizer.from_pretrained(model_id)("\n".join(topics.values()), verbose=False)["input_ids"])
    rows = ids[: len(ids) // 512 * 512].view(-1, 512)
    rows, test = rows[:-8][torch.randperm(len(rows) - 8)], rows[-8:]

    def nll(model):
        return evaluate(model, test)["quantized_nll"]

    for name, source in (("float", model_id), ("INT4", folder)):
        report(name, nll=nll(model := load(source)))
        tuned = get_peft_model(model, LoraConfig(target_modules="all-linear"))
        report(f"LoRA on {name}", seconds=train(tuned, rows, 1e-3), nll=nll(model))
    report("LoRA on INT4, merged", nll=nll(convert(tuned, dataset=rows[:32], eval_dataset=test)))
    model = prepare_qat(load(folder))
    report("prepare_qat on INT4", seconds=train(model, rows, 3e-4), nll=nll(convert(model)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("test", help="another")
    given = parser.parse_args()
    torch.manual_seed(0)
    text = {"dataset": given.calibration, "eval_dataset": given.test, "num_samples": 16, "eval_samples": 8}
    with tempfile.TemporaryDirectory() as folder:
        activations(given.model, text).save_pretrained(folder)
        fine_tuning(given.model, folder)
