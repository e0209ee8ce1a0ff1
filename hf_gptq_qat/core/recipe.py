"""The settings of a run. The config class and the command line both take their fields from here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

METHODS = ("gptq", "qat", "rtn")
QAT_FIELDS = ("qat_steps", "learning_rate", "extra_samples", "activation_bits", "observer_momentum", "observer_batches")


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(kw_only=True)
class Recipe:
    method: str = option("gptq", "gptq; qat, which adds gradients and training; or rtn, which only rounds.")
    bits: int = option(4, "Bits a weight: 4 or 8.")
    group_size: int | str = option(64, "Weights that share a scale: 16 to 256, -1 for a row, tensor for a layer.")
    symmetric: bool = option(False, "Centre every grid on zero, and store no zero points.")
    head_bits: int | None = option(None, "4 or 8 packs the embedding and the head too; by default they stay in float.")
    num_samples: int = option(128, "Calibration rows, at most.")
    eval_samples: int = option(128, "Test rows, at most.")
    max_length: int = option(512, "Tokens a row, at most.")
    seed: int = option(0, "Seeds the sampled text and the choice of rows.")
    blocks: Sequence[int] | None = option(None, "Indices of the blocks to quantize; all by default.")
    ignore: Sequence[str] = option((), "Layers to leave in float: names, globs, or re:REGEX.")
    act_order: bool = option(True, "Round the columns with the largest inputs first.")
    damp: float = option(0.01, "Damping of the Hessian, as a share of its mean diagonal.")
    block_size: int = option(128, "Columns that the solver rounds between matrix products.")
    qat_steps: int | Sequence[int] = option(
        20, "Training steps of qat, or several budgets for validation to pick from."
    )
    learning_rate: float | None = option(None, "The peak rate of qat, in grid steps; by default 0.25 / sqrt(steps).")
    extra_samples: int | None = option(None, "Self-sampled rows that qat adds to a dataset; by default half as many.")
    activation_bits: int | None = option(None, "8 rounds the layers' inputs too, with one fixed scale a layer.")
    observer_momentum: float = option(0.9, "How much of its old value an input range keeps at each batch.")
    observer_batches: int | None = option(None, "Batches after which input ranges are frozen.")
    max_nll_ratio: float = option(1.10, "The quality gate: quantized NLL over float NLL, at most.")

    def __post_init__(self) -> None:
        self.ignore = _listed(self.ignore)
        self.blocks = None if self.blocks is None else _listed(self.blocks)
        self.qat_steps = self.qat_steps if _whole(self.qat_steps) else _listed(self.qat_steps)
        rules = {
            "method": (self.method in METHODS, " or ".join(map(repr, METHODS))),
            "bits": (_whole(self.bits) and self.bits in (4, 8), "4 or 8"),
            "group_size": (
                self.group_size == "tensor" or _whole(self.group_size, -1, -1) or _whole(self.group_size, 16, 256),
                "16 to 256, -1 or 'tensor'",
            ),
            "symmetric": (isinstance(self.symmetric, bool), "True or False"),
            "head_bits": (
                self.head_bits is None or (_whole(self.head_bits) and self.head_bits in (4, 8)),
                "4, 8 or None",
            ),
            "num_samples": (_whole(self.num_samples, 1), "a whole number, 1 or more"),
            "eval_samples": (_whole(self.eval_samples, 1), "a whole number, 1 or more"),
            "max_length": (_whole(self.max_length, 2), "a whole number, 2 or more"),
            "seed": (_whole(self.seed, 0, 2**63 - 1), "a whole number from 0 to 2**63 - 1"),
            "blocks": (self.blocks is None or all(map(_whole, self.blocks)), "a list of indices from 0"),
            "ignore": (all(isinstance(pattern, str) for pattern in self.ignore), "a list of name patterns"),
            "act_order": (isinstance(self.act_order, bool), "True or False"),
            "damp": (isinstance(self.damp, int | float) and 0 <= self.damp <= 1, "a number from 0 to 1"),
            "block_size": (_whole(self.block_size, 1), "a whole number, 1 or more"),
            "qat_steps": (
                self.qat_steps != [] and all(map(_whole, _listed(self.qat_steps))),
                "a whole number from 0, or a list of them",
            ),
            "learning_rate": (self.learning_rate is None or _positive(self.learning_rate), "a finite number above 0"),
            "extra_samples": (self.extra_samples is None or _whole(self.extra_samples), "a whole number from 0"),
            "activation_bits": (self.activation_bits is None or _whole(self.activation_bits, 8, 8), "8 or None"),
            "observer_momentum": (
                isinstance(self.observer_momentum, int | float) and 0 <= self.observer_momentum < 1,
                "a number from 0 to below 1",
            ),
            "observer_batches": (
                self.observer_batches is None or _whole(self.observer_batches, 1),
                "a whole number, 1 or more",
            ),
            "max_nll_ratio": (_positive(self.max_nll_ratio), "a finite number above 0"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def budgets(self) -> list[int]:
        return sorted(set(_listed(self.qat_steps)))

    @property
    def trains(self) -> bool:
        return self.method == "qat" and max(self.budgets) > 0

    def settings(self) -> dict[str, Any]:
        """These fields alone, so that a subclass's data never reaches a saved file."""
        return {setting.name: getattr(self, setting.name) for setting in fields(Recipe)}


def _whole(value: object, least: int = 0, most: float = math.inf) -> bool:
    return type(value) is int and least <= value <= most


def _positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | int | float) else list(value)
