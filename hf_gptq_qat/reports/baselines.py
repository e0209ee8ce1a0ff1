"""What a study sets QAT beside: torchao's rounding, and a float model trained for as long."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat.core.grid import range_grid
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import matrix, pack_layer
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.model.torchao import read_weight
from hf_gptq_qat.model.trainable import make_trainable, qat_layers
from hf_gptq_qat.nn.qat import WeightQuantizer
from hf_gptq_qat.stages.distill import Lesson, train


def round_with_torchao(model: PreTrainedModel, plan: Plan) -> None:
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    for name, scheme in plan.schemes.items():
        weight = matrix(model.get_submodule(name))
        copy = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        copy.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
        kind = getattr(torch, f"int{scheme.bits}")
        quantize_(copy, IntxWeightOnlyConfig(weight_dtype=kind, granularity=PerGroup(scheme.group_size)))
        pack_layer(model, name, read_weight(name, copy))


class _NoRounding(WeightQuantizer):
    def forward(self, weight: Tensor) -> Tensor:
        grouped = weight.unflatten(1, (self.scale.shape[1], -1))
        return (grouped * self.log_gain.exp()[..., None]).flatten(1).to(self.scale.dtype)


def train_control(model: PreTrainedModel, plan: Plan, recipe: Recipe, lessons: Sequence[Lesson], steps: int) -> None:
    """Train the float layers just as a candidate's are, with the same parameters and rates, but never round them."""
    for name, scheme in plan.schemes.items():
        weight = matrix(model.get_submodule(name))
        grid = range_grid(weight, scheme, weight.dtype)
        make_trainable(model, name, weight, grid, scheme, replace(recipe, activation_bits=None))
        qat_layers(model)[name].weight_quantizer = _NoRounding(grid, scheme)
    train(model, lessons, steps, recipe.learning_rate)
