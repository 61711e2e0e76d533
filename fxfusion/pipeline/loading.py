"""Imports users' pass files and the plug-ins that are installed."""

from __future__ import annotations

import hashlib
import inspect
import os
import stat
import sys
import threading
import traceback
import types
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from fxfusion.errors import ConfigError, brief, first_line
from fxfusion.pipeline.registry import registered_passes, replace_passes
from fxfusion.pipeline.target_registry import registered_targets, replace_targets
from fxfusion.support.paths import located, path_errors, shown

PATH_VARIABLE = "FXFUSION_PASS_PATH"
PLUGIN_GROUP = "fxfusion.passes"
_loaded: dict[Path, bytes] = {}  # the source that each file had when it ran
_plugin_failures: list[ConfigError] | None = None  # None until the plug-ins have been loaded
_lock = threading.RLock()


def load_passes(path: str | os.PathLike[str]) -> list[str]:
    """Imports a Python file, or those in a folder, and gives the names of the passes that they define.

    A file runs again only if it has changed. Files whose names start with ``_`` or ``.`` are left out.
    If one fails, the passes and targets stay as they were.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError(f"load_passes takes the path of a file or a folder, not {brief(path)}")
    with path_errors(f"{shown(path)} cannot be read"):
        location = located(path)
        try:
            files = _pass_files(location)
        except FileNotFoundError:
            raise ConfigError(f"There is no pass file or folder at {shown(path)}") from None
    sources = {located(file): _source_of(file) for file in files}
    with _lock:
        _refresh(sources, [file for file in _loaded if file.parent == location and not file.exists()])
    return [name for name, info in registered_passes().items() if info.file in sources]


def import_file(file: Path, kind: str) -> types.ModuleType:
    """The module of any user's file. A file that holds passes as well still runs only once."""
    file = file.resolve()
    with _lock:
        source = _source_of(file)
        if _loaded.get(file) != source:
            _run(file, source, kind)
            _loaded[file] = source
        return sys.modules[_module_name(file)]


def load_configured_passes() -> None:
    """Loads the plug-ins, and what FXFUSION_PASS_PATH names."""
    _load_plugins()
    for entry in filter(None, map(str.strip, os.environ.get(PATH_VARIABLE, "").split(os.pathsep))):
        try:
            load_passes(entry)
        except ConfigError as error:
            raise ConfigError(f"{PATH_VARIABLE}: {error}") from error.__cause__


def describe_failure(error: BaseException, file: Path) -> tuple[str, str]:
    """The last line of the file that the error passed through, and the error in one line."""
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    if isinstance(error, SyntaxError) and error.filename == str(file) and error.lineno:
        return f"{file}:{error.lineno}", f"{type(error).__name__}: {error.msg}"
    return f"{file}:{lines[-1]}" if lines else str(file), f"{type(error).__name__}: {first_line(error)}"


def _source_of(file: Path) -> bytes:
    with path_errors(f"{shown(file)} cannot be read"):
        if not file.is_file():  # a device or a pipe may never end
            raise ConfigError(f"{shown(file)} is not a plain file")
        return file.read_bytes()


def _pass_files(location: Path) -> list[Path]:
    if not stat.S_ISDIR(location.stat().st_mode):
        return [location]
    return sorted(
        file
        for file in location.iterdir()
        if file.suffix.lower() == ".py" and file.name[0] not in "_." and file.is_file()
    )


def _refresh(sources: dict[Path, bytes], deleted: list[Path]) -> None:
    defining = {info.file for table in (registered_passes(), registered_targets()) for info in table.values()}
    imported = defining - _loaded.keys()  # by an import statement
    changed = {
        file: source
        for file, source in sources.items()
        if _loaded.get(file) != source and file not in imported
    }
    stale = {*changed, *deleted}
    # All old passes and targets go before any file runs, so that a class can move from one file to another.
    old_passes = replace_passes(lambda info: info.file in stale)
    old_targets = replace_targets(lambda info: info.file in stale)
    old_sources = {file: _loaded.pop(file) for file in stale & _loaded.keys()}
    try:
        for file, source in changed.items():
            if file not in _loaded:  # an earlier file may have loaded it
                _loaded[file] = source  # set first, because the file itself may start a run
                _run(file, source, "pass file")
    except BaseException:
        replace_passes(lambda info: info.file in stale, by=old_passes)
        replace_targets(lambda info: info.file in stale, by=old_targets)
        for file in changed:
            _loaded.pop(file, None)
        _loaded.update(old_sources)
        raise


def _module_name(file: Path) -> str:
    return (
        f"fxfusion_passes_{file.stem.replace('.', '_')}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    )


def _run(file: Path, source: bytes, kind: str) -> None:
    # An import would trust cached bytecode, which misses an edit made within the same second.
    module = sys.modules[_module_name(file)] = types.ModuleType(_module_name(file))
    module.__file__ = str(file)
    try:
        exec(compile(source, str(file), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        where, problem = describe_failure(error, file)
        raise ConfigError(f"The {kind} {where} failed to load: {problem}") from error


def _load_plugins() -> None:
    global _plugin_failures
    with _lock:
        if _plugin_failures is None:
            _plugin_failures = failures = []  # set first, because a plug-in itself may start a run
            try:
                for plugin in sorted(entry_points(group=PLUGIN_GROUP), key=lambda each: each.name):
                    failures += _load_plugin(plugin)
            except BaseException:
                _plugin_failures = None
                raise
        for failure in _plugin_failures:
            raise failure.with_traceback(None)


def _load_plugin(plugin: EntryPoint) -> list[ConfigError]:
    """An entry point names a module or a class, whose import registers passes or targets, or a function that does."""
    before, targets_before = registered_passes(), registered_targets()
    try:
        if inspect.isfunction(loaded := plugin.load()):
            loaded()
    except (Exception, SystemExit) as error:
        replace_passes(lambda info: before.get(info.name) is not info, by=before.values())
        replace_targets(lambda info: targets_before.get(info.name) is not info, by=targets_before.values())
        package = plugin.dist.name if plugin.dist else plugin.module
        failure = ConfigError(
            f"The plug-in {plugin.name} ({plugin.value}) failed to load: {type(error).__name__}: "
            f"{first_line(error)}. Mend or uninstall the package {package}."
        )
        failure.__cause__ = error
        return [failure]
    return []
