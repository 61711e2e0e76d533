"""Finds the runs of nodes that an engine can take, and replaces each with one call to it."""

from __future__ import annotations

import itertools
import operator
import time
from functools import partial
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.model import Captured
from fxfusion.ir import aliasing, effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.value import active_recorder
from fxfusion.pipeline.target import Target
from fxfusion.rewriting.boundary import SubgraphBoundary, result_items
from fxfusion.rewriting.session import Session
from fxfusion.runtime.fragments import fragment
from fxfusion.shapes.propagation import refresh_strides
from fxfusion.shapes.symbols import example_value
from fxfusion.support.errors import Refused, first_line


def hand_over(captured: Captured, engine: Target, session: Session) -> None:
    if not captured.graph.frozen or captured.graph.inference is None:
        session.report.skipped = "only frozen graphs with example inputs are lowered"
    elif session.ledger.count != session.ledger.limit:
        started = time.perf_counter()
        try:
            _hand_over(captured.graph, engine, session)
        finally:
            session.report.seconds = time.perf_counter() - started


def _hand_over(graph: Graph, engine: Target, session: Session) -> None:
    refresh_strides(graph)
    returned_views = {
        view
        for view in aliasing.views(graph.placeholders)
        if effects.is_call(view) and aliasing.escapes(view)
    }

    def can_move(node: fx.Node) -> bool:
        node = node.all_input_nodes[0] if node.target is operator.getitem else node
        if (
            not hasattr(node.target, "namespace")
            or not hasattr(node.target, "_schema")
            or not effects.is_pure(node)
            or effects.reads_storage(node)
            or node in returned_views
        ):
            return False
        involved = (node, *node.all_input_nodes, *result_items(node))
        if graph.pinned and any(not graph.pinned.isdisjoint(aliasing.buffers(each)) for each in involved):
            return False
        vals = leaves([each.meta.get("val") for each in involved])
        return all(
            torch.is_tensor(val) and None not in map(example_value, val.shape) for val in vals
        ) and bool(engine.supports(graph.value(node)))

    runs = [list(run) for movable, run in itertools.groupby(graph.calls(None), can_move) if movable]
    for run in runs:
        if all(effects.aliased_operands(node) for node in run):
            continue  # views alone are cheaper where they are
        boundary = SubgraphBoundary([graph.value(node) for node in run])
        if boundary.outputs:
            graph.session = session
            session.attempt(graph, boundary.root, partial(_replace, session, engine, boundary))
            graph.session = None
            refresh_strides(graph)


def _replace(session: Session, engine: Target, boundary: SubgraphBoundary) -> Any:
    graph, outputs = boundary.graph, [output.node for output in boundary.outputs]
    region, inputs = fragment(graph, boundary.members, outputs, example_sizes=False)
    module = fx.GraphModule(region, region.graph)
    module.meta["alone"] = len(boundary.members) == len(graph.calls(None))
    try:
        compiled = engine.compile(module, [graph.value(node).desc for node in inputs])
    except Exception as error:
        cause = error
        while cause.__cause__ is not None:
            cause = cause.__cause__  # type: ignore[assignment]
        raise Refused(
            f"the engine cannot compile these {len(boundary.members)} calls: {first_line(cause)}"
        ) from error

    def call() -> Any:
        recorder, shapes = active_recorder.get(), graph.inference
        assert recorder is not None and shapes is not None
        olds = [output.meta["val"] for output in outputs]
        vals = tuple(shapes.dense(val.shape, range(val.ndim), val.dtype, val.device) for val in olds)
        operands = tuple(recorder.unwrap(graph.value(node)) for node in inputs)
        meta = {"attribute": compiled, "val": vals, "allocates": True}
        node = recorder.graph.create("call_module", "region", operands, {}, meta)
        return [
            recorder.add("call_function", operator.getitem, (node, index), {}, {})
            for index in range(len(vals))
        ]

    return session.rewrite(boundary, call)
