"""Shape inference for users: of a whole graph, or of a replacement on a matched boundary."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.inputs import nest, note_typed
from fxfusion.capturing.model import capture_model
from fxfusion.capturing.recorder import Recorder
from fxfusion.errors import FxFusionError, InferShapeError, InputError, Refused, first_line
from fxfusion.ir import effects
from fxfusion.ir.desc import SYMBOL_NAMES, TensorDesc
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.provenance import source_line
from fxfusion.ir.value import Value
from fxfusion.patterns.match import Match
from fxfusion.rewriting.boundary import SubgraphBoundary, boundary_of
from fxfusion.rewriting.replacement import replacement_recorder, replay_on_boundary
from fxfusion.shapes.propagation import complete, infer_node
from fxfusion.shapes.recorded import inference_for_vals, recorded_val
from fxfusion.shapes.signature import GraphSignature, format_graph
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError, pytree


class InferShapeUtil:
    @staticmethod
    def infer_graph(gm: fx.GraphModule, inputs: Any) -> GraphSignature:
        """Infers every node from tensors or descs, and writes its ``meta["val"]``.

        ``inputs`` is one input, a tuple with an item for each argument, or a dict by argument name.
        """
        _check_graph_module(gm, "infer_graph")
        args, kwargs = (
            (None, inputs) if isinstance(inputs, Mapping) else (() if inputs is None else inputs, None)
        )
        try:
            captured = capture_model(gm, args, kwargs, freeze=False)
        except InputError as error:
            if error.__cause__ is None:
                raise
            raise InferShapeError(str(error)) from error.__cause__
        graph = captured.graph
        for part in graph.with_bodies():
            complete(part)
        outputs = [_inferred(graph, result) for result in graph.output.args[0]]  # type: ignore[union-attr]
        _write_vals(graph, captured.results)
        note_typed(gm, args, kwargs)
        flat = [leaf.val if leaf.is_input else leaf.example for leaf in captured.leaves]
        return GraphSignature.of(
            nest(captured.arguments, flat).values(), pytree.tree_unflatten(outputs, captured.output_spec)
        )

    @staticmethod
    def infer_shape(
        replacement: fx.GraphModule, matched: Match | Value | fx.Node | SubgraphBoundary
    ) -> list[TensorDesc]:
        """Infers a replacement from the inputs of a match, a node or a SubgraphBoundary."""
        _check_graph_module(replacement, "infer_shape")
        boundary = _boundary(matched)
        for value in boundary.inputs:
            if "val" not in value.node.meta:
                raise InferShapeError(f"The shape of {value.name}, an input of the match, is not known")
            if value.is_tensor:
                value.fake()  # an error in the stage that has no shapes
        recorder = replacement_recorder(boundary, trusted=True)
        assert recorder.graph.inference is not None
        symbols = recorder.graph.inference.symbols
        try:
            with recorder.active(), symbols.proofs_only():
                result, interpreter = replay_on_boundary(recorder, replacement, boundary)
        except Exception as error:
            if isinstance(error, (NewGuardError, GuardOnDataDependentSymNode)):
                problem = symbols.unproven(error)
            else:
                problem = str(error) if isinstance(error, FxFusionError) else symbols.named(first_line(error))
            where = "" if isinstance(error, Refused) and not recorder.name else f" at node {recorder.name}"
            raise InferShapeError(f"The replacement cannot be inferred{where}: {problem}") from error
        vals = [_inferred(value.graph, value.node) for value in leaves(result) if isinstance(value, Value)]
        _write_vals(recorder.graph, interpreter.results)
        return [TensorDesc.of(val) for val in leaves(vals) if isinstance(val, torch.Tensor)]

    @staticmethod
    def format_graph(gm: fx.GraphModule) -> str:
        """The graph as text, with the type of every value, or ``?`` where none has been inferred."""
        _check_graph_module(gm, "format_graph")
        return format_graph(gm.graph)


def _check_graph_module(gm: Any, caller: str) -> None:
    if not isinstance(gm, fx.GraphModule):
        raise InputError(
            f"{caller} takes a torch.fx.GraphModule, not {type(gm).__name__}; "
            "trace it with torch.fx.symbolic_trace"
        )


def _inferred(graph: Graph, result: Any) -> Any:
    """The value of an output. If it has none, the error names the call at which inference stopped."""
    if not isinstance(result, fx.Node):
        return result
    if "val" in result.meta:
        return result.meta["val"]
    cause = result
    while unknown := [s for s in cause.all_input_nodes if "val" not in s.meta and "attribute" not in s.meta]:
        cause = unknown[0]
    problem = "fake tensors cannot tell what it gives"
    try:
        if effects.is_call(cause):
            infer_node(graph, cause, may_guard=False)
    except InferShapeError as error:
        problem = str(error)
    raise InferShapeError(
        f"The type of the output {result.name} is not known, because of node {cause.name} "
        f"({source_line(cause)}): {problem}"
    )


def _write_vals(graph: Graph, results: dict[fx.Node, Any]) -> None:
    assert graph.inference is not None
    if graph.inference.symbols.names:
        SYMBOL_NAMES[graph.inference.symbols.env] = graph.inference.symbols.names
    for node, result in results.items():
        node.meta.pop("val", None)
        if all("val" in leaf.node.meta for leaf in leaves(result) if isinstance(leaf, Value)):
            node.meta["val"] = map_leaves(
                result, lambda leaf: leaf.node.meta["val"] if isinstance(leaf, Value) else leaf
            )


def _boundary(matched: Any) -> SubgraphBoundary:
    if isinstance(matched, fx.Node):
        owner = Graph.owning(matched)
        matched = owner.value(matched) if owner else _stand_in(matched)
    if not isinstance(matched, (Match, Value, SubgraphBoundary)):
        raise InputError(
            f"infer_shape takes a match, a node or a SubgraphBoundary, not {type(matched).__name__}"
        )
    boundary = boundary_of(matched)
    if boundary.graph.inference is None:
        raise InferShapeError("The matched graph has no shapes, because it came without example inputs")
    return boundary


def _stand_in(node: fx.Node) -> Value:
    """A call with the operands of a node of an ordinary fx graph."""
    if not effects.is_call(node):
        raise InputError(f"infer_shape takes a node that makes a call, but {node.name} is a {node.op} node")
    operands = effects.operands(node)
    graph = Graph(inference := inference_for_vals([recorded_val(operand) for operand in operands]))
    graph.sealed = True
    recorder = Recorder(graph, "model")

    def seed(operand: fx.Node) -> fx.Node:
        if operand.op == "get_attr" and node.graph.owning_module is not None:
            held = operator.attrgetter(str(operand.target))(node.graph.owning_module)
            return graph.attribute(held, operand.name, fixed=True)
        if (val := recorded_val(operand)) is None:
            raise InferShapeError(
                f"{operand.name}, an operand of {node.name}, has no shape yet; "
                "call InferShapeUtil.infer_graph first"
            )
        return recorder.placeholder(operand.name, map_leaves(val, inference.fake)).node

    seeds = {operand: seed(operand) for operand in node.all_input_nodes}
    return graph.value(graph.create("call_function", tuple, tuple(map(seeds.get, operands)), {}, {}))
