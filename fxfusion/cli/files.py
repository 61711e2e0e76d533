"""Output files, which appear whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from fxfusion.support.errors import ConfigError

STDOUT = Path("-")


class OutputFile(click.ParamType):
    """Checked before the work starts. The suffix keeps a misplaced argument from being overwritten."""

    name = "file"

    def __init__(self, *suffixes: str, allow_stdout: bool = False) -> None:
        self.suffixes = suffixes
        self.allow_stdout = allow_stdout

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(value).expanduser()
        if self.allow_stdout and path == STDOUT:
            return path
        if path.suffix.lower() not in self.suffixes:
            hint = "; to print instead, put the option last" if self.allow_stdout else ""
            self.fail(f"{value} must end in {' or '.join(self.suffixes)}{hint}", param, ctx)
        folder = path.resolve().parent
        if not folder.is_dir():
            self.fail(f"there is no folder {path.parent}", param, ctx)
        if not os.access(folder, os.W_OK) or (path.exists() and not path.is_file()):
            self.fail(f"{value} cannot be written", param, ctx)
        return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of ``path`` only if the block succeeds."""
    final = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".fxfusion-", dir=final.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            draft.replace(final)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    if path == STDOUT:
        click.echo(text)
        return
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
