"""The cheapest way to call each op from Python."""

from __future__ import annotations

from typing import Any

from torch import fx


def cheapest_callable(node: fx.Node) -> tuple[Any, dict[str, Any]]:
    return node.target, dict(node.kwargs)
