"""A stretch of one of Inductor's graphs, recorded in our own vocabulary, and which node became what."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfusion.capturing import functional
from fxfusion.capturing.binding import bind, result_kind
from fxfusion.capturing.compiled import CompiledInterpreter, add_input, fake_of
from fxfusion.capturing.effect_analysis import seal
from fxfusion.capturing.exporting import TRACING_LOCK
from fxfusion.capturing.model import Captured
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.regions import Autocast
from fxfusion.ir import versions
from fxfusion.ir.desc import is_contiguous, same_shape, same_size
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.ops import parameters
from fxfusion.ir.pieces import Piece, piece_of
from fxfusion.ir.value import Value
from fxfusion.shapes.inference import ShapeInference
from fxfusion.support.torch_internals import HigherOrderOperator, pytree

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_FUNCTIONALIZED = ("auto_functionalized", "auto_functionalized_v2")
_DETAILS = (
    "base_index",
    "alias",
    "size",
    "stride",
    "storage_offset",
    "slice_dim",
    "slice_start",
    "slice_end",
)


class Name(str):
    """Stands for a node of the stretch. Sealing may put a pure twin in a node's place, under the same name."""


@dataclass
class Trace:
    """What recording one of Inductor's nodes did."""

    reads: dict[fx.Node, Any]  # what each of its operands stood for at that point
    made: list[Name]
    result: Any
    overwritten: Name | None  # the operand of an in-place op


class RecordedStretch:
    def __init__(
        self, nodes: Sequence[fx.Node], inference: ShapeInference, autocast: Autocast, functional: bool
    ) -> None:
        self.host = nodes[0].graph
        self.inference = inference
        self.graph = Graph(inference)
        self.graph.autocast, self.graph.functional = autocast, functional
        self.graph.has_versions = True  # the graph's own nodes must be told which version they now read
        self.end = nodes[-1].next
        # Attributes count as inputs: Inductor's cache does not know their values, so no result may rest on them.
        calls = dict.fromkeys(node for node in nodes if node.op != "get_attr")
        sources = dict.fromkeys(s for node in calls for s in node.all_input_nodes if s not in calls)
        self.outputs = [node for node in calls if any(user not in calls for user in node.users)]
        recorder = Recorder(self.graph, "model")
        replay = _Replay(recorder, self.host.owning_module or fx.GraphModule({}, fx.Graph()))
        self.inputs: dict[str, fx.Node] = {}
        for source in sources:
            replay.results[source] = add_input(recorder, source)
            self.inputs[self.graph.placeholders[-1].name] = source
        with TRACING_LOCK, recorder.active():
            replay.replay(list(calls))
            self.returned = {node: replay.names(replay.results[node]) for node in self.outputs}
            # The caller gets a tensor once for each place in which the graph returns it.
            uses = [
                node
                for node in self.outputs
                for _ in range(max(1, leaves(self.end.args).count(node) if self.end.op == "output" else 1))
            ]
            recorder.finish(
                [x for node in uses for x in leaves(replay.results[node]) if isinstance(x, Value)]
            )
        seal(self.graph)
        self.nodes = {node.name: node for node in self.graph.fx.nodes}
        self.vals = {name: node.meta.get("val") for name, node in self.nodes.items()}
        self.earlier = {
            name: node.all_input_nodes[0].name
            for name, node in self.nodes.items()
            if versions.is_update(node)
        }
        self.traces = replay.traces
        for trace in self.traces.values():
            trace.made = [name for name in trace.made if name in self.nodes]
        self.captured = Captured(self.graph, [], [], pytree.treespec_leaf(), {}, set(), training=False)
        # Inductor, too, takes inputs that lie apart now to do so always.
        self.graph.examples = {node: fake_of(self.inputs[node.name]) for node in self.graph.placeholders}
        fakes = leaves([fake_of(node) for node in calls])
        self.captured.set_trains(not functional and any(getattr(x, "requires_grad", False) for x in fakes))


