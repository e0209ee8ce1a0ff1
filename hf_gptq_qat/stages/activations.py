"""Fix a scale for the inputs of each packed layer, from the ranges that calibration shows."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat.core.fake_quant import input_scale
from hf_gptq_qat.core.observer import RangeObserver
from hf_gptq_qat.model.head import head_inputs
from hf_gptq_qat.model.layers import packed_layers
from hf_gptq_qat.model.task import Batch
from hf_gptq_qat.progress import progress


def observe_inputs(model: PreTrainedModel, batches: list[Batch], momentum: float) -> None:
    layers = packed_layers(model)
    observers = {name: RangeObserver(momentum).to(model.device) for name in layers}

    def observe(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        observers[name](args[0])

    with ExitStack() as hooks, progress("Observing ranges", len(batches), "batch") as bar:
        for name, layer in layers.items():
            layer.round_inputs(None)
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe, name)))
        for batch in batches:
            head_inputs(model, batch)
            bar.update()
    for name, layer in layers.items():
        if not observers[name].batches:
            raise ValueError(f"{name} got no input in calibration, so its range is unknown: add it to ignore")
        layer.round_inputs(input_scale(observers[name].range(), layer.weight_scale.dtype))
