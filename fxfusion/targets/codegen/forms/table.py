"""The allow-list: one form for each op. It takes the Lowering, and the call's arguments by their canonical names."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fxfusion.support.errors import Refused

Function = TypeVar("Function", bound=Callable[..., Any])
FLOAT = (torch.float32,)
INTEGERS = (torch.int64, torch.int32)
NUMBERS = (*FLOAT, *INTEGERS)
ANY = (*NUMBERS, torch.bool)
# The type of the result tells a form all that these could.
PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy"})

FORMS: dict[str, tuple[Callable[..., Any], inspect.Signature, tuple[torch.dtype, ...]]] = {}


def form(names: str, dtypes: tuple[torch.dtype, ...] = FLOAT) -> Callable[[Function], Function]:
    """``dtypes`` are those of the result. An overload with an argument that the function lacks is refused."""

    def register(function: Function) -> Function:
        FORMS.update(dict.fromkeys(names.split(), (function, inspect.signature(function), dtypes)))
        return function

    return register


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def fixed(*given: Any) -> None:
    require(
        all(isinstance(each, (int, float, type(None))) for each in given), "an argument is not a fixed number"
    )
