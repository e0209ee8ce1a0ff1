"""Quantize with one tool, at INT4 in asymmetric groups of 64, and write its time, memory and KL as JSON.

benchmark_quantization.py runs this file in each tool's own environment, so it imports only what all of them have.
"""

import json
import os
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 512


def windows(tokenizer, text, count=None):
    """`count` windows spread evenly over the text, and all the others."""
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    rows = ids.unfold(0, LENGTH, LENGTH)
    chosen = torch.zeros(len(rows), dtype=torch.bool)
    chosen[torch.linspace(0, len(rows) - 1, count or len(rows)).long() if count else slice(None)] = True
    return rows[chosen], rows[~chosen]


@torch.no_grad()
def divergence(original, logits_of, rows):
    nll = kl = 0.0
    for row in rows:
        wanted, found = (x[:-1].float().log_softmax(1) for x in (original(row[None]).logits[0], logits_of(row)))
        nll -= found.gather(1, row[1:, None]).mean() / len(rows)
        kl += torch.nn.functional.kl_div(found, wanted, log_target=True, reduction="batchmean") / len(rows)
    return {"perplexity": float(nll.exp()), "kl": float(kl)}


# Each imports its tool and gives two functions: the one that is timed, and one that makes its result runnable.


def ours(model_id, tokens, out, method="gptq", num_samples=128, limit=None, **more):
    from hf_gptq_qat import GptqQatConfig

    rows = tokens["calibration"][:: 128 // num_samples]
    text = {"dataset": rows, "eval_dataset": tokens["evaluation"]}
    config = GptqQatConfig(method=method, num_samples=num_samples, **text | more)

    placement = {"device_map": "auto", "max_memory": {"cpu": limit}} if limit else {}

    def reload(model):
        model.save_pretrained(out)
        return AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)

    return lambda: AutoModelForCausalLM.from_pretrained(model_id, quantization_config=config, **placement), reload


def llmcompressor(model_id, tokens, out):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    def quantize():
        grid = QuantizationArgs(num_bits=4, symmetric=False, group_size=64)
        groups = {"blocks": QuantizationScheme(targets=["Linear"], weights=grid)}
        return oneshot(
            model=AutoModelForCausalLM.from_pretrained(model_id),
            processor=AutoTokenizer.from_pretrained(model_id),
            dataset=Dataset.from_list(_records(tokens)),
            recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
            num_calibration_samples=len(tokens["calibration"]),
            max_seq_length=LENGTH,
        )

    def dense(model):
        plain = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
        plain.load_state_dict({name: model.get_parameter(name) for name, _ in plain.named_parameters()}, strict=False)
        return plain

    return quantize, dense


def gptqmodel(model_id, tokens, out):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # it refuses to start on two cores otherwise
    from gptqmodel import GPTQModel, QuantizeConfig

    def quantize():
        model = GPTQModel.load(model_id, QuantizeConfig(bits=4, group_size=64, sym=False))
        model.quantize(_records(tokens), batch_size=8)
        return model

    def reload(model):
        model.save(out)
        return GPTQModel.load(out, device="cpu").model

    return quantize, reload


def _records(tokens):
    return [{"input_ids": row, "attention_mask": [1] * LENGTH} for row in tokens["calibration"].tolist()]


if __name__ == "__main__":
    tool, settings, model_id, tokens_file, out = sys.argv[1:]
    tokens = torch.load(tokens_file)
    quantize, runnable = globals()[tool](model_id, tokens, out, **json.loads(settings))
    started = time.perf_counter()
    model = quantize()
    cost = {
        "seconds": time.perf_counter() - started,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }
    model, original = runnable(model), AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    figures = divergence(original, lambda row: model(row[None]).logits[0], tokens["test"])
    with open(f"{out}.json", "w") as file:
        json.dump(cost | figures, file)
