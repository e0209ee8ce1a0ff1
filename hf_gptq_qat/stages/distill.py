"""Train codes and scales end to end, towards the float model's predictions or the next token."""

import math
import statistics
import time
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple, cast

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat import crew
from hf_gptq_qat.kernels.cpu_attention import FastAttention
from hf_gptq_qat.model.head import Head
from hf_gptq_qat.model.task import Batch, Task, targets_of
from hf_gptq_qat.model.trainable import only_training, qat_layers, saturation
from hf_gptq_qat.nn.qat import QatLinear
from hf_gptq_qat.progress import progress

# Over this root of the steps. Noise then moves a weight as far whatever the budget, and flips few codes.
RATE = 0.25
WARM_UP = 0.1  # of the steps


class Lesson(NamedTuple):
    batch: Batch
    teacher: Tensor | None
    """The float model's head inputs for these rows. Without them the loss is the next token's."""
    head: Head
    """The float model's too, as ours may have been packed since."""


class Part(NamedTuple):
    """What a slice of a batch's positions came to."""

    loss: float
    positions: int
    bytes_in_use: int


def train(model: PreTrainedModel, lessons: Sequence[Lesson], steps: int, rate: float | None) -> dict[str, Any]:
    """Train the model's `QatLinear` layers, one lesson a step, and report on it. `rate` is in steps of the grid."""
    started, head, layers = time.perf_counter(), lessons[0].head, list(qat_layers(model).values())
    rate = RATE / math.sqrt(steps) if rate is None else rate
    masters, gains = [layer.weight for layer in layers], [layer.weight_quantizer.log_gain for layer in layers]
    # A gain moves a whole group, and the ends of its grid most of all.
    groups = [
        {"params": masters, "lr": rate},
        {"params": gains, "lr": rate / (4 * layers[0].weight_quantizer.grid.top)},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    schedule = [min((step + 1) / (WARM_UP * steps), 1 - step / steps) for step in range(steps)]
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    losses, seconds, peak_bytes = [], [], 0

    with only_training(model, masters + gains), progress("Training", steps, "step") as bar, FastAttention():
        for lesson, share in zip(islice(cycle(lessons), steps), schedule, strict=True):
            step_started, parts = time.perf_counter(), list[Part]()
            head.backpropagate(lesson.batch, partial(_gradient, head, lesson, parts))
            losses.append(sum(part.loss for part in parts) / sum(part.positions for part in parts))
            peak_bytes = max(peak_bytes, *(part.bytes_in_use for part in parts), _bytes_in_use(model.device))
            if crew.size() > 1:  # a sum serves as the mean. An expert that this batch missed has no gradient here
                for parameter in masters + gains:
                    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    crew.add_up([parameter.grad])
            if all(gain.grad is None or gain.grad.isfinite().all() for gain in gains):  # float16 may overflow
                for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                    group["lr"] = share * peak_rate
                _step_in_grid_units(optimizer, layers)
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - step_started)
            bar.update()
    return {
        "learning_rate": rate,
        "first_loss": losses[0],
        "last_loss": losses[-1] if math.isfinite(losses[-1]) else None,
        "seconds": time.perf_counter() - started,
        "median_step_seconds": statistics.median(seconds),
        "peak_bytes": peak_bytes,
        "saturation": saturation(model),
    }


def _gradient(head: Head, lesson: Lesson, parts: list[Part], logits: Tensor, positions: slice) -> Tensor:
    """Of the loss summed over positions: a mean would underflow in float16, and Adam does not mind the scale."""
    student = logits.log_softmax(1, dtype=torch.float32)
    if lesson.teacher is None:
        tokens = cast(Tensor, targets_of(lesson.batch))[positions, None]
        loss = -student.gather(1, tokens).sum()
        gradient = student.exp_().scatter_(1, tokens, -1.0, reduce="add")
    elif head.task is Task.VECTORS:
        gradient = logits.float() - head(lesson.teacher[positions])
        loss = gradient.square().sum() / 2
    else:
        teacher = head(lesson.teacher[positions]).log_softmax(1, dtype=torch.float32)
        wanted = teacher.exp()
        loss = teacher.sub_(student).mul_(wanted).nansum()
        gradient = student.exp_().sub_(wanted)
    parts.append(Part(float(loss), len(logits), _bytes_in_use(logits.device)))
    return gradient


@torch.no_grad()
def _step_in_grid_units(optimizer: torch.optim.Optimizer, layers: list[QatLinear]) -> None:
    """Adam moves every number about equally far. Dividing by the scales first makes that a share of each grid step."""
    scales = [layer.weight_quantizer.scale.float()[..., None] for layer in layers]
    grouped = [layer.matrix.unflatten(1, (scale.shape[1], -1)) for layer, scale in zip(layers, scales, strict=True)]
    torch._foreach_div_(grouped, scales)
    optimizer.step()
    torch._foreach_mul_(grouped, scales)


def _bytes_in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
