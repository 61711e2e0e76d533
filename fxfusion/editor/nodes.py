"""The editor's picture of `forward`: one step for each operation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

Kind = Literal["input", "attribute", "layer", "function", "method", "subnet", "output"]


class _Operands:
    """A field of a step that holds other steps. Substitutions wait until it is used.

    So a `cat` of a thousand values is rebuilt once, and not once for each of them that is edited.
    """

    def __init__(self, default: Callable[[], Any]) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, step: Step | None, owner: type) -> Any:
        return self if step is None else step.settled()[self.name]

    def __set__(self, step: Step, value: Any) -> None:
        step.settled()[self.name] = self.default() if value is self else value


@dataclass(eq=False, repr=False)
class Step:
    """One operation. A `subnet` step follows the steps of a traced submodule and passes its `result` on."""

    kind: Kind
    name: str
    target: Any = None
    args: _Operands = _Operands(tuple)
    kwargs: _Operands = _Operands(dict)
    module: nn.Module | None = None
    inside: tuple[Step, ...] = ()  # the enclosing subnets, outermost first
    result: _Operands = _Operands(lambda: None)
    only_when_training: bool | None = None  # None: it runs in both modes
    is_size: bool = False  # a Python value read off a tensor, such as x.size(0)
    # What the trace took for granted about its value: each check, with its last argument.
    guards: tuple[tuple[Callable[..., None], Any], ...] = ()
    kept_whole: str | None = None  # why a layer was not traced through

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def scope(self) -> str:
        return self.inside[-1].name if self.inside else ""

    def operands(self) -> list[Step]:
        return steps_in((self.args, self.kwargs))

    def reads(self) -> list[Step]:
        return steps_in((self.args, self.kwargs, self.result))

    def data_inputs(self) -> list[Step]:
        """The distinct operands that are neither weights nor sizes."""
        return [step for step in self.operands() if step.kind != "attribute" and not step.is_size]

    def substitute(self, old: Step, new: Any) -> None:
        vars(self).setdefault("_waiting", []).append((old, new))

    def settled(self) -> dict[str, Any]:
        """The fields, once the waiting substitutions are made."""
        fields = vars(self)
        if waiting := fields.pop("_waiting", None):
            final: dict[Step, Any] = {}

            def change(leaf: Any) -> Any:
                return final.get(leaf, leaf) if isinstance(leaf, Step) else leaf

            for old, new in reversed(waiting):
                final[old] = map_leaves(new, change)
            fields.update({name: map_leaves(fields[name], change) for name in ("args", "kwargs", "result")})
        return fields


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(map_leaves(item, change) for item in value)
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves((value.start, value.stop, value.step), change))
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def steps_in(value: Any) -> list[Step]:
    return list(dict.fromkeys(leaf for leaf in leaves(value) if isinstance(leaf, Step)))


def producer(value: Any) -> Any:
    """Looks through subnets to the step that computes their result."""
    while isinstance(value, Step) and value.kind == "subnet":
        value = value.result
    return value


def join(scope: str, name: str) -> str:
    return f"{scope}.{name}" if scope else name
