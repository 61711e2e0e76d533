"""Writes into slices of a buffer that the graph has made itself become new tensors, which a region can compute."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxfusion.capturing.effect_analysis import seal
from fxfusion.ir import aliasing, effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import arguments, op_name, pure_variant
from fxfusion.ir.traits import ops
from fxfusion.shapes.propagation import infer_node
from fxfusion.targets.codegen.forms.table import ANY

aten = torch.ops.aten
MAX_WRITES = 64  # into one buffer. Every few of them copy it.
_SCATTERS: dict[Any, tuple[Any, tuple[str, ...]]] = {
    aten.slice.Tensor: (aten.slice_scatter.default, ("dim", "start", "end", "step")),
    aten.select.int: (aten.select_scatter.default, ("dim", "index")),
}
Path = tuple[fx.Node, ...]  # the slices that lead from a buffer to a view of it


def make_slice_writes_pure(graph: Graph) -> None:
    own = [node for node in graph.calls(None) if node in graph.written]
    barriers = len(graph.barriers)
    for root in own:
        if paths := _paths(root):
            _purify(graph, root, paths)
            root.meta.pop("keeps_layout", None)
    if len(graph.barriers) < barriers:
        seal(graph)


def _paths(root: fx.Node) -> dict[fx.Node, Path] | None:
    """Of the buffer's slices and of the writes to them. None if anything else could see or make a write."""
    val, family = root.meta.get("val"), aliasing.views([root])
    if not (torch.is_tensor(val) and val.is_cpu and val.dtype in ANY and effects.allocates(root)):
        return None
    readers = {user for member in family for user in member.users}
    writers = sorted(user for user in readers if not family.keys().isdisjoint(effects.written_operands(user)))
    if not 0 < len(writers) <= MAX_WRITES or any(
        effects.is_opaque(x) or effects.reads_storage(x) for x in readers
    ):
        return None
    paths: dict[fx.Node, Path] = {root: ()}
    for node in sorted({*family, *writers} - {root}):
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if source in paths and (node.target in _SCATTERS or (node in writers and _is_plain_write(node))):
            paths[node] = (*paths[source], *[node] * (node.target in _SCATTERS))
        elif node <= writers[-1]:
            return None
    return paths


def _is_plain_write(node: fx.Node) -> bool:
    if (
        not effects.is_aten(node)
        or effects.is_random(node)
        or effects.written_operands(node) != [node.args[0]]
    ):
        return False
    vals = [operand.meta.get("val") for operand in node.all_input_nodes]
    if op_name(node) in ("copy", "fill", "zero"):
        return all(not torch.is_tensor(val) or (val.is_cpu and val.dtype in ANY) for val in vals)
    keeps_dtype = all(torch.is_tensor(val) and val.dtype == torch.float32 for val in vals)
    return op_name(node) in ops.POINTWISE and pure_variant(node.target) is not None and keeps_dtype


def _purify(graph: Graph, root: fx.Node, paths: dict[fx.Node, Path]) -> None:
    """Each reader takes its slice of the buffer's latest contents."""
    latest = root

    def add(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        meta: dict[str, Any] = {
            key: reader.meta[key] for key in ("stack_trace", "nn_module_stack") if key in reader.meta
        }
        infer_node(graph, node := graph.create("call_function", target, args, kwargs, meta), may_guard=True)
        return node

    def sliced(whole: fx.Node, path: Path) -> fx.Node:
        for step in path:
            whole = add(step.target, whole, *step.args[1:], **step.kwargs)
        return whole

    def scattered(whole: fx.Node, path: Path, part: fx.Node) -> fx.Node:
        if not path:
            return part
        scatter, names = _SCATTERS[path[0].target]
        inner = scattered(sliced(whole, path[:1]), path[1:], part) if path[1:] else part
        return add(scatter, whole, inner, *map(arguments(path[0]).get, names))

    readers = {
        user for node in paths for user in node.users if user not in paths or user.target not in _SCATTERS
    }
    for reader in sorted(readers):
        with graph.fx.inserting_before(reader):
            now = {x: sliced(latest, paths[x]) if x in paths else x for x in reader.all_input_nodes}
            args, kwargs = fx.map_arg((reader.args, reader.kwargs), now.__getitem__)
            if reader not in paths:
                reader.args, reader.kwargs = args, kwargs
            elif op_name(reader) == "zero":
                latest = scattered(latest, paths[reader], add(aten.fill.Scalar, args[0], 0))
            else:
                latest = scattered(latest, paths[reader], add(pure_variant(reader.target), *args, **kwargs))
    for node in sorted(paths.keys() - {root}, reverse=True):
        graph.erase(node)
