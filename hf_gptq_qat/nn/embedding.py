"""An embedding whose table stays packed."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from hf_gptq_qat.core.grid import Grid, QuantizedWeight
from hf_gptq_qat.core.packing import PackedWeight, unpack
from hf_gptq_qat.nn.linear import PackedLayer


class PackedEmbedding(PackedLayer, nn.Embedding):
    """Its tensors are those of a packed head, which can therefore share them."""

    def __init__(self, weight: PackedWeight, original: Any) -> None:
        super().__init__(weight, None)
        self.num_embeddings, self.embedding_dim = self.out_features, self.in_features
        self.padding_idx = original.padding_idx
        # Gemma and others multiply what they look up.
        self.factor = getattr(original, "scalar_embed_scale", 1)
        hollow = copy.copy(original)
        hollow._parameters, hollow._buffers = {}, dict(original._buffers)
        self.hollow = [hollow]  # to dequantize into; in a list, so that it is no child

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids.flatten()
        found = self._values(rows) if self.edited is None else self.edited.index_select(0, rows)
        found = found.view(*ids.shape, self.embedding_dim)
        return found if self.factor == 1 else found * found.new_tensor(self.factor)

    def _values(self, rows: Tensor) -> Tensor:
        words, scale, zero_words, bits, columns = self.packed
        codes, scale, per_word = unpack(words.index_select(0, rows), bits, columns), scale[rows], 32 // bits
        if zero_words is None:
            zero = torch.full_like(scale, 2 ** (bits - 1))
        else:
            zero = (zero_words[rows // per_word] >> (rows % per_word * bits)[:, None]) & (2**bits - 1)
        return QuantizedWeight(codes, Grid(scale, zero, bits)).dequantize()
