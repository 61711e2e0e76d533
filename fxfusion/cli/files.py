"""Output files, which appear whole or not at all."""

from __future__ import annotations

import io
import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from fxfusion.errors import ConfigError
from fxfusion.support.paths import located, path_errors, shown

STDOUT = Path("-")
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


class OutputFile(click.ParamType):
    """Checked before the work starts. The suffix keeps a misplaced argument from being overwritten."""

    name = "file"

    def __init__(self, *suffixes: str, allow_stdout: bool = False) -> None:
        self.suffixes = suffixes
        self.allow_stdout = allow_stdout

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(value)
        if self.allow_stdout and path == STDOUT:
            return path
        if path.suffix.lower() not in self.suffixes:
            hint = "; to print instead, put the option last" if self.allow_stdout else ""
            self.fail(f"{shown(value)} must end in {' or '.join(self.suffixes)}{hint}", param, ctx)
        try:
            _check_writable(path)
        except ConfigError as error:
            self.fail(str(error), param, ctx)
        return path


def _check_writable(path: Path) -> None:
    problem = f"{shown(path)} cannot be written"
    with path_errors(problem):
        final = located(path)
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(final.stat().st_mode):
                raise ConfigError(f"{problem}: it is not a plain file")
        if not final.parent.is_dir():
            raise ConfigError(f"there is no folder {shown(path.parent)}")
        if not os.access(final.parent, os.W_OK):
            raise ConfigError(f"{problem}: its folder is read-only")


class _Draft(io.BufferedWriter):
    """Keeps a failure for later: torch's archive writer aborts the process if a write raises."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                super().write(data)
            except OSError as error:
                self.failure = error
        return memoryview(data).nbytes


@contextmanager
def replacing(path: Path) -> Iterator[io.BufferedWriter]:
    """Gives a file to write to, which takes the place of ``path`` only if the block succeeds."""
    with path_errors(f"{shown(path)} cannot be written"):
        final = located(path)
        draft = final.with_name(f".fxfusion-{secrets.token_hex(6)}")
        with _removed_afterwards(draft):
            with _Draft(io.FileIO(draft, "x")) as file:
                yield file
                if file.failure:
                    raise file.failure
                file.flush()
                os.fsync(file.fileno())  # some file systems tell only now that they are full
            with suppress(OSError):
                shutil.copymode(final, draft)
            draft.replace(final)


@contextmanager
def _removed_afterwards(draft: Path) -> Iterator[None]:
    """Also if a signal stops the command. One that would raise, as Ctrl-C does, waits for the block's end."""
    waiting: list[int] = []

    def stop(number: int, frame: Any) -> None:
        draft.unlink(missing_ok=True)
        waiting.append(number)
        if handlers[number] is signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    with _handling_stops(stop, waiting) as handlers:
        try:
            yield
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def unwinding_on_stop() -> Iterator[None]:
    """A signal that stops the command first ends the block as Ctrl-C does, so that it can remove its drafts."""
    waiting: list[int] = []

    def stop(number: int, frame: Any) -> None:
        waiting.append(number)
        if len(waiting) == 1:
            raise KeyboardInterrupt

    with _handling_stops(stop, waiting):
        yield


@contextmanager
def _handling_stops(stop: Callable[[int, Any], None], waiting: list[int]) -> Iterator[dict[int, Any]]:
    """Gives the handlers that ``stop`` stands in for. Afterwards they get the signals that are ``waiting``."""
    handlers: dict[int, Any] = {
        number: handler
        for number in (_STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ())
        if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None)
    }
    for number in handlers:
        signal.signal(number, stop)
    try:
        yield handlers
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in waiting:
            signal.raise_signal(number)


def write_text(path: Path, text: str) -> None:
    if path == STDOUT:
        with path_errors("Standard output cannot be written"):
            click.echo(text)
    else:
        with replacing(path) as file:
            file.write(f"{text}\n".encode())
