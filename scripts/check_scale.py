"""On random Llama models: kill `quantize` at random moments and run it again, or see how its time and memory grow."""

import argparse
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from hf_gptq_qat import calibration
from hf_gptq_qat.cli.main import main

SETS_A_BLOCK = 4


def start(work, *arguments):
    """Forked, which spares the imports. So this process must never start torch's threads."""
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def make_model(folder, width, blocks):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=blocks, **sizes)).bfloat16().save_pretrained(folder)
    Path("ids.jsonl").write_text("\n".join(map(str, torch.randint(1000, (400, 512)).tolist())))


def quantize(model, out, *flags):
    """Notes each set of layers that it begins to solve, and its peak memory."""
    solve, sys.stdout, sys.stderr = calibration.gptq, *[open(f"{out}.log", "a")] * 2  # noqa: SIM115

    def noting(*arguments):
        with open(f"{out}.solved", "a") as notes:
            notes.write(".")
        return solve(*arguments)

    calibration.gptq = noting
    try:
        main(["quantize", model, out, "--dataset", "ids.jsonl", "--eval-samples", "1", *flags])
    finally:
        Path(f"{out}.peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def finish(*arguments):
    started = time.perf_counter()
    (process := start(quantize, *arguments)).join()
    assert process.exitcode == 0, Path(f"{arguments[1]}.log").read_text()
    return time.perf_counter() - started


def kills():
    start(make_model, "float", 256, 4).join()
    flags, chance, again, saved = ("--num-samples", "4"), random.Random(), [], 0
    seconds = min(finish("float", name, *flags) for name in ("warm", "whole"))
    expected = {
        name: tensor.view(torch.uint8).numpy().tobytes()
        for name, tensor in load_file("whole/model.safetensors").items()
    }
    while len(again) < 20:
        out, saving = f"out{chance.getrandbits(32)}", len(again) % 3 == 0
        process = start(quantize, "float", out, *flags)
        while saving and process.is_alive() and not any(Path(out).glob(".saving-*")):
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.08 if saving else seconds))
        process.kill()
        process.join()
        saved += Path(out, "config.json").exists()
        finish("float", out, *flags)
        found = load_file(f"{out}/model.safetensors")
        assert {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in found.items()} == expected
        assert not any(Path(out).glob(".*")), "working files were left"
        again.append(len(Path(f"{out}.solved").read_text()) - 4 * SETS_A_BLOCK)
    print(f"20 kills, {saved} of them after the checkpoint was in place, and the same tensors every time.")
    print(f"Sets solved again, of {SETS_A_BLOCK} a block: {again}")
    assert max(again) <= SETS_A_BLOCK


def growth():
    print("| Blocks | Rows | Limit | Seconds | Peak MB | Result, MB |\n|---|---|---|---|---|---|")
    for blocks in (2, 20):
        start(make_model, f"float{blocks}", 768, blocks).join()
    for blocks, rows, limit in ((2, 8, "700MB"), (20, 8, "700MB"), (2, 24, "1100MB"), (2, 240, "1100MB")):
        out = f"out{blocks}-{rows}"
        seconds = finish(f"float{blocks}", out, "--num-samples", str(rows), "--max-memory", limit)
        peak, size = int(Path(f"{out}.peak").read_text()) * 1024, Path(out, "model.safetensors").stat().st_size
        print(f"| {blocks} | {rows} | {limit} | {seconds:.1f} | {peak / 1e6:.0f} | {size / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "growth"])
    check = globals()[parser.parse_args().check]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        check()
