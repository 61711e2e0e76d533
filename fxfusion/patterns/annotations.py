"""What the annotation of a pattern's parameter says that it binds."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import torch

from fxfusion.ir.value import Value
from fxfusion.patterns.tree import Parameter

T = TypeVar("T")

Const: TypeAlias = Annotated[Value, "a frozen tensor"]
Each: TypeAlias = Annotated[T, "one for each sibling"]

_KINDS: dict[Any, tuple[str, ...]] = {
    torch.Tensor: ("tensor",), Value: ("tensor",), T: ("tensor",), inspect.Parameter.empty: ("tensor",),
    float: ("float", "int"), int: ("int",), bool: ("bool",), str: ("str",), torch.dtype: ("dtype",),
    torch.device: ("device",), torch.Size: ("ints",), torch.memory_format: ("memory_format",),
    type(None): ("none",), None: ("none",), list: ("ints",), tuple: ("ints",),
}  # fmt: skip


def parameters_of(method: Callable[..., Any]) -> Iterator[Parameter]:
    for name, declared in inspect.signature(method, eval_str=True).parameters.items():
        if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
            raise TypeError(f"its parameter {name} must be an ordinary named one")
        notes: list[Any] = []
        kinds = _kinds(declared.annotation, notes)
        constant, each = (typing.get_args(alias)[1] in notes for alias in (Const, Each))
        yield Parameter(name, None if kinds is None else frozenset(kinds), constant, each)


def _kinds(annotation: Any, notes: list[Any]) -> tuple[str, ...] | None:
    """None for anything at all. What ``Annotated`` adds, at any depth, goes into ``notes``."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        notes += parts[1:]
        return _kinds(parts[0], notes)
    if annotation in (Any, object):
        return None
    if origin in (typing.Union, types.UnionType):
        return tuple(kind for part in parts for kind in _kinds(part, notes) or ())
    if origin in (list, tuple, Sequence):
        return tuple(f"{kind}s" for kind in _kinds(parts[0], notes) or ())
    if annotation not in _KINDS:
        raise TypeError(f"a parameter cannot be annotated with {annotation!r}")
    return _KINDS[annotation]
