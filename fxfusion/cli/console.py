"""What the command writes to the terminal: progress, and one line for a mistake."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import click

from fxfusion.errors import FxFusionError
from fxfusion.support.progress import clock

TRACEBACK_VARIABLE = "FXFUSION_TRACEBACK"


class OneLineGroup(click.Group):
    """Ends in one line and a non-zero status for a user's mistake. Anything else keeps its traceback."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        kwargs["standalone_mode"] = False
        try:
            sys.exit(super().main(*args, **kwargs) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            status = error.exit_code
        except click.ClickException as error:
            status = _say(error.format_message(), error.exit_code)
        except click.Abort:
            status = _say("Interrupted.", 130)
        except (FxFusionError, ModuleNotFoundError, OSError) as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            # A reader that has seen enough, such as `head`, is no mistake to speak of.
            is_cut_off = isinstance(error.__cause__, BrokenPipeError)
            status = 1 if is_cut_off else _say(f"{error}{_install_hint(error)}", 1)
        _drop_unwritten_output()
        sys.exit(status)


def _drop_unwritten_output() -> None:
    """Python would try it again as it exits, and report the same failure in its own words."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _say(problem: str, status: int) -> int:
    with suppress(OSError):
        click.echo(f"Error: {' '.join(line.strip() for line in problem.splitlines())}", err=True)
    return status


def _install_hint(error: BaseException) -> str:
    """Only for the extras: a module's name is not always that of its package."""
    cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
    package = (cause.name or "").partition(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
    if "pip install" in str(error):
        return ""
    if package in ("onnx", "onnxruntime"):
        return ". Run: pip install onnxruntime onnx"
    return f". Run: pip install {package}" if package in ("timm", "torchvision", "transformers") else ""


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """What a model or a pass prints meanwhile goes to stderr too, so that stdout holds only the result."""
    with clock(doing), redirect_stdout(sys.stderr):
        yield