class _Replay(CompiledInterpreter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.traces: dict[fx.Node, Trace] = {}
        self._parts: dict[Value, list[tuple[Piece, Value]]] = {}  # of a tensor, as a call has just left them

    def names(self, tree: Any) -> Any:
        return map_leaves(tree, lambda x: Name(self.recorder.unwrap(x).name) if isinstance(x, Value) else x)

    def step(self, node: fx.Node) -> None:
        def reads() -> dict[fx.Node, Any]:
            return {source: self.names(self.results[source]) for source in node.all_input_nodes}

        before, mark = reads(), len(self.recorder.created)
        super().step(node)
        changed = (a for a, b in zip(leaves(before), leaves(reads())) if isinstance(a, Name) and a != b)
        made = [Name(each.name) for each in self.recorder.created[mark:]]
        self.traces[node] = Trace(before, made, self.names(self.results[node]), next(changed, None))

    def call_function(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if target is _CAST and args[0].is_tensor and args[0].dtype != args[1]:
            return args[0].to(args[1])
        if not isinstance(target, HigherOrderOperator):
            return self._as_written(super().call_function(node, args, kwargs))
        if target.name() in _FUNCTIONALIZED and (results := self._functionalized(args[0], dict(kwargs))):
            return results
        # Inductor runs its hooks on the graphs inside a higher-order op by itself.
        args, kwargs = map_leaves((args, kwargs), self.recorder.unwrap)
        call = self.recorder.graph.create("call_function", target, args, kwargs, {"opaque": True}, node.name)
        self.recorder.created.append(call)
        if isinstance(fakes := fake_of(node), (tuple, list)) and self.recorder.graph.inference:
            call.meta["val"] = tuple(map(self.recorder.graph.inference.fake, fakes))
        return self.recorder.graph.value(call)

    def _as_written(self, result: Any) -> Any:
        """Inductor's graph puts a written slice back and cuts it out again, where a pattern goes on with the slice."""
        if self._parts and isinstance(result, Value) and (cut := piece_of(result)):
            for piece, contents in self._parts.get(cut.whole, ()):
                if (
                    piece.axis == cut.axis
                    and same_size(piece.start, cut.start)
                    and same_shape(contents.shape, result.shape)
                ):
                    return contents
        return result

    def _functionalized(self, op: Any, given: dict[str, Any]) -> tuple[Any, ...] | None:
        """Records the op on copies, and gives its results in the order of the higher-order op."""
        if not functional.can_run_on_copies(op):
            return None
        recorder, writable = (
            self.recorder,
            [parameter.name for parameter in parameters(op) if parameter.written],
        )
        bases, details = given.pop("_all_bases", None), {}
        if bases is not None:
            details = {
                name: {key: given.pop(f"_{name}_{key}", None) for key in _DETAILS} for name in writable
            }
            if not _are_apart(bases, [*details.values()]):
                return None
            given |= {name: _view(bases, each) for name, each in details.items()}
        written = {name: given[name] for name in writable if given.get(name) is not None}
        if not written or len(set(written.values())) < len(written):
            return None
        call = bind(op, (), map_leaves(given, recorder.unwrap), checked=False)
        assert call is not None
        with recorder.writes_undone():  # the graph may go on reading the old contents
            own = recorder.add_write(*call, {"kind": result_kind(op), "on_copies": True})
            contents = {name: recorder.wrap(recorder.unwrap(value)) for name, value in written.items()}
        results = leaves(own) if op._schema.returns else [None]
        if bases is None:
            return (*results, *map(contents.get, writable))
        bases = list(bases)
        for name, new in contents.items():
            place = details[name]["base_index"]
            bases[place] = _with_view_replaced(bases[place], new, details[name])
        for name, new in contents.items():
            if details[name]["slice_dim"] is not None and (piece := piece_of(written[name])):
                self._parts.setdefault(bases[details[name]["base_index"]], []).append((piece, new))
        return (*results, *bases)


def _are_apart(bases: Sequence[Any], views: list[dict[str, Any]]) -> bool:
    """True if each is a whole tensor, in any shape, or a slice that no other overlaps."""
    views = [view for view in views if view["base_index"] is not None]
    for view in views:
        if view["size"] is not None and not _is_reshape(bases[view["base_index"]].node.meta.get("val"), view):
            return False
    return all(
        one["slice_dim"] is not None
        and one["slice_dim"] == other["slice_dim"]
        and any(
            statically_known_true(a["slice_end"] <= b["slice_start"]) for a, b in ((one, other), (other, one))
        )
        for one, other in itertools.combinations(views, 2)
        if one["base_index"] == other["base_index"]
    )


def _is_reshape(base: Any, view: dict[str, Any]) -> bool:
    size, stride = view["size"], view["stride"]
    if base is None or any(isinstance(each, Value) for each in (*size, *stride, view["storage_offset"])):
        return False
    is_dense = all(
        same_size(n, 1) or same_size(stride[i], math.prod(size[i + 1 :])) for i, n in enumerate(size)
    )
    return is_dense and is_contiguous(base) and same_size(math.prod(size), math.prod(base.shape))


def _view(bases: Sequence[Any], view: dict[str, Any]) -> Any:
    base = None if view["base_index"] is None else bases[view["base_index"]]
    if view["slice_dim"] is not None:
        return aten.slice.Tensor(base, view["slice_dim"], view["slice_start"], view["slice_end"])
    return base if view["size"] is None else aten.reshape.default(base, view["size"])


def _with_view_replaced(base: Any, new: Any, view: dict[str, Any]) -> Any:
    if view["slice_dim"] is not None:
        return aten.slice_scatter.default(
            base, new, view["slice_dim"], view["slice_start"], view["slice_end"]
        )
    return new if view["size"] is None else aten.reshape.default(new, base.shape)
