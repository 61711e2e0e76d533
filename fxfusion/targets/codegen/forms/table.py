"""The allow-list: one form for each op. It takes the Call, and the call's arguments by their canonical names.

A form only makes new tensors, so trying one costs little and changes nothing.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fxfusion.errors import Refused
from fxfusion.targets.codegen.ir.sizes import Index, Size, equal_sizes
from fxfusion.targets.codegen.ir.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
FLOAT = (torch.float32,)
INTEGERS = (torch.int64, torch.int32)
NUMBERS = (*FLOAT, *INTEGERS)
HALVES = (torch.bfloat16, torch.float16)
# For a form that only moves, picks or compares numbers. Any other gets float32 in place of 16 bits: see halves.py.
ANY = (*NUMBERS, *HALVES, torch.bool)
# The type of the result tells a form all that these could.
PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy"})

FORMS: dict[str, tuple[Callable[..., Any], inspect.Signature, tuple[torch.dtype, ...]]] = {}


@dataclass(frozen=True)
class Call:
    """What inference says of a call's result, or of each of its results."""

    shape: Any
    dtype: torch.dtype
    needs: list[Size]  # where one of these is not positive, torch must run, if only to raise
    # of several results, those that the graph reads. A form may give None for the others.
    read: Container[int]
    narrow: torch.dtype | None = None  # the result's own dtype, where float32 stands in for it

    def need(self, *sizes: Size) -> None:
        self.needs.extend(sizes)

    def equate(self, shape: Index, other: Index) -> None:
        self.need(*equal_sizes(shape, other))


def form(names: str, dtypes: tuple[torch.dtype, ...] = FLOAT) -> Callable[[Function], Function]:
    """``dtypes`` are those of the result. An overload with an argument that the function lacks is refused."""

    def register(function: Function) -> Function:
        FORMS.update(dict.fromkeys(names.split(), (function, inspect.signature(function), dtypes)))
        return function

    return register


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def frozen(weight: Tensor) -> torch.Tensor:
    if weight.constant is None:
        raise Refused("its weight is not a frozen constant")
    return weight.constant


def fixed(*given: Any) -> None:
    require(
        all(isinstance(each, (int, float, type(None))) for each in given), "an argument is not a fixed number"
    )
