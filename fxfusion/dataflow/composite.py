"""The submodule that ``partition`` makes of a match."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import fx, nn


class Composite(fx.GraphModule):
    """A GraphModule with ``attrs``, which a plain one would lose when it is copied or saved."""

    attrs: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return composite_of, (self._plain(), self.attrs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Composite:
        twin = memo[id(self)] = composite_of(*copy.deepcopy((self._plain(), self.attrs), memo))
        return twin

    def __copy__(self) -> Composite:
        return composite_of(self._plain(), self.attrs)

    def _plain(self) -> fx.GraphModule:
        return fx.GraphModule(self, copy.deepcopy(self.graph))


def composite_of(body: fx.GraphModule, attrs: Mapping[str, Any]) -> Composite:
    """Saved files refer to this function by its name."""
    composite = Composite(body, body.graph, "Composite")
    composite.attrs = dict(attrs)
    return composite


def called_module(node: Any) -> nn.Module | None:
    return node.meta["attribute"] if isinstance(node, fx.Node) and node.op == "call_module" else None
