"""Load checkpoints in a process that never imports the plugin: stock_reader.py IDS_FILE FOLDER..."""

import re
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

ids = torch.load(sys.argv[1])
for folder in map(Path, sys.argv[2:]):
    try:
        model = AutoModelForCausalLM.from_pretrained(folder)
    except re.error as error:
        torch.save({"refusal": str(error)}, folder / "stock.pt")
        continue
    logits = model(ids).logits.detach()  # the first pass expands the weights
    torch.save({"logits": logits, "weights": dict(model.state_dict())}, folder / "stock.pt")
assert "hf_gptq_qat" not in sys.modules
