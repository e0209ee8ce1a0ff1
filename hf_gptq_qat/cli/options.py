"""Flags that the commands share. Those of the recipe are made from its fields."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click
from accelerate.utils import convert_file_size_to_int

from hf_gptq_qat.core.recipe import METHODS, Recipe

GATE_FAILED = 3  # the exit status
TRUST = "trust_remote_code"  # its key in the context's `meta`

Decorator = Callable[[Any], Any]


def exit_status(decision: dict[str, Any] | None) -> int:
    return GATE_FAILED if decision and not decision["passed"] else 0


def whole_number(text: str) -> int:
    if not text.strip().removeprefix("-").isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def group_size(text: str) -> int | str:
    named: dict[str, int | str] = {"row": -1, "tensor": "tensor"}
    return named.get(text) or whole_number(text)


def memory_size(text: str) -> int:
    try:
        return convert_file_size_to_int(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a size with a unit, such as 8GB or 500MiB") from None


def comma_separated(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def listed(text: str) -> list[Any]:
        try:
            return [parse(item.strip()) for item in text.split(",")]
        except ValueError as error:
            raise ValueError(f"{error}; separate several by commas") from None

    return listed


SPECIAL: dict[str, dict[str, Any]] = {
    "method": {"type": click.Choice(METHODS)},
    "group_size": {
        "type": group_size,
        "default": str(Recipe.group_size),
        "metavar": "16..256|row|tensor",
        "help": "Weights that share a scale.",
    },
    "blocks": {"type": comma_separated(whole_number), "metavar": "I,J,..."},
    "ignore": {
        "multiple": True,
        "metavar": "PATTERN",
        "help": "Layers to leave in float: a name, a glob, or re:REGEX. Repeat the flag for more.",
    },
    "qat_steps": {"type": comma_separated(whole_number), "default": str(Recipe.qat_steps), "metavar": "N,N,..."},
    "learning_rate": {"type": float},
    **{name: {"type": int} for name in ("head_bits", "extra_samples", "activation_bits", "observer_batches")},
}


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def recipe_options(
    *, only: tuple[str, ...] = (), without: tuple[str, ...] = (), defaults: dict[str, Any] | None = None
) -> Decorator:
    options = []
    for setting in fields(Recipe):
        if setting.name not in without and (not only or setting.name in only):
            flag = setting.name.replace("_", "-")
            declaration = f"--{flag}/--no-{flag}" if setting.type is bool else f"--{flag}"
            details = {"default": setting.default, "show_default": True, **setting.metadata}
            details |= SPECIAL.get(setting.name, {})
            details["default"] = (defaults or {}).get(setting.name, details["default"])
            options.append(click.option(declaration, **details))
    return together(*options)


SOURCE = "a file, a folder, or a Hub dataset as ID[@REVISION][:CONFIG[:SPLIT]]"

data_options = together(
    click.option(
        "--dataset", metavar="SOURCE", help=f"Calibration text: {SOURCE}. By default the model writes its own."
    ),
    click.option("--eval-dataset", metavar="SOURCE", help="Test text. By default a slice set aside from the above."),
)

revision_option = click.option("--revision", default="main", help="Branch, tag or commit of a Hub model.")
device_option = click.option("--device", help="Such as cpu or cuda:1. By default CUDA if there is one.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
trust_option = click.option(
    "--trust-remote-code",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, value: context.meta.update({TRUST: value}),
    help="Run code that comes with the model.",
)

model_options = together(
    revision_option,
    click.option(
        "--dtype", type=click.Choice(["auto", "bfloat16", "float16", "float32"]), default="auto", show_default=True
    ),
    device_option,
    trust_option,
    json_option,
)

upload_options = together(
    click.option("--private", is_flag=True, default=None, help="Make the repo private, if it is new."),
    click.option("--create-pr", is_flag=True, help="Open a pull request."),
    click.option("--commit-message", metavar="TEXT"),
    click.option("--token", help="By default HF_TOKEN, or the one from `hf auth login`."),
    click.option("--force", is_flag=True, help="Push even if the gate failed, or the evaluation is missing or stale."),
)
