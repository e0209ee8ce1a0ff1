"""The entry point: quiet libraries, one-line errors, and an exit status."""

import logging
import os
import sys
import warnings
from typing import NoReturn

import click
import huggingface_hub.utils
import transformers

from hf_gptq_qat.cli.commands import commands
from hf_gptq_qat.hf.quantizer import QualityGateWarning


def main(arguments: list[str] | None = None) -> NoReturn:
    debugging = bool(os.environ.get("HF_GPTQ_QAT_DEBUG"))
    if not debugging:
        _silence_libraries()
    try:
        sys.exit(commands.main(arguments, "hf-gptq-qat", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except Exception as error:
        if debugging:
            raise
        _fail(str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}", 1)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"error: {' '.join(message.split())}", err=True)
    sys.exit(status)


def _silence_libraries() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", module="hf_gptq_qat")
    warnings.simplefilter("ignore", QualityGateWarning)  # the verdict says so
    warnings.formatwarning = lambda message, *_, **__: f"warning: {' '.join(str(message).split())}\n"
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()  # ours, and downloads
