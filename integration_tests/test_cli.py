import json
import subprocess
import sys
from pathlib import Path

import pytest

SMALL = ["--num-samples", "8", "--max-length", "32"]


def test_the_script_prints_json_and_nothing_but_progress_besides(llama, tmp_path):
    script = Path(__file__).parents[1] / "scripts" / "calibrate_and_save.py"
    done = subprocess.run([sys.executable, script, llama, tmp_path, *SMALL, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((tmp_path / "quantization_manifest.json").read_text())
    lines = [line for line in done.stderr.splitlines() if line.strip()]
    assert lines and all(line.startswith(("Expect", "Sampling", "Running", "Quantizing", "Scoring")) for line in lines)


def test_flags_reach_the_recipe_and_the_table_is_printed(run, llama):
    flags = "--bits 8 --group-size row --symmetric --no-act-order --blocks 0,1 --ignore k_proj --ignore mlp --damp 0.1"
    status, out, _ = run("quantize", llama, "out", *SMALL, *flags.split())
    recipe = json.loads(Path("out/quantization_manifest.json").read_text())["recipe"]
    wanted = {"bits": 8, "group_size": -1, "symmetric": True, "act_order": False, "blocks": [0, 1], "damp": 0.1}
    assert status == 0
    assert recipe == recipe | wanted | {"ignore": ["k_proj", "mlp"]}
    assert all(word in out for word in ("Size", "Perplexity", "KL", "self-sampled", "PASS"))


@pytest.mark.filterwarnings("ignore::hf_gptq_qat.QualityGateWarning")
def test_a_failed_gate_keeps_the_output(run, llama):
    status, out, _ = run("quantize", llama, "out", *SMALL, "--max-nll-ratio", "0.5")
    assert status == 3 and "FAIL" in out and Path("out/model.safetensors").exists()
    assert "already quantized" in run("quantize", "out", "twice")[2]
    assert "already quantized" in run("compare", "out")[2]


def test_evaluate_repeats_the_figures_of_the_run(run, llama):
    made = json.loads(run("quantize", llama, "out", *SMALL, "--eval-dataset", "text.txt", "--json")[1])
    scoring = ["evaluate", "out", "--dataset", "text.txt", "--max-length", "32"]
    figures = json.loads(run(*scoring, "--reference", llama, "--json")[1])["evaluation"]
    for name in ("float_nll", "quantized_nll", "kl", "tokens"):
        assert figures[name] == pytest.approx(made["evaluation"][name])
    assert run(*scoring, "--reference", llama, "--max-nll-ratio", "0.5")[0] == 3
    assert run(*scoring, "--max-nll-ratio", "0.5")[0] == 1
    assert "No verdict" in run(*scoring)[1]


def test_compare(run, llama):
    status, out, _ = run("compare", llama, *SMALL, "--dataset", "text.txt", "--json")
    original, *rows = json.loads(out)["results"]
    assert status == 0 and original["method"] == "float"
    assert [(row["group_size"], row["method"]) for row in rows] == [
        (g, m) for g in (-1, 128, 64, 32) for m in ("rtn", "gptq")
    ]
    assert rows[0]["bytes"] < rows[-1]["bytes"] < original["bytes"] and rows[-1]["kl"] < rows[0]["kl"]
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")
    assert "128*" in run("compare", llama, *SMALL, "--group-sizes", "128")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{model} out --bits 3", "bits must be 4 or 8"),
        ("{model} out --group-size big", "--group-size"),
        ("{model} out --dataset missing.txt", "no such file"),
        ("{model} {model}", "holds another model"),
        ("{model} text.txt/out", "is a file"),
        ("./nowhere out", "no such model folder"),
    ],
)
def test_errors_are_one_line_and_leave_nothing(run, llama, arguments, message):
    status, out, err = run("quantize", *(part.format(model=llama) for part in arguments.split()))
    last = err.splitlines()[-1]
    assert status in (1, 2) and not out and not Path("out").exists()
    assert last.startswith("error: ") and message in last and "Sampling" not in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-memory", "8"], "with a unit"),
        (["--blocks", "0-1"], "separate several by commas"),
        (["--device", "gpu"], "such as cpu"),
        (["--qat-steps", "5", "--dry-run"], "does nothing without --method qat"),
    ],
)
def test_a_mistaken_flag_is_explained(run, llama, flags, message):
    assert message in run("quantize", llama, "out", *flags)[2]


def test_a_wrong_reference_and_damaged_weights_are_named(run, llama, saved_model):
    run("quantize", llama, "out", "--method", "rtn", "--dataset", "text.txt")
    assert "goes after --reference" in run("evaluate", llama, "--reference", "out")[2]
    assert "Quantized" not in run("evaluate", llama, "--dataset", "text.txt")[1]
    assert "already quantized" in run("verify", "out", "--dataset", "text.txt", "--reference", "out")[2]
    other = saved_model(vocab_size=300)
    assert "different vocabularies" in run("verify", "out", "--dataset", "text.txt", "--reference", other)[2]
    weights = Path("out/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "damaged" in run("evaluate", "out")[2]
    assert "damaged" in run("push", "out", "me/model", "--force")[2]
