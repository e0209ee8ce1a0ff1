"""GGUF for llama.cpp. Its Q4_0, Q4_1 and Q8_0 blocks are groups of 32 on a grid like ours, so codes carry over."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from hf_gptq_qat.artifacts.export import gguf_tokenizer
from hf_gptq_qat.artifacts.export.half import half_objection
from hf_gptq_qat.core.grid import QuantizedWeight
from hf_gptq_qat.core.solver import stack_rows
from hf_gptq_qat.model.layers import packed_layers

BLOCK = 32
Arch = gguf.MODEL_ARCH
Kind = gguf.GGMLQuantizationType
ARCHITECTURES = {"llama": Arch.LLAMA, "mistral": Arch.LLAMA, "qwen2": Arch.QWEN2, "qwen3": Arch.QWEN3}
KINDS = {(4, True): Kind.Q4_0, (4, False): Kind.Q4_1, (8, True): Kind.Q8_0}  # by bits and symmetry
FLOATS = {torch.bfloat16: Kind.BF16, torch.float16: Kind.F16, torch.float32: Kind.F32}


def objection(model: Any) -> str | None:
    config, recipe = model.config, model.hf_quantizer.quantization_config
    if config.model_type not in ARCHITECTURES:
        return f"it is a {config.model_type} model, and only {', '.join(ARCHITECTURES)} are written"
    if (recipe.bits, recipe.symmetric) not in KINDS:
        return "its 8-bit blocks have no zero point: quantize with symmetric=True"
    for name, layer in packed_layers(model).items():
        if layer.group_size % BLOCK:
            return f"its blocks hold {BLOCK} weights, and {name} has groups of {layer.group_size}"
    if config.hidden_act != "silu":
        return f"llama.cpp would use silu, and the model uses {config.hidden_act}"
    if config.model_type == "qwen3" and config.attention_bias:
        return "llama.cpp would drop the biases of Qwen3's attention"
    rope = config.rope_parameters["rope_type"]
    if rope not in ("default", "linear") and (rope, ARCHITECTURES[config.model_type]) != ("llama3", Arch.LLAMA):
        return f"rotary scaling of type {rope} is not written"
    return gguf_tokenizer.objection(model.hf_quantizer.tokenizer) or half_objection(model)


def write(model: Any, file: Path) -> None:
    config, recipe = model.config, model.hf_quantizer.quantization_config
    architecture, kind = ARCHITECTURES[config.model_type], KINDS[recipe.bits, recipe.symmetric]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, model)
    gguf_tokenizer.write(writer, model.hf_quantizer.tokenizer, config.vocab_size)

    names, packed = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), packed_layers(model)
    for name, tensor in model.named_parameters():  # a tied head is not among them, and llama.cpp ties it too
        module, _, part = name.rpartition(".")
        if part in ("weight", "bias", "weight_packed"):
            rows = _row_order(module, len(tensor), model)
            if part == "weight_packed":
                stored = KINDS[packed[module].bits, packed[module].weight_zero_point is None]
                data = _blocks(stack_rows([packed[module].packed.unpack()], rows), stored)
            else:
                data = tensor.detach()[rows].to(torch.float32 if tensor.dim() == 1 else tensor.dtype)
                stored = FLOATS[data.dtype]
            target = f"{names[module]}.{part.removesuffix('_packed')}"
            writer.add_tensor(target, data.view(torch.uint8).numpy(), raw_dtype=stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _describe(writer: gguf.GGUFWriter, model: Any) -> None:
    config, rope, width = model.config, model.config.rope_parameters, _head_width(model)
    manifest = model.quantization_manifest
    writer.add_name(manifest["base_model"]["id"] or "model")
    if manifest.get("license"):
        writer.add_license(manifest["license"]["license"])
    # llama.cpp has no sliding window for these models, and within one window there is no difference.
    writer.add_context_length(min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**31))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":  # as a divisor for each frequency
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.float()).numpy())


def _head_width(model: Any) -> int:
    return model.model.layers[0].self_attn.head_dim


def _row_order(module: str, rows: int, model: Any) -> Tensor | slice:
    """transformers rotates each head's two halves against each other, and llama.cpp's Llama rotates neighbours."""
    if ARCHITECTURES[model.config.model_type] != Arch.LLAMA or not module.endswith(("q_proj", "k_proj")):
        return slice(None)
    return torch.arange(rows).view(-1, 2, _head_width(model) // 2).mT.flatten()


def _blocks(weight: QuantizedWeight, kind: Kind) -> Tensor:
    """Each is a float16 scale, in Q4_1 the value of code 0, and then the codes."""
    weight = weight.regrouped(BLOCK)
    scale, codes = weight.grid.scale.float()[..., None], weight.codes.unflatten(1, (-1, BLOCK))
    header = torch.cat([scale, -scale * weight.grid.zero[..., None]], -1) if kind == Kind.Q4_1 else scale
    body = codes ^ 128 if kind == Kind.Q8_0 else codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4
    return torch.cat([header.half().contiguous().view(torch.uint8), body], -1).flatten(1)
