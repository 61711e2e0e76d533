"""The values on which an engine's regions are tried."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.model import Captured
from fxfusion.diagnostics.program import Copier
from fxfusion.diagnostics.real_values import RealValues
from fxfusion.ir import effects
from fxfusion.ir.constants import has_data
from fxfusion.ir.desc import TensorDesc
from fxfusion.shapes.symbols import example_value


def example_reader(captured: Captured) -> Callable[[fx.Node, fx.Node], Any]:
    """A function from a node and its reader to what that finds in it. Where this is not known, it is no tensor."""
    graph = captured.graph
    examples = [example_value(item) for item in captured.examples]
    held = [*examples, *captured.state.values()]
    is_real = all(has_data(item) for item in held if isinstance(item, (torch.Tensor, TensorDesc)))
    # ATen's writes go to copies, and its draws are undone. Any other side effect would happen for real.
    may_run = is_real and all(effects.is_aten(node) for part in graph.with_bodies() for node in part.barriers)
    given = dict(zip(graph.placeholders, examples))
    computed = cache(lambda: RealValues(graph, examples, Copier(graph), alone=True))

    def read(node: fx.Node, reader: fx.Node) -> Any:
        if not may_run or (node in given and not graph.written):
            return given.get(node)
        return computed().read(node, reader)

    return read
