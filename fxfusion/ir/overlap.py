"""Whether two values can share an element. Saved modules refer to ``check_apart`` by its name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfusion.errors import InputError
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.ir.pieces import Piece, piece_of
from fxfusion.support.torch_internals import is_fake, storage_id

Pairs = dict[tuple[fx.Node, fx.Node], None]


class OverlapError(InputError):
    """It is raised before the call has had any effect."""


def may_share(one: fx.Node, other: fx.Node, assumed: Pairs | None = None) -> bool:
    """With ``assumed``, two inputs that lie apart in the example always do. They are added to it, to be checked."""
    graph = Graph.owning(one)
    pairs = [
        (first, second)
        for first in aliasing.roots(one)
        for second in aliasing.roots(other)
        if aliasing.buffer_of(first) == aliasing.buffer_of(second)
        and not any(a.name in b.meta.get("apart_from", ()) for a, b in ((first, second), (second, first)))
    ]
    if not pairs or lie_apart(one, other):
        return False
    if assumed is None or graph is None or not all(_apart_in_example(graph, *pair) for pair in pairs):
        return True
    assumed |= {pair: None for pair in pairs if pair[0].op == "placeholder"}
    return False


def _apart_in_example(graph: Graph, *roots: fx.Node) -> bool:
    examples = [graph.examples.get(root, root.meta.get("attribute")) for root in roots]
    is_known = all(torch.is_tensor(x) and x.layout == torch.strided for x in examples)
    return is_known and roots[0] is not roots[1] and not overlap(*examples)


def lie_apart(one: fx.Node, other: fx.Node) -> bool:
    """True if two values are views of pieces of one tensor that have no element in common."""
    return any(
        first is second
        and a.axis == b.axis
        and any(statically_known_true(x.start + x.length <= y.start) for x, y in ((a, b), (b, a)))
        for first, a in _pieces_behind(one)
        for second, b in _pieces_behind(other)
    )


def _pieces_behind(node: fx.Node) -> list[tuple[fx.Node, Piece]]:
    found: list[tuple[fx.Node, Piece]] = []
    graph = Graph.owning(node)
    while graph and len(sources := effects.aliased_operands(node)) == 1 and not effects.reads_storage(node):
        if op_name(node) in ("expand", "broadcast_to", "unfold"):
            found.clear()  # the pieces of such a view can overlap
        elif not versions.is_in_place(node) and (piece := piece_of(graph.value(node))):
            found.append((versions.oldest(piece.whole.node), piece))
        node = sources[0]
    return [] if effects.reads_storage(node) else found


def overlap(one: Any, other: Any) -> bool:
    """For real or fake tensors. False only if they surely have no element in common."""
    if is_fake(one) or one.is_meta:
        return storage_id(one) == storage_id(other)
    return _spans_meet(_span(one), _span(other)) and not _interleave(one, other)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + (tensor.nbytes if tensor.is_contiguous() else _extent(tensor, None))


def _spans_meet(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def _extent(tensor: torch.Tensor, below: int | None) -> int:
    """The bytes that its axes span, or those with a smaller stride than ``below`` bytes."""
    steps = ((size, stride * tensor.itemsize) for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.itemsize + sum((size - 1) * step for size, step in steps if below is None or step < below)


def _interleave(one: torch.Tensor, other: torch.Tensor) -> bool:
    """True where each keeps to its own part of every row, as keys and values in one buffer do."""
    steps = {
        stride * x.itemsize for x in (one, other) for size, stride in zip(x.shape, x.stride()) if size > 1
    }
    for row in (row for row in steps if row and all(step < row or step % row == 0 for step in steps)):
        gap = (other.data_ptr() - one.data_ptr()) % row
        if _extent(one, row) <= gap <= row - _extent(other, row):
            return True
    return False


def check_apart(inputs: Sequence[torch.Tensor], names: Sequence[str], pairs: Sequence[Sequence[int]]) -> None:
    if torch.compiler.is_compiling() or is_fake(inputs[0]) or inputs[0].is_meta:
        return  # whoever traces a module takes its inputs to lie apart
    spans = [*map(_span, inputs)]
    for one, other in pairs:
        if _spans_meet(spans[one], spans[other]) and not _interleave(inputs[one], inputs[other]):
            raise OverlapError(
                f"The inputs {names[one]} and {names[other]} share memory, which they did not in the examples, and "
                "a pass has replaced a write to one of them. Pass a clone, or optimise the model again on such inputs."
            )
