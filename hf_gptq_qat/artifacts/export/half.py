"""Both GGUF and the GPTQ layout keep scales in float16."""

from typing import Any

from hf_gptq_qat.model.layers import packed_layers


def half_objection(model: Any) -> str | None:
    for name, layer in packed_layers(model).items():
        if not (layer.weight_scale.float().max() * 2**layer.bits).half().isfinite():
            return f"the weights of {name} are too large for float16"
    return None
