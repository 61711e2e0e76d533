"""A stretch of one of Inductor's graphs, recorded in our own vocabulary, and which node became what."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.capturing import functional
from fxfusion.capturing.compiled import CompiledInterpreter, add_input, fake_of
from fxfusion.capturing.effect_analysis import seal
from fxfusion.capturing.exporting import TRACING_LOCK
from fxfusion.capturing.model import Captured
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.regions import Autocast
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.ops import parameters
from fxfusion.ir.value import Value
from fxfusion.shapes.inference import ShapeInference
from fxfusion.support.torch_internals import HigherOrderOperator, pytree

_CAST = torch.ops.prims.convert_element_type.default
_FUNCTIONALIZED = ("auto_functionalized", "auto_functionalized_v2")
_VIEW_DETAILS = ("size", "slice_dim")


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
        self.traces = replay.traces
        for trace in self.traces.values():
            trace.made = [name for name in trace.made if name in self.nodes]
        self.captured = Captured(self.graph, [], [], pytree.treespec_leaf(), {}, set(), training=False)


class _Replay(CompiledInterpreter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.traces: dict[fx.Node, Trace] = {}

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
            return super().call_function(node, args, kwargs)
        if target.name() in _FUNCTIONALIZED and (results := self._functionalized(args[0], dict(kwargs))):
            return results
        # Inductor runs its hooks on the graphs inside a higher-order op by itself.
        args, kwargs = map_leaves((args, kwargs), self.recorder.unwrap)
        call = self.recorder.graph.create("call_function", target, args, kwargs, {"opaque": True}, node.name)
        self.recorder.created.append(call)
        if isinstance(fakes := fake_of(node), (tuple, list)) and self.recorder.graph.inference:
            call.meta["val"] = tuple(map(self.recorder.graph.inference.fake, fakes))
        return self.recorder.graph.value(call)

    def _functionalized(self, op: Any, given: dict[str, Any]) -> tuple[Any, ...] | None:
        """Records the op's pure stand-in, and gives its results in the order of the higher-order op."""
        if not functional.has_stand_in(op):
            return None
        writable = [parameter.name for parameter in parameters(op) if parameter.written]
        slots: list[str | None] = list(writable)
        if (bases := given.pop("_all_bases", None)) is not None:
            indices = {name: given.pop(f"_{name}_base_index") for name in writable}
            owners = {index: name for name, index in indices.items() if index is not None}
            if any(f"_{name}_{detail}" in given for name in writable for detail in _VIEW_DETAILS):
                return None  # it writes to a part of a tensor
            if len(owners) != sum(index is not None for index in indices.values()):
                return None
            given = {
                name: item for name, item in given.items() if name not in {f"_{n}_alias" for n in writable}
            }
            given |= {name: None if index is None else bases[index] for name, index in indices.items()}
            slots = [owners.get(index) for index in range(len(bases))]
        if not (written := functional.written_names(op, given)):
            return None
        flat = leaves(self.recorder.call(functional.stand_in(op, written), (), given))
        own, contents = flat[: -len(written)], dict(zip(written, flat[-len(written) :]))
        return (*(own or [None]), *(contents.get(name or "") for name in slots))
