"""`quantize`."""

import os
import shlex
import shutil
from contextlib import nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
import psutil
import torch
from click.core import ParameterSource

from hf_gptq_qat import crew
from hf_gptq_qat.artifacts.card import read_card
from hf_gptq_qat.artifacts.folder import check_destination, check_space
from hf_gptq_qat.artifacts.hub import Upload, UploadError, check_access, push_folder
from hf_gptq_qat.artifacts.manifest import read_manifest
from hf_gptq_qat.cli import output
from hf_gptq_qat.cli.models import choose_device, load, load_skeleton, require_float_model, tokenizer_of
from hf_gptq_qat.cli.options import (
    data_options,
    exit_status,
    memory_size,
    model_options,
    recipe_options,
    upload_options,
)
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.preflight import preflight
from hf_gptq_qat.workspace import locked

WORK_FOLDER = ".hf-gptq-qat"


@click.command()
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@data_options
@recipe_options()
@model_options
@click.option(
    "--max-memory",
    type=memory_size,
    metavar="SIZE",
    help="Such as 8GB, of the device. By default what is free.",
)
@click.option("--dry-run", is_flag=True, help="Make the checks and print the plan, from the config alone.")
@click.option("--push", "repo", metavar="REPO", help="Upload OUT to this Hub repo. The flags below go with it.")
@click.option("--push-revision", metavar="BRANCH", help="The branch to push to.")
@upload_options
def quantize(
    model: str,
    out: Path,
    revision: str,
    dtype: str,
    device: str | None,
    as_json: bool,
    max_memory: int | None,
    dry_run: bool,
    repo: str | None,
    push_revision: str | None,
    **settings: Any,
) -> int:
    """Quantize MODEL, a Hub id or a folder, evaluate it, and save it in OUT.

    If the run is stopped, the same command goes on from there. Processes share it under torchrun or
    `accelerate launch --multi_gpu`.

    If the quality gate fails, OUT is still written, nothing is pushed without --force, and the exit status is 3.
    """
    wishes = {field.name: settings.pop(field.name) for field in fields(Upload) if field.name in settings}
    if repo is None and (push_revision or any(wishes.values())):
        raise click.UsageError("the flags for uploading need --push REPO")
    upload = None if repo is None else Upload(repo, revision=push_revision, **wishes)
    config = GptqQatConfig(**settings, work_dir=out / WORK_FOLDER)
    _warn_of_unused_flags(config)
    replaced = check_destination(out)
    read_card(out)
    if upload:
        check_access(upload)
    require_float_model(model, revision)
    skeleton, config.tokenizer = load_skeleton(model, revision, dtype), tokenizer_of(model, revision)
    where = torch.device(choose_device(device))
    forecast = preflight(skeleton, config.tokenizer, config, config.dataset, config.eval_dataset, where, max_memory)
    written = sum(file.stat().st_size for file in config.work_dir.glob("*/*.pt"))  # by a run that this one resumes
    check_space(out, forecast["disk_bytes"] - written)
    if dry_run:
        (output.print_json if as_json else output.print_preflight)(forecast)
        return 0
    placement = _placement(where, forecast["limit"], config.work_dir) if max_memory or forecast["streams"] else {}
    with crew.together(where):
        is_first, processes = not crew.rank(), crew.size()
    with locked(out) if is_first else nullcontext():
        if is_first:
            shared = f" That is for one process, and {processes} share the work." if processes > 1 else ""
            earlier = " Work of an earlier run is here, and is used if its inputs were the same."
            click.echo(output.estimates(forecast) + shared + earlier * bool(written or replaced), err=True)
        try:
            load(model, revision, dtype, device, config, **placement).save_pretrained(out)
        except KeyboardInterrupt:
            click.echo(f"\nRun the same command to go on. What is done so far is in {config.work_dir}.", err=True)
            raise
        finally:
            if placement:
                shutil.rmtree(placement["offload_folder"], ignore_errors=True)
            with suppress(OSError):
                config.work_dir.rmdir()
        if not is_first:
            return 0
        shutil.rmtree(config.work_dir, ignore_errors=True)  # with the work of any run that this one supersedes
        manifest = read_manifest(out)
    if as_json:
        output.print_json(manifest)
    else:
        output.print_run(manifest)
        click.echo(f"Saved in {out}")
    if upload:
        _push(out, upload, manifest["decision"]["passed"], as_json)
    return exit_status(manifest["decision"])


def _warn_of_unused_flags(config: GptqQatConfig) -> None:
    for name in ("qat_steps", "learning_rate", "extra_samples"):
        given = click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT
        if given and config.method != "qat":
            click.echo(f"warning: --{name.replace('_', '-')} does nothing without --method qat", err=True)


def _placement(device: torch.device, limit: int, work: Path) -> dict[str, Any]:
    """For `from_pretrained`, which puts in the folder any weights that it has to convert and cannot keep."""
    memory = {"cpu": psutil.virtual_memory().available} | {"cpu" if device.type == "cpu" else device.index or 0: limit}
    return {
        "device_map": "sequential",
        "max_memory": memory,
        "offload_folder": work / f"offload-{os.environ.get('RANK', 0)}",
    }


def _push(out: Path, upload: Upload, passed: bool, as_json: bool) -> None:
    flags = ["--private"] * bool(upload.private) + ["--create-pr"] * upload.create_pr + ["--force"] * (not passed)
    branch = ["--revision", upload.revision] if upload.revision else []
    again = shlex.join(["hf-gptq-qat", "push", str(out), upload.repo_id, *branch, *flags])
    if not (passed or upload.force):
        click.echo(f"Not pushed, as the gate failed. To push it anyway: {again}", err=True)
        return
    try:
        output.print_commit(push_folder(out, upload), err=as_json)
    except UploadError as error:
        raise UploadError(f"{error}, with: {again}") from error
