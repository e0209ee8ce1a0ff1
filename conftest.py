"""Tiny random models and a tiny tokenizer, shared by all tests. Nothing here touches the network."""

import os
import random
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

from hf_gptq_qat import GptqQatConfig
from hf_gptq_qat.cli import main as entry

CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"


def tiny_model(kind="llama", dtype=torch.float32, **sizes):
    settings = {
        "vocab_size": 260,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
        "initializer_range": 0.05,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | sizes), dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a lost bias
            torch.nn.init.normal_(parameter, std=0.05)
    return model.eval()


def byte_tokenizer():
    """One token a byte, with BOS in front."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def token_rows(count, length=32, seed=0):
    return torch.randint(2, 258, (count, length), generator=torch.Generator().manual_seed(seed))


def text_lines(count, seed=0):
    chance = random.Random(seed)
    return [" ".join("".join(chance.choices("abcdefgé", k=5)) for _ in range(4)) for _ in range(count)]


def quantized(folder, **settings):
    settings = {"dataset": token_rows(16), "eval_dataset": token_rows(4, seed=1)} | settings
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=GptqQatConfig(**settings))


def trainer(model, folder, **options):
    """Six steps on `token_rows(8)`."""
    options = {"max_steps": 6, "learning_rate": 5e-3, "per_device_train_batch_size": 4, "use_cpu": True} | options
    rows = [{"input_ids": row, "labels": row} for row in token_rows(8)]
    return Trainer(model, TrainingArguments(folder, **options), train_dataset=rows)


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """Saves a tiny float model with its tokenizer, and gives the folder."""

    def save(*args, **kwargs):
        folder = tmp_path_factory.mktemp("float")
        tiny_model(*args, **kwargs).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def llama(saved_model):
    return saved_model("llama")


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in a folder that holds text.txt, and gives its status, stdout and stderr."""
    monkeypatch.setattr(entry, "_silence_libraries", lambda: None)  # it would outlast the test
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("\n".join(text_lines(100)), "utf-8")

    def command(*arguments):
        with pytest.raises(SystemExit) as stopped:
            entry.main([str(argument) for argument in arguments])
        return stopped.value.code or 0, *capsys.readouterr()

    return command
