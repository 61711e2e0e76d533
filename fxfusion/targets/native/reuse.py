"""The last step for a frozen graph: an op writes its result over an operand that nothing reads again."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from fxfusion.ir import effects
from fxfusion.ir.desc import has_order, same_shape, same_strides
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.shapes.layouts import axis_order
from fxfusion.shapes.symbols import example_value
from fxfusion.targets.native.kernels import KERNELS

aten = torch.ops.aten

# Below this size an allocation costs next to nothing, and the op may as well keep its gradient.
MIN_BYTES = 1 << 15
_ELEMENT_WISE = frozenset(
    {"add", "sub", "mul", "div", "relu", "sigmoid", "tanh", "silu", "gelu", "hardswish", "hardsigmoid"}
    | {"hardtanh", "leaky_relu", "clamp", "exp", "masked_fill"}
)


def reuse_dead_buffers(graph: Graph) -> bool:
    """True if any op became in-place. After this the graph is fit only to be emitted."""
    roots: dict[fx.Node, frozenset[fx.Node]] = {}
    last_reader: dict[fx.Node, fx.Node] = {}
    # A reshape of an expanded tensor is a dense copy for the example's sizes, but may be a view for others.
    may_overlap: set[fx.Node] = set()
    for node in graph.fx.nodes:
        sources = effects.aliased_operands(node)
        if any(source in may_overlap or not _is_dense(source.meta.get("val")) for source in sources):
            may_overlap.add(node)
        roots[node] = frozenset().union(*map(roots.__getitem__, sources)) if sources else frozenset([node])
        for operand in node.all_input_nodes:
            last_reader.update(dict.fromkeys(roots[operand], node))

    def is_dead(operand: Any, node: fx.Node) -> bool:
        if not isinstance(operand, fx.Node) or not _can_hold(operand.meta.get("val"), node.meta["val"]):
            return False
        if operand in may_overlap:
            return False
        others = [each for each in effects.operands(node) if not roots[each].isdisjoint(roots[operand])]
        return len(others) == 1 and all(
            last_reader[root] is node and _is_our_own(root) and root not in graph.pinned
            for root in roots[operand]
        )

    changed = False
    for node in graph.calls(None):
        if (
            not torch.is_tensor(node.meta.get("val"))
            or not effects.is_pure(node)
            or "keeps_layout" in node.meta
        ):
            continue
        name, args = op_name(node), node.args
        if (
            name == "mkldnn::_convolution_pointwise"
            and node.target is torch.ops.mkldnn._convolution_pointwise.binary
        ):
            twin, orders = torch.ops.mkldnn._convolution_pointwise_.binary, [(args[1], args[0], *args[2:])]
        elif name in _ELEMENT_WISE and effects.is_aten(node) and (twin := _in_place(node.target)):
            swappable = name in ("add", "mul") and node.kwargs.get("alpha", 1) == 1
            orders = [args, args[::-1]] if swappable else [args]
        else:
            continue
        if order := next((order for order in orders if is_dead(order[0], node)), None):
            node.target, node.args, changed = twin, order, True
    return changed


def _in_place(op: Any) -> Any:
    packet = getattr(aten, f"{op.overloadpacket.__name__}_", None)
    return getattr(packet, op._overloadname, None)


def _is_our_own(root: fx.Node) -> bool:
    """A custom op or an engine may hand out the same memory on each call."""
    maker = root.all_input_nodes[0] if root.target is operator.getitem else root
    return effects.is_aten(maker) or op_name(maker) in KERNELS


def _is_dense(val: Any) -> bool:
    return torch.is_tensor(val) and has_order(val, axis_order(val))


def _can_hold(buffer: Any, result: torch.Tensor) -> bool:
    if (
        not torch.is_tensor(buffer)
        or buffer.dtype != result.dtype
        or not same_shape(buffer.shape, result.shape)
    ):
        return False
    size = math.prod(example_value(size) or 0 for size in result.shape) * result.element_size()
    return size >= MIN_BYTES and same_strides(buffer, result) and _is_dense(buffer)
