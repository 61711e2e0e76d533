"""Lifts each match of a pattern into a submodule."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import fx

from fxfusion.dataflow.composite import Composite, composite_of
from fxfusion.dataflow.editing import Declined, Editor
from fxfusion.dataflow.patterns import DFPattern, checked
from fxfusion.dataflow.reading import read_for_editing, record_composite
from fxfusion.dataflow.writing import Writer, write
from fxfusion.errors import ConfigError
from fxfusion.ir.ops import op_name
from fxfusion.ir.value import Value, active_recorder
from fxfusion.patterns.match import Match
from fxfusion.rewriting.boundary import SubgraphBoundary, result_items


def partition(
    pattern: DFPattern,
    gm: fx.GraphModule,
    attrs: Mapping[str, Any] | None = None,
    check: Callable[[Value], Any] | None = None,
    *,
    share_weights: bool = True,
) -> fx.GraphModule:
    """A new GraphModule that calls a submodule with these ``attrs`` in place of each match.

    ``check`` gets the matched value and may turn the match down. A match whose inner values are also used
    outside it stays as it is.
    """
    if not isinstance(attrs, Mapping | None):
        raise ConfigError(f"attrs must be a dict such as {{'Composite': 'name'}}, not {attrs!r}")
    if check is not None and not callable(check):
        raise ConfigError(f"check must be a function of the matched value, not {check!r}")
    editor = Editor("partition", checked(pattern, "The first argument of partition"))
    source = read_for_editing(gm)
    for graph in list(source.graph.with_bodies()):
        for root in editor.roots(graph):
            for match in editor.matches(graph, root):
                boundary = _boundary(match)
                if editor.edit(match, boundary, partial(_lift, match, boundary, attrs or {}, check)):
                    break
    editor.warn_of_refusals()
    return write(source, share_weights)


def _boundary(match: Match) -> SubgraphBoundary:
    """The inputs, each once: what the pattern's leaves bound, in its order, then the operands left open."""
    boundary = SubgraphBoundary(match.nodes, outputs=match.outputs)
    outside = dict.fromkeys(boundary.inputs)
    listed = dict.fromkeys(value for value in match.inputs if value in outside)
    boundary.inputs = list(listed | outside)
    return boundary


def _lift(
    match: Match, boundary: SubgraphBoundary, attrs: Mapping[str, Any], check: Callable[[Value], Any] | None
) -> Any:
    if check is not None and not check(match.outputs[0]):
        raise Declined("check turned it down")
    recorder = active_recorder.get()
    assert recorder is not None
    ops = "".join(f"{op_name(value.node)}_" for value in match.nodes)
    composite = _composite(match, boundary, {"PartitionedFromPattern": ops, **attrs})
    name = re.sub(r"[^a-z0-9]+", "_", f"composite {attrs.get('Composite', '')}".lower()).rstrip("_")
    call = record_composite(recorder, name, composite, tuple(boundary.inputs), {})
    if not (items := result_items(match.root)):
        return call
    indices: list[Any] = [item.args[1] for item in items]
    if (val := match.root.meta.get("val")) is not None:
        return [call[index] for index in range(len(val))]
    # Counted from the end, an index must find its item in this list too.
    return [call[index] for index in (*range(max(indices) + 1), *range(min(indices), 0))]


def _composite(match: Match, boundary: SubgraphBoundary, attrs: Mapping[str, Any]) -> Composite:
    writer = Writer(match.graph)
    own_items = set(result_items(match.root))
    inputs = [value.node for value in boundary.inputs]
    writer.run(inputs, [node for node in boundary.members if node not in own_items])
    writer.finish(match.root)
    return composite_of(writer.plain_module(writer.attributes), attrs)
