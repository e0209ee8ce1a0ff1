"""Tiny random models of any architecture, made by shrinking the sizes in its default config."""

import copy
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 260
SIZES = {
    128: """hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim d_embed
        lru_width attention_hidden_size input_embedding_size output_embedding_size ple_embed_dim dim""",
    192: """intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        hidden_dim intermediate_size_mlp dense_intermediate_size mlp_dim prefix_dense_intermediate_size
        feed_forward_size dim_ff first_dense_intermediate_size""",
    64: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size share_expert_dim kv_lora_rank q_lora_rank o_lora_rank
        expert_intermediate_size hidden_size_per_layer_input moe_latent_size routed_expert_hidden_size""",
    32: """head_dim d_kv d_head dim_head kv_channels v_head_dim global_head_dim swa_head_dim index_head_dim qk_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim attention_head_size head_size""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window mamba_d_state state_size ssm_state_size
        chunk_size mamba_chunk_size attention_chunk_size index_topk""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads index_n_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts
        num_experts_per_token
        experts_per_token decoder_layers encoder_layers num_decoder_layers num_encoder_layers depth o_groups""",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers",
    VOCABULARY: "vocab_size decoder_vocab_size shape_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
NEEDED = ("num_experts", "n_routed_experts", "num_experts_per_tok")  # some configs have no default
LAYERS = 4
LARGEST = 30e6  # parameters: beyond that, some size was not found

# What the general rule cannot know.
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32}
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    **{kind: {"head_dim": 32} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"global_head_dim": 32} for kind in ("gemma4_text", "gemma4_unified_text")},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"intermediate_size": 256},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 32},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
}


def tiny_config(kind: str, **changes: Any) -> Any:
    return _shrunk(CONFIG_MAPPING[kind](), SPECIAL.get(kind, {}) | changes)


def _shrunk(config: Any, changes: dict[str, Any]) -> Any:
    settings = config.to_dict()
    depth = next((settings[name] for name in DEPTHS if isinstance(settings.get(name), int)), None)
    for name, value in list(settings.items()):
        if name.startswith("_") or name in ("model_type", "transformers_version", "per_layer_config"):
            del settings[name]
        elif isinstance(inner := vars(config).get(name), PreTrainedConfig):
            settings[name] = _shrunk(inner, SPECIAL.get(inner.model_type, {}))
        elif isinstance(value, list) and len(value) == depth and len(value) > LAYERS:
            settings[name] = [SMALL.get(name, entry) for entry in _every_kind(value)]
        elif type(value) is int and name in (*SMALL, *DEPTHS):
            settings[name] = SMALL.get(name, min(value, LAYERS))
        elif name in NEEDED and value is None:
            settings[name] = SMALL[name]
        elif name.endswith(("token_id", "token_index")) and value is not None and max(_listed(value)) >= VOCABULARY:
            settings[name] = 1 if name.startswith(("bos", "eos", "pad")) else VOCABULARY - 1
    if "qk_rope_head_dim" in settings and "kv_lora_rank" in settings:  # latent attention shares no heads
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 16} if "head_dim" in settings else {})
    if "is_decoder" in settings and not settings.get("is_encoder_decoder"):
        settings["is_decoder"] = True
    return type(config)(**settings | changes)


def _listed(value: Any) -> list[int]:
    return value if isinstance(value, list) else [value]


def _every_kind(layers: list[Any]) -> list[Any]:
    """The first few, with any kind of layer that they lack in place of the last ones."""
    kept = layers[:LAYERS]
    missing = [kind for kind in dict.fromkeys(map(str, layers)) if kind not in map(str, kept)]
    return kept[: LAYERS - len(missing)] + missing if isinstance(kept[0], str) and len(missing) < LAYERS else kept


def tiny_random_model(auto_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        if (count := auto_class.from_config(copy.deepcopy(config)).num_parameters()) > LARGEST:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    # Many weights start at zero or one, which would hide a tensor that was lost.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model
