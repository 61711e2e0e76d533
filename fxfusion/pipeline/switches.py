"""Switches, which turn passes on and off by name: a dict, or a JSON file in the shape that GE reads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from fxfusion.support.errors import ConfigError, did_you_mean

ALL = "ALL"
_SHAPE = '{"Switch": {"GraphFusion": {"ALL": "off", "MyPass": "on"}}}'
_STATES = {"on": True, "off": False}


class _Members(list[tuple[Any, Any]]):
    """A JSON object with every one of its members. A dict would keep only the last of a repeated name."""


def read_switches(switches: Any, known: Collection[str], origin: str = "switches") -> dict[str, bool]:
    """Whether each pass that the switches name, or ALL, is on. Errors call a dict ``origin``."""
    if switches is None:
        return {}
    if isinstance(switches, (str, os.PathLike)):
        origin, switches = str(switches), _parse(Path(switches).expanduser())
    elif not isinstance(switches, Mapping):
        raise ConfigError(
            f"switches must be a dict or the path of a switch file, not {type(switches).__name__}"
        )
    states: dict[str, bool] = {}
    for where, written, state in _entries(switches, origin):
        name = ALL if _spells(written, ALL) else written
        if name != ALL and name not in known:
            raise ConfigError(f"{where}: {name!r} is not a pass.{did_you_mean(str(name), known)}")
        on = _STATES.get(state.strip().lower()) if isinstance(state, str) else state
        if not isinstance(on, bool):
            raise ConfigError(f"{where}: {name} must be 'on' or 'off', or a boolean, not {state!r}")
        if states.setdefault(name, on) != on:
            raise ConfigError(f"{where}: {name} is switched both on and off")
    return states


def _parse(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes(), object_pairs_hook=_Members)
    except OSError as error:
        raise ConfigError(f"The switch file {file} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}:{error.lineno}:{error.colno}: {_syntax_problem(error)}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{file}: byte {error.start} is not valid {error.encoding}; save it as UTF-8"
        ) from None


def _syntax_problem(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not rest:
        return f"the file is empty. The shape is {_SHAPE}"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove this one"
    if re.match(r",\s*}", before[-1:] + rest) or re.match(
        r",\s*}", rest
    ):  # where depends on Python's version
        return "JSON allows no comma before a closing brace; remove it"
    found = repr(rest.splitlines()[0][:20]) if rest else "the end of the file"
    return f"this is not valid JSON: {error.msg}, at {found}"


def _entries(document: Any, origin: str) -> Iterator[tuple[str, Any, Any]]:
    """Each switch with its place. They stand either at the top level or in GE's sections."""
    for key, held in _members(document, origin):
        if _spells(key, "Switch") and not isinstance(held, (str, bool)):
            yield from _sections(held, f"{origin}, in {key}")
        elif isinstance(held, (Mapping, _Members)):
            raise ConfigError(f"{origin}: {key!r} is not a section. The shape is {_SHAPE}")
        else:
            yield origin, key, held


def _sections(switch: Any, where: str) -> Iterator[tuple[str, Any, Any]]:
    for section, held in _members(switch, where):
        inner = f"{where}.{section}"
        if _spells(section, "GraphFusion"):
            yield from ((inner, name, state) for name, state in _members(held, inner))
        elif not _spells(section, "UBFusion"):
            raise ConfigError(f"{where}: {section!r} is not a section. The shape is {_SHAPE}")
        elif named := [name for name, _ in _members(held, inner) if not _spells(name, ALL)]:
            # GE's files usually carry this section. No pass here belongs to it, so ALL has nothing to switch.
            raise ConfigError(f"{inner}: {named[0]!r} cannot be switched here; passes go under GraphFusion")


def _members(held: Any, where: str) -> list[tuple[Any, Any]]:
    if isinstance(held, Mapping):
        return list(held.items())
    if not isinstance(held, _Members):
        raise ConfigError(f"{where}: expected an object, found {type(held).__name__}. The shape is {_SHAPE}")
    return held


def _spells(key: Any, word: str) -> bool:
    return isinstance(key, str) and key.strip().lower() == word.lower()
