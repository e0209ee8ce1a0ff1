"""The embedding and the head: the two tables with a row for each token, which may be one tensor."""

from typing import Any

from torch import nn

from hf_gptq_qat.core.grid import Scheme
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.task import require_causal
from hf_gptq_qat.nn.embedding import PackedEmbedding


def table_names(model: Any) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def packed_tables(model: Any) -> tuple[str, ...]:
    packed = any(isinstance(module, PackedEmbedding) for module in model.modules())
    return table_names(model) if packed and model.get_output_embeddings() is not None else ()


def is_tied(model: Any) -> bool:
    """By the tensors, as transformers unties two that differ whatever the config says."""
    embedding, head = (next(model.get_submodule(name).parameters()) for name in table_names(model))
    return embedding is head


def check_tables(model: Any, recipe: Recipe) -> None:
    require_causal(model, "take head_bits")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    scaled = type(embedding).__name__.endswith("ScaledWordEmbedding") and hasattr(embedding, "scalar_embed_scale")
    if not ((type(embedding) is nn.Embedding or scaled) and type(head) is nn.Linear):
        kinds = f"{type(embedding).__name__} and {type(head).__name__}"
        raise ValueError(f"head_bits needs a plain embedding and head, and this model has {kinds}")
    if sum(one is embedding.weight for _, one in model.named_parameters(remove_duplicate=False)) > 2:
        raise ValueError("head_bits cannot be used, as other layers share this model's embedding")
    if recipe.activation_bits or recipe.group_size == "tensor":
        raise ValueError("head_bits cannot be used with activation_bits, or with one scale a layer")


def table_scheme(recipe: Recipe, group_size: int) -> Scheme:
    """Eight bits beside four-bit blocks can spare the zero points, and GGUF has no place for them."""
    bits = recipe.head_bits or recipe.bits
    return Scheme(bits, group_size, recipe.symmetric or bits > recipe.bits)


def tie_tables(model: Any, tied: bool) -> None:
    """Make the head share the embedding's tensors, packed or not, so that they are saved and loaded once; or not."""
    (embedding, head), source = table_names(model), model.get_input_embeddings()
    shared = {name: tensor for name, tensor in source.named_parameters() if tied}
    for name, tensor in shared.items():
        model.get_output_embeddings().register_parameter(name, tensor)
    others = {name: to for name, to in model.all_tied_weights_keys.items() if not name.startswith(f"{head}.weight")}
    model.all_tied_weights_keys = others | {f"{head}.{name}": f"{embedding}.{name}" for name in shared}
    model._tied_weights_keys = dict(model.all_tied_weights_keys)
    model.config.tie_word_embeddings = bool(model.all_tied_weights_keys)
