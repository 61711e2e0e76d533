"""Turns the checks that torch.export derived on the sizes of inputs into guards of our own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.errors import CaptureError, InputError, first_line
from fxfusion.support.torch_internals import SYMPY_INTERP


class _Arguments(dict[str, Any]):
    """Guards name inputs by the parameters of the model's forward, which a program does not fully record."""

    def __missing__(self, name: str) -> dict[Any, Any]:
        """The items of a ``*name`` or ``**name`` parameter."""
        numbered = {key.removeprefix(f"{name}_"): item for key, item in self.items()}
        return {**self, **{int(key): item for key, item in numbered.items() if key.isdigit()}}


def assume_guards(program: ExportedProgram, names: Sequence[str], flat: list[Any]) -> None:
    """``flat`` holds the inputs on our symbols, and ``names`` those of the positional arguments."""
    args, kwargs = program.call_spec.in_spec.unflatten(flat)
    scope = {**SYMPY_INTERP, "math": math, "torch": torch, "inf": math.inf}
    scope["L"] = _Arguments({"flat_args": flat, **dict(zip(names, args)), **kwargs})
    for code in program._guards_code:
        try:
            holds = bool(eval(code, scope))
        except (LookupError, AttributeError, NameError) as error:
            raise CaptureError(
                f"The exported program assumes {code}, which names none of its inputs"
            ) from error
        if not holds:
            raise InputError(f"The example inputs do not fit the exported program, which assumes {code}")


def is_guard_module(module: nn.Module) -> bool:
    """True for what ``ExportedProgram.module()`` calls first, to check its inputs."""
    return (type(module).__module__, type(module).__name__) == ("torch.export._unlift", "GuardsFn")


def run_guard_module(module: Callable[..., Any], vals: Sequence[Any]) -> None:
    try:
        module(*vals)
    except AssertionError as error:
        raise InputError(f"The example inputs do not fit the exported program: {first_line(error)}") from None
