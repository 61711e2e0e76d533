"""Switches, which turn passes on and off by name: a dict, or a file in either form that GE reads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fxfusion.errors import ConfigError, brief, did_you_mean
from fxfusion.support.bounded_json import parse_json
from fxfusion.support.paths import path_errors, shown

ALL = "ALL"
MAX_FILE_BYTES = 2**20
_SHAPE = '{"Switch": {"GraphFusion": {"ALL": "off", "MyPass": "on"}}}'
_STATES = {"on": True, "off": False}
_BOOLEANS = {"true": True, "false": False}

Entries = Iterator[tuple[str, Any, Any]]  # the place, the name and the state of each switch


class _Members(dict[int, Any]):
    """A JSON object with every one of its members. A dict by name would keep only the last of a repeat."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(enumerate(held for _, held in pairs))
        self.pairs = pairs


def read_switches(switches: Any, known: Collection[str], origin: str = "switches") -> dict[str, bool]:
    """Whether each pass that the switches name, or ALL, is on. Errors call a dict ``origin``."""
    if switches is None:
        return {}
    if isinstance(switches, (str, os.PathLike)):
        entries = _file_entries(switches, known)
    elif isinstance(switches, Mapping):
        entries = _entries(switches, origin)
    else:
        raise ConfigError(
            f"switches must be a dict or the path of a switch file, not {type(switches).__name__}"
        )
    states: dict[str, bool] = {}
    for where, written, state in entries:
        name = ALL if _spells(written, ALL) else written
        if name != ALL and name not in known:
            hint = did_you_mean(name, known) if isinstance(name, str) else ""
            raise ConfigError(f"{where}: {brief(name)} is not a pass.{hint}")
        on = _STATES.get(state.strip().lower()) if isinstance(state, str) else state
        if not isinstance(on, bool):
            found = "an object" if isinstance(state, Mapping) else brief(state)
            raise ConfigError(f"{where}: {name} must be 'on' or 'off', or a boolean, not {found}")
        if states.setdefault(name, on) != on:
            raise ConfigError(f"{where}: {name} is switched both on and off")
    return states


def _file_entries(path: str | os.PathLike[str], known: Collection[str]) -> Entries:
    file = shown(path)
    with (
        path_errors(f"The switch file {file} cannot be read"),
        open(os.path.expanduser(path), "rb") as stream,
    ):
        content = stream.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{file}: a switch file holds at most {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = content.decode(json.detect_encoding(content))
        lines = [line.strip() for line in text.splitlines()]
        if any(lines) and not any(line.startswith(("{", "[")) for line in lines):
            return _line_entries(lines, file, known)
        return _entries(parse_json(text, object_pairs_hook=_Members), file)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}:{error.lineno}:{error.colno}: {_syntax_problem(error)}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{file}: byte {error.start} is not valid {error.encoding}; save it as UTF-8"
        ) from None
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None


def _line_entries(lines: list[str], file: str, known: Collection[str]) -> Entries:
    spellings: dict[str, str | None] = {}  # None where two passes differ only in letter case
    for name in dict.fromkeys(known):
        spellings[name.lower()] = None if name.lower() in spellings else name
    for number, line in enumerate(lines, 1):
        if entry := re.split(r"(?:^|\s)#", line, maxsplit=1)[0]:
            name, colon, state = (part.strip().strip("\"'") for part in entry.rpartition(":"))
            if not colon:
                raise ConfigError(f"{file}:{number}: expected Name:on, Name:off or JSON, found {brief(line)}")
            yield f"{file}:{number}", spellings.get(name.lower()) or name, _BOOLEANS.get(state.lower(), state)


def _syntax_problem(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not rest:
        return f"the file is empty. The shape is {_SHAPE}"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove this one"
    # Where the error points depends on Python's version.
    if re.match(r",\s*}", before[-1:] + rest) or re.match(r",\s*}", rest):
        return "JSON allows no comma before a closing brace; remove it"
    found = repr(rest.splitlines()[0][:20]) if rest else "the end of the file"
    return f"this is not valid JSON: {error.msg}, at {found}"


def _entries(document: Any, origin: str) -> Entries:
    """Each switch with its place. They stand either at the top level or in GE's sections."""
    for key, held in _members(document, origin):
        if _spells(key, "Switch") and not isinstance(held, (str, bool)):
            yield from _sections(held, f"{origin}, in {key.strip()}")
        elif isinstance(held, Mapping):
            raise ConfigError(f"{origin}: {brief(key)} is not a section. The shape is {_SHAPE}")
        else:
            yield origin, key, held


def _sections(switch: Any, where: str) -> Entries:
    for section, held in _members(switch, where):
        if not _spells(section, "GraphFusion") and not _spells(section, "UBFusion"):
            raise ConfigError(f"{where}: {brief(section)} is not a section. The shape is {_SHAPE}")
        inner = f"{where}.{section.strip()}"
        if _spells(section, "GraphFusion"):
            yield from ((inner, name, state) for name, state in _members(held, inner))
        elif named := [name for name, _ in _members(held, inner) if not _spells(name, ALL)]:
            # GE's files usually carry this section. No pass here belongs to it, so ALL has nothing to switch.
            raise ConfigError(
                f"{inner}: {brief(named[0])} cannot be switched here; passes go under GraphFusion"
            )


def _members(held: Any, where: str) -> list[tuple[Any, Any]]:
    if not isinstance(held, Mapping):
        raise ConfigError(f"{where}: expected an object, found {type(held).__name__}. The shape is {_SHAPE}")
    return held.pairs if isinstance(held, _Members) else list(held.items())


def _spells(key: Any, word: str) -> bool:
    return isinstance(key, str) and key.strip().lower() == word.lower()
