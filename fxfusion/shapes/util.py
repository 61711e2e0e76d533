"""Shape inference for users: of a whole graph, or of a replacement on a matched boundary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion._torch import pytree
from fxfusion.errors import InferShapeError, Refused
from fxfusion.frontend.model import capture_model
from fxfusion.frontend.recorder import Recorder
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.value import Value
from fxfusion.pipeline.passes import boundary_of
from fxfusion.rewriting.replacement import replacement_recorder, replay_on_boundary
from fxfusion.shapes.desc import TensorDesc
from fxfusion.shapes.engine import ShapeEngine
from fxfusion.shapes.propagation import complete


@dataclass(frozen=True)
class GraphSignature:
    inputs: list[TensorDesc]
    outputs: list[TensorDesc]


class InferShapeUtil:
    @staticmethod
    def infer_graph(gm: fx.GraphModule, inputs: Any) -> GraphSignature:
        """Infers every node from tensors or descs, and writes its ``meta["val"]``."""
        captured = capture_model(gm, inputs, freeze=False)
        graph = captured.graph
        complete(graph)
        _write_vals(captured.results)
        return GraphSignature(
            [value.desc for value in graph.inputs if value.is_tensor], [value.desc for value in graph.outputs]
        )

    @staticmethod
    def infer_shape(replacement: fx.GraphModule, matched: Any) -> list[TensorDesc]:
        """Infers a replacement from the inputs of a match, a node or a SubgraphBoundary."""
        boundary = boundary_of(_as_value(matched) if isinstance(matched, fx.Node) else matched)
        recorder = replacement_recorder(boundary)
        try:
            for value in boundary.inputs:
                value.fake()
            with recorder.active():
                result, interpreter = replay_on_boundary(recorder, replacement, boundary)
            _write_vals(interpreter.results)
            return [value.desc for value in leaves(result) if isinstance(value, Value)]
        except Refused as refusal:
            raise InferShapeError(str(refusal)) from refusal


def _write_vals(results: dict[fx.Node, Any]) -> None:
    for node, result in results.items():
        node.meta["val"] = map_leaves(
            result, lambda leaf: leaf.node.meta.get("val") if isinstance(leaf, Value) else leaf
        )


def _as_value(node: fx.Node) -> Value:
    """A stand-in for any fx node whose operands have been inferred."""
    if (owner := Graph.owning(node)) is not None:
        return owner.value(node)
    vals = [operand.meta.get("val") for operand in effects.operands(node)]
    if any(val is None for val in vals):
        raise InferShapeError(
            f"The operands of {node.name} have no shapes yet; call InferShapeUtil.infer_graph first"
        )
    modes = [val.fake_mode for val in pytree.tree_leaves(vals) if hasattr(val, "fake_mode")]
    recorder = Recorder(Graph(engine := ShapeEngine(modes[0] if modes else None)), "model")
    operands = [recorder.placeholder("operand", engine.fake(val)).node for val in vals]
    return recorder.graph.value(recorder.graph.create("call_function", torch.Size, tuple(operands), {}, {}))
