"""`push`, `verify` and `export`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from hf_gptq_qat.artifacts import export as exporting
from hf_gptq_qat.artifacts.hub import Upload, push_folder
from hf_gptq_qat.artifacts.summary import megabytes
from hf_gptq_qat.cli import output
from hf_gptq_qat.cli.models import checkpoint_folder, choose_device, load, load_original
from hf_gptq_qat.cli.options import SOURCE, device_option, json_option, revision_option, trust_option, upload_options
from hf_gptq_qat.reports import verify as verifying


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("repo")
@click.option("--revision", help="The branch to push to, made if need be, or refs/pr/N.")
@upload_options
@json_option
def push(folder: Path, repo: str, as_json: bool, **options: Any) -> None:
    """Upload the checkpoint in FOLDER to the Hub repo REPO, in one commit."""
    commit = push_folder(folder, Upload(repo, **options))
    if as_json:
        output.print_json(output.commit_fields(commit))
    else:
        output.print_commit(commit)


@click.command()
@click.argument("checkpoint", metavar="FOLDER_OR_REPO")
@click.option("--dataset", "--eval-dataset", metavar="SOURCE", help=f"The text that it was evaluated on: {SOURCE}.")
@click.option("--reference", metavar="MODEL", help="The float model, to recompute its NLL and the KL too.")
@revision_option
@device_option
@json_option
def verify(
    checkpoint: str, dataset: str | None, reference: str | None, revision: str, device: str | None, as_json: bool
) -> int:
    """Check a checkpoint's files, tensors and claims, and list the runtimes that fit it.

    If a check fails, the exit status is 1.
    """
    load_reference = partial(load_original, reference, device=device) if reference else None
    result = verifying.verify(checkpoint_folder(checkpoint, revision), choose_device(device), dataset, load_reference)
    (output.print_json if as_json else output.print_verification)(result)
    return 0 if result["passed"] else 1


@click.command()
@click.argument("checkpoint", metavar="FOLDER_OR_REPO")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--format", "name", type=click.Choice(list(exporting.FORMATS), case_sensitive=False), required=True)
@revision_option
@trust_option
@json_option
def export(checkpoint: str, out: Path, name: str, revision: str, as_json: bool) -> None:
    """Write a checkpoint in another format, with the same codes. OUT is a new folder, or a .gguf file."""
    exporting.check_out(out, name)
    model = load(checkpoint, revision, "auto", "cpu", only_ours=True)
    written = exporting.export(model, out, name)
    size = sum(file.stat().st_size for file in (written, *written.rglob("*")) if file.is_file())
    if as_json:
        output.print_json({"format": name, "path": str(written), "bytes": size})
    else:
        click.echo(f"Saved {written} ({megabytes(size)})")
