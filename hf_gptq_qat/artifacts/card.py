"""The model card. Only the part between two marks is ours to rewrite."""

from huggingface_hub import ModelCardData

from hf_gptq_qat.artifacts.manifest import MANIFEST_FILE, Manifest
from hf_gptq_qat.artifacts.summary import measured_on, quality_rows, verdict

CARD_FILE = "README.md"
START, END = "<!-- hf_gptq_qat: start -->", "<!-- hf_gptq_qat: end -->"

FINE_TUNING = {
    "qat": " It has been fine-tuned on its grid, so it is not a copy of the base model.",
    "adapter": " An adapter has been merged into it. Float, below, is the merged model before it was packed again.",
}

BODY = """\
# {title}

Quantized with `hf_gptq_qat`: {method}, {bits} bits, group size {group_size}, {grid}{inputs}.{tuning}

{quality}{verdict}

`{manifest_file}` has the full recipe, the error of each layer and the hash of each file.

```python
import hf_gptq_qat  # keeps the weights packed; without it, install compressed-tensors
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("path/to/this/model")
```
"""


def render_card(manifest: Manifest, existing: str | None) -> str:
    # A Hub id is plain by the Hub's own rules. A local folder's name could be anything, so it stays out.
    base = manifest["base_model"]["id"] if manifest["base_model"]["commit"] else None
    if existing is None:
        metadata = ModelCardData(
            library_name="transformers", base_model=base, tags=["hf_gptq_qat", "compressed-tensors"]
        )
        existing = f"---\n{metadata.to_yaml()}\n---\n"
    before, _, rest = existing.partition(START)
    after = rest.partition(END)[2] or "\n"
    return f"{before.rstrip()}\n\n{START}\n{_body(manifest, base)}{END}{after}"


def _body(manifest: Manifest, base: str | None) -> str:
    recipe, figures, quality = manifest["recipe"], manifest["evaluation"], ""
    if figures is not None:
        header, *rows = quality_rows(figures, manifest["size"])
        table = "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
        quality = f"{table}\n\n{measured_on(figures)} Ranges are 95% intervals.\n\n"
    return BODY.format(
        title=f"INT{recipe['bits']} version of `{base}`" if base else f"INT{recipe['bits']} model",
        method=recipe["method"].upper(),
        bits=recipe["bits"],
        group_size=recipe["group_size"],
        grid="symmetric" if recipe["symmetric"] else "asymmetric",
        inputs=f", with {recipe['activation_bits']}-bit activations" if recipe.get("activation_bits") else "",
        tuning=FINE_TUNING.get(manifest.get("fine_tuning", ""), ""),
        quality=quality,
        verdict=verdict(manifest["decision"]),
        manifest_file=MANIFEST_FILE,
    )
