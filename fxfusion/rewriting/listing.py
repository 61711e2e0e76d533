"""Recorded steps as lines of code, for people to read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fxfusion.ir.desc import describe
from fxfusion.ir.literals import SYMBOLIC

if TYPE_CHECKING:
    from fxfusion.rewriting.records import Step

# Every reader of a tuple shows its type, so a long one would be written once for each of its items.
_ITEMS_SHOWN = 8


class Text(str):
    """An argument of which only the spelling is kept."""

    def __repr__(self) -> str:
        return str(self)


class Lister:
    """``names`` has the user's name for each dynamic size."""

    def __init__(self, names: Mapping[Any, Any]) -> None:
        self.names = names

    def type(self, val: Any) -> str | None:
        if isinstance(val, SYMBOLIC):
            return self.argument(val)
        if isinstance(val, (tuple, list)) and len(val) > _ITEMS_SHOWN:
            shown = ", ".join(describe(item, self.names) for item in val[:_ITEMS_SHOWN])
            return f"({shown}, and {len(val) - _ITEMS_SHOWN} more)"
        return None if val is None else describe(val, self.names)

    def typed(self, name: str, val: Any) -> str:
        return name if val is None else f"{name}: {self.type(val)}"

    def line(self, step: Step) -> str:
        arguments = [*map(self.argument, step.args)]
        arguments += [f"{key}={self.argument(item)}" for key, item in step.kwargs.items()]
        return f"{self.typed(step.name, step.val)} = {step.op}({', '.join(arguments)})"

    def argument(self, item: Any) -> str:
        if isinstance(item, SYMBOLIC):
            return str(item.node.expr.xreplace(self.names))
        if isinstance(item, (tuple, list)):
            return f"[{', '.join(map(self.argument, item))}]"
        return repr(item)
