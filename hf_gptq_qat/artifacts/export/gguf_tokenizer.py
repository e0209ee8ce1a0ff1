"""A tokenizer as GGUF metadata. llama.cpp splits text by rules that it knows by name, so ours must be one of those."""

import json
import re
from typing import Any

import gguf

from hf_gptq_qat.data.rows import opening_tokens

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# By the steps of the pre-tokenizer, and whether a word that is in the vocabulary skips the merges.
SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS % r"\p{N}", "bytes"), False): "qwen2",
    ((_WORDS % r"\p{N}{1,3}", "bytes"), True): "llama-bpe",
}
Type = gguf.TokenType


def objection(tokenizer: Any) -> str | None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return "it needs a tokenizer.json beside the model"
    rules = _rules(tokenizer)
    if rules["model"]["type"] != "BPE" or not (_is_sentencepiece(rules) or _splitter(rules)):
        return "llama.cpp would split text otherwise than this tokenizer does"
    return None


def write(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    rules, added = _rules(tokenizer), tokenizer.added_tokens_decoder
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    merges, pieces = rules["model"]["merges"], _is_sentencepiece(rules)

    def kind(index: int) -> Type:
        if pieces and index == tokenizer.unk_token_id:
            return Type.UNKNOWN
        if index in added:
            return Type.CONTROL if added[index].special else Type.USER_DEFINED
        if pieces and re.fullmatch("<0x[0-9A-F]{2}>", tokens[index]):
            return Type.BYTE
        return Type.NORMAL if index in known else Type.UNUSED

    writer.add_tokenizer_model("llama" if pieces else "gpt2")
    writer.add_tokenizer_pre(_splitter(rules) or "default")
    writer.add_token_list(tokens)
    writer.add_token_types([kind(index) for index in range(size)])
    if pieces:  # there the pair that makes the best-scored token merges first
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    for role in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None and index < size:
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(bool(opening_tokens(tokenizer)))
    writer.add_add_eos_token(tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id)
    if template := tokenizer.chat_template:
        named = isinstance(template, dict)
        writer.add_chat_template([{"name": k, "template": v} for k, v in template.items()] if named else template)


def _rules(tokenizer: Any) -> dict[str, Any]:
    """From the tokenizer that runs, as transformers may have replaced parts of tokenizer.json."""
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [] if part is None else part.get("pretokenizers") or part.get("normalizers") or [part]


def _is_sentencepiece(rules: dict[str, Any]) -> bool:
    steps = _steps(rules["normalizer"]) + _steps(rules["pre_tokenizer"])
    marks_spaces = all("▁" in step.values() and not step.get("split") for step in steps)
    return bool(rules["model"].get("byte_fallback") and steps and marks_spaces)


def _splitter(rules: dict[str, Any]) -> str | None:
    def name(step: dict[str, Any]) -> str | None:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                return "words" if step["use_regex"] else "bytes"
            case {"type": "Digits", "individual_digits": True}:
                return "digits"
            case {"type": "Split", "behavior": "Isolated", "invert": False}:
                return step["pattern"].get("Regex")
        return None

    if any(step["type"] not in ("NFC", "Sequence") for step in _steps(rules["normalizer"])):
        return None
    steps: Any = tuple(map(name, _steps(rules["pre_tokenizer"])))
    return SPLITTERS.get((steps, bool(rules["model"].get("ignore_merges"))))
