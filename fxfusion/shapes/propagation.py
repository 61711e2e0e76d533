"""Keeps ``meta["val"]`` true across a graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxfusion.errors import InferShapeError
from fxfusion.ir import effects
from fxfusion.ir.desc import identical_strides, same_shape, same_strides
from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import updated
from fxfusion.ir.provenance import source_line
from fxfusion.shapes.inference import CannotInfer
from fxfusion.support.module_copies import isolated_copy
from fxfusion.support.torch_internals import OpOverload

if TYPE_CHECKING:
    from fxfusion.ir.graph import Graph, Inference


def infer_node(graph: Graph, node: fx.Node, may_guard: bool) -> None:
    """Writes the node's ``meta["val"]``, unless an operand has none. Raises InferShapeError."""
    if graph.inference is None:
        return
    if node.op == "call_function" and (bodies := node.meta.get("bodies")):
        _infer_from_bodies(node, bodies)
        return
    if node.target is updated or any(_val(source) is None for source in node.all_input_nodes):
        return
    args, kwargs = fx.map_arg((node.args, node.kwargs), _val)
    if effects.is_opaque(node) and not node.all_input_nodes:
        return  # calling it would do for real whatever it does
    if node.target is operator.getitem and isinstance(args[0], (tuple, list)) and type(args[1]) is int:
        val, aliases = args[0][args[1]], False
    else:
        with _callable(graph.inference, node) as function:
            val, aliases = graph.inference.infer(
                function, tuple(args), dict(kwargs), graph.autocast, may_guard
            )
    if val is not None:
        node.meta["val"] = val
    if aliases and isinstance(node.target, OpOverload):
        node.meta["aliases"] = True
    else:
        node.meta.pop("aliases", None)


def _val(node: fx.Node) -> Any:
    held = node.meta.get("attribute")
    return node.meta.get("val") if held is None or torch.is_tensor(held) or node.op != "get_attr" else held


@contextmanager
def _callable(inference: Inference, node: fx.Node) -> Iterator[Any]:
    if node.op == "call_method":
        yield lambda owner, *args, **kwargs: getattr(owner, str(node.target))(*args, **kwargs)
    elif node.op == "call_module":
        with isolated_copy(
            node.meta["attribute"], partial(inference.mode.from_tensor, static_shapes=True)
        ) as copy:
            yield copy.module
    else:
        yield node.target


def _infer_from_bodies(node: fx.Node, bodies: list[Graph]) -> None:
    results: list[Any] = [fx.map_arg(body.output.args[0], lambda n: n.meta.get("val")) for body in bodies]
    for alternatives in zip(*map(leaves, results)):
        if not all(
            torch.is_tensor(val) and same_shape(val.shape, alternatives[0].shape) for val in alternatives
        ):
            return
    node.meta["val"] = tuple(results[0])


def complete(graph: Graph) -> None:
    """The InferShape step: infers what capture could not, and fails on an op that rejects its operands."""
    for node in graph.calls(None):
        if "val" in node.meta or effects.is_opaque(node):
            continue
        try:
            infer_node(graph, node, may_guard=True)
        except CannotInfer:
            pass
        except InferShapeError as error:
            raise InferShapeError(f"Node {node.name} ({source_line(node)}): {error}") from error


def refresh_strides(graph: Graph, stretch: Iterable[fx.Node] | None = None) -> None:
    """Carries changed strides downstream. Nodes that observe layouts will get their old ones back.

    Given a ``stretch`` of nodes, it goes through those alone, and leaves the rest for a later call.
    """
    if not graph.stale:
        return
    changed = graph.stale
    graph.stale = set() if stretch is None else changed
    for node in graph.fx.nodes if stretch is None else stretch:
        if (
            changed.isdisjoint(node.all_input_nodes)
            or "val" not in node.meta
            or "any_layout" in node.meta
            or effects.observes_layout(node)
        ):
            continue
        before = node.meta["val"]
        infer_node(graph, node, may_guard=False)
        pairs = [pair for pair in zip(leaves(before), leaves(node.meta["val"])) if torch.is_tensor(pair[0])]
        if "keeps_layout" in node.meta and not all(same_strides(*pair) for pair in pairs):
            node.meta |= {"val": before, "keeps_layout": "restore"}
        elif not all(identical_strides(*pair) for pair in pairs):
            changed.add(node)
