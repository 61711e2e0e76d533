"""Switches, which turn passes on and off by name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from fxfusion.errors import ConfigError, did_you_mean

ALL = "ALL"


def read_switches(switches: Any, known: Collection[str]) -> dict[str, bool]:
    if switches is None:
        return {}
    if not isinstance(switches, Mapping):
        raise ConfigError(f"switches must be a dict, not {type(switches).__name__}")
    states = {}
    for name, state in switches.items():
        if name != ALL and name not in known:
            raise ConfigError(
                f"The switches name {name!r}, which is not a pass.{did_you_mean(str(name), known)}"
            )
        if not isinstance(state, bool) and str(state).lower() not in ("on", "off"):
            raise ConfigError(f"The switch for {name} must be 'on' or 'off', not {state!r}")
        states[name] = state if isinstance(state, bool) else state.lower() == "on"
    return states
