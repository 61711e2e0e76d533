"""Finds the layers that an edit has turned into ops, which do not follow ``train()`` and ``eval()``."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType

from torch import fx, nn

from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import arguments
from fxfusion.support.reach import names_in


def modes_of_layers(layers: Iterable[tuple[str, nn.Module]], has_effects: bool) -> dict[bool, str]:
    """In training these layers draw or write. If no op does so any longer, a callback has taken them out."""
    return {
        layer.training: f"The layer {path}"
        for path, layer in layers
        if _follows_mode(layer) and (has_effects or not layer.training)
    }


def modes_of_calls(graph: Graph) -> dict[bool, str]:
    """For an exported graph, which has only ops."""
    return {bool(flag): f"The call {node.name}" for node in graph.calls(None) for flag in _flags(node)}


def _flags(node: fx.Node) -> list[bool]:
    given = arguments(node)
    is_idle = given.get("p") == 0 or given.get("dropout") == 0 or given.get("running_mean", node) is None
    return (
        [] if is_idle else [given[name] for name in ("train", "training", "use_input_stats") if name in given]
    )


def _follows_mode(layer: nn.Module) -> bool:
    own = vars(layer)
    if own.get("p") == 0 or own.get("dropout") == 0 or own.get("track_running_stats") is False:
        return False
    classes = [cls for cls in type(layer).__mro__ if not issubclass(fx.GraphModule, cls)]
    methods = [held for cls in classes for held in vars(cls).values() if type(held) is FunctionType]
    return not isinstance(layer, fx.GraphModule) and any(
        "training" in names_in(each.__code__)[1] for each in methods
    )
