"""How weights travel that are read as soon as they are unpickled, to be packed or compiled in."""

from __future__ import annotations

import io
import traceback
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import serialization

from fxfusion.errors import ConfigError
from fxfusion.runtime.addresses import PLAIN

_came_as_bytes: WeakValueDictionary[int, Any] = WeakValueDictionary()


def self_contained(item: Any) -> Any:
    """What to pickle for a tensor or a module. Only torch's zip format may hold its memory apart from the pickle.

    The legacy format fills that memory after everything is unpickled. torch.multiprocessing moves it, from under
    code that has its address, and loses a temporary tensor before a new process has opened it.
    """
    return item if _is_inside(serialization._save, not_inside=serialization._legacy_save) else _AsBytes(item)


@dataclass
class _AsBytes:
    item: Any

    def __reduce__(self) -> tuple[Any, ...]:
        torch.save(self.item, file := io.BytesIO())
        return from_bytes, (file.getvalue(),)


def from_bytes(content: bytes) -> Any:
    """Saved files refer to this function by its name."""
    item = torch.load(io.BytesIO(content), weights_only=False, mmap=False)
    _came_as_bytes[id(item)] = item
    return item


def check_loaded(weight: torch.Tensor) -> None:
    """Raises unless the CPU can read this weight now."""
    if type(weight) not in PLAIN or not weight.is_cpu:
        raise ConfigError(
            f"This module was built for the CPU, but a weight was loaded as a {type(weight).__name__} on the device "
            f"{weight.device}. Load it without map_location. For another device, move the model and optimise it again."
        )
    if id(weight) not in _came_as_bytes and _is_inside(
        serialization._legacy_load, not_inside=serialization._load
    ):
        raise ConfigError(
            "An earlier fxfusion wrote this module in torch's legacy format, in which its weights come too late to "
            "be packed. Optimise the model and save it again."
        )


def _is_inside(function: Any, not_inside: Any) -> bool:
    """Whether the first is the nearer of the two among this thread's callers."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is function.__code__ or frame.f_code is not_inside.__code__:
            return frame.f_code is function.__code__
    return False
