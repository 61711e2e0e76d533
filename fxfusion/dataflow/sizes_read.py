"""Finds the sizes of a graph's inputs on which a callback has relied.

A callback gets a fixed size as a plain number, so reading it counts as using it. To see which inputs the number
follows, the nodes in front of it are inferred again with some axes of the inputs resized.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.recorder import Recorder
from fxfusion.dataflow.guarded import Axis
from fxfusion.errors import InferShapeError
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import exact_key, leaves, map_leaves
from fxfusion.ir.value import Value
from fxfusion.shapes.propagation import infer_node

Reads = set[tuple[fx.Node, int]]  # a node, and an axis of its value


class _Shape(tuple[Any, ...]):
    """Notes which of its sizes are looked at."""

    note: Callable[[int], None]

    def __getitem__(self, key: Any) -> Any:
        axes = range(len(self))[key]
        for axis in axes if isinstance(axes, range) else [axes]:
            self.note(axis)
        found = super().__getitem__(key)
        return torch.Size(found) if isinstance(key, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


def _on_all_sizes(name: str) -> Callable[..., Any]:
    return lambda shape, *others: getattr(tuple, name)(
        shape[:], *(other[:] if isinstance(other, _Shape) else other for other in others)
    )


for _name in ["iter", "eq", "ne", "lt", "le", "gt", "ge", "add", "mul", "contains", "hash", "repr"]:
    setattr(_Shape, f"__{_name}__", _on_all_sizes(f"__{_name}__"))
for _name in ("index", "count"):
    setattr(_Shape, _name, _on_all_sizes(_name))
setattr(_Shape, "__radd__", lambda shape, other: other + shape[:])  # noqa: B010


def note_reads(recorder: Recorder, reads: Reads) -> None:
    """From now on, adds to ``reads`` the sizes that the user's code gets from this one replacement's recorder."""
    plain = recorder.attribute

    def attribute(value: Value, name: str) -> Any:
        found = plain(value, name)
        if name != "shape" or recorder.inside_torch or not isinstance(found, tuple):
            return found
        shape = _Shape(found)
        shape.note = lambda axis: reads.add((value.node, axis))
        return shape

    recorder.attribute = attribute  # type: ignore[method-assign]


def fixed_sizes(graph: Graph) -> dict[Axis, int]:
    """Every size of an input that is not dynamic."""
    return {
        Axis(position, leaf, index): size
        for position, node in enumerate(graph.placeholders)
        for leaf, val in enumerate(leaves(node.meta.get("val")))
        if torch.is_tensor(val)
        for index, size in enumerate(val.shape)
        if type(size) is int
    }


class Probes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sizes = fixed_sizes(graph)
        self._probes: dict[tuple[tuple[Axis, ...], int], _Probe] = {}

    def followed_by(self, reads: Reads) -> dict[Axis, int]:
        """The sizes of inputs that are not shown to leave these sizes alone."""
        fixed = [(node, axis) for node, axis in reads if "fixed" not in node.meta]
        fixed = [(node, axis) for node, axis in fixed if type(_size(node, axis)) is int]
        return {
            axis: size
            for axis, size in (self._sizes.items() if fixed else ())
            if not any(self._leaves_alone(group, size, fixed) for group in self._groups(axis))
        }

    def _groups(self, axis: Axis) -> Iterator[tuple[Axis, ...]]:
        """The axes that may have to change together with this one, as the batches of two inputs do."""
        alike = tuple(other for other, size in self._sizes.items() if size == self._sizes[axis])
        yield from dict.fromkeys([(axis,), tuple(other for other in alike if other.dim == axis.dim), alike])

    def _leaves_alone(self, group: tuple[Axis, ...], size: int, reads: list[tuple[fx.Node, int]]) -> bool:
        """The model must take a larger size. It need not take 1, which shows a size that is cut off at a limit."""
        larger, least = (self._probe(group, other) for other in (2 * size + 2, 1))
        return all(
            larger.size(node, axis) == _size(node, axis)
            and least.size(node, axis) in (None, _size(node, axis))
            for node, axis in reads
        )

    def _probe(self, group: tuple[Axis, ...], size: int) -> _Probe:
        if (group, size) not in self._probes:
            self._probes[group, size] = _Probe(self._graph, group, size)
        return self._probes[group, size]


def _size(node: fx.Node, axis: int) -> Any:
    val = node.meta.get("val")
    return val.shape[axis] if torch.is_tensor(val) and axis < val.ndim else None


class _Probe:
    """Twins of the graph's nodes, typed for inputs in which ``group`` has another size."""

    def __init__(self, graph: Graph, group: tuple[Axis, ...], size: int) -> None:
        self._graph, self._group, self._size = graph, group, size
        self._scratch = fx.Graph()
        self._twins: dict[Any, fx.Node] = {}

    def size(self, node: fx.Node, axis: int) -> int | None:
        """None if it cannot be inferred."""
        pending = [node]
        while pending:
            top = pending[-1]
            sources = [top.meta["outer"].node] if "outer" in top.meta else top.all_input_nodes
            if missing := [source for source in sources if _key(source) not in self._twins]:
                pending += missing
            elif _key(pending.pop()) not in self._twins:
                self._twins[_key(top)] = self._twin(sources[0]) if "outer" in top.meta else self._make(top)
        found = _size(self._twin(node), axis)
        return found if type(found) is int else None

    def _twin(self, node: fx.Node) -> fx.Node:
        return self._twins[_key(node)]

    def _make(self, node: fx.Node) -> fx.Node:
        twin = self._scratch.node_copy(node, self._twin)
        if node.op == "get_attr":
            return twin
        val = twin.meta.pop("val", None)
        if node in (inputs := self._graph.placeholders if node.op == "placeholder" else ()):
            resized = (self._resized(inputs.index(node), *each) for each in enumerate(leaves(val)))
            twin.meta["val"] = map_leaves(val, lambda _: next(resized))
        elif node.op != "placeholder" and not node.meta.get("bodies"):
            try:
                infer_node(self._graph, twin, may_guard=False)
            except InferShapeError:
                return twin  # the model does not take such a size
        return twin

    def _resized(self, position: int, leaf: int, val: Any) -> Any:
        if not torch.is_tensor(val):
            return val
        shape = [
            self._size if (position, leaf, i) in self._group else size for i, size in enumerate(val.shape)
        ]
        assert self._graph.inference is not None
        return self._graph.inference.dense(shape, range(val.ndim), val.dtype, val.device)


def _key(node: fx.Node) -> Any:
    """An edit may change a node's type."""
    return node, exact_key(node.meta.get("val"))
