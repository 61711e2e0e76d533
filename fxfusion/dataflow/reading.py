"""Reads an ordinary GraphModule into a Graph.

The calls are recorded without shapes and typed afterwards. Recording with shapes would build the sizes of the
last inference into a module that, unlike the runner's, has no check on its inputs.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing import recomposing
from fxfusion.capturing.effect_analysis import seal
from fxfusion.capturing.exporting import TRACING_LOCK
from fxfusion.capturing.interpreter import Interpreter
from fxfusion.capturing.recorder import Recorder
from fxfusion.dataflow.composite import Composite
from fxfusion.dataflow.guarded import BuiltFor, Guarded
from fxfusion.dataflow.modes import modes_of_calls
from fxfusion.dataflow.retyping import infer_all, infer_call
from fxfusion.dataflow.sizes_read import fixed_sizes
from fxfusion.errors import CaptureError, FxFusionError, first_line
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.value import Value
from fxfusion.runtime.module import OptimizedModule
from fxfusion.shapes.recorded import inference_for_vals, recorded_val
from fxfusion.support.module_copies import has_hooks, named_tensors
from fxfusion.support.signatures import signature_of

_EXPORT_CHECKS = "torch.export._unlift"  # the home of the input checks in ExportedProgram.module()


@dataclass
class LayerCall:
    """The nodes that a call to one of torch's layers became. If no edit touches them, the call comes back."""

    name: str
    path: str
    module: nn.Module
    nodes: list[fx.Node]  # the last gives the result
    reader: fx.Node  # its operand at `position` is the layer's input
    position: int


class Reader(Interpreter):
    """Keeps composites as calls, and notes which nodes each layer became."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layers: list[LayerCall] = []

    def keeps_whole(self, module: nn.Module) -> bool:
        return isinstance(module, Composite) or super().keeps_whole(module)

    def call_module(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        module, recorder = self.module.get_submodule(str(node.target)), self.recorder
        path = f"{self.path}{node.target}"
        if type(module).__module__ == _EXPORT_CHECKS:
            return None
        if isinstance(module, Composite) and not has_hooks(module):
            return record_composite(recorder, path, module, args, kwargs)
        given, mark = [recorder.unwrap(arg) for arg in args if isinstance(arg, Value)], len(recorder.created)
        result = super().call_module(node, args, kwargs)
        made = recorder.created[mark:]
        if isinstance(module, fx.GraphModule) or kwargs or not len(args) == len(given) == 1:
            return result
        reader = next((each for each in made if given[0] in each.all_input_nodes), None)
        if reader and isinstance(result, Value) and result.node is made[-1] and made[-1].op != "call_module":
            position = effects.operands(reader).index(given[0])
            self.layers.append(LayerCall(node.name, path, module, made, reader, position))
        return result

    def call_function(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is torch.ops.aten.type_as.default and self.recorder.graph.inference is None:
            # This is how an in-place op that became pure is written out.
            result, like = (self.recorder.unwrap(arg) for arg in args)
            if effects.is_aten(result) and result.args[0] is like and len(node.all_input_nodes[0].users) == 1:
                result.meta["dtype_of_input"] = True
                return args[0]
        return super().call_function(node, args, kwargs)


def record_composite(recorder: Recorder, path: str, module: Composite, args: Any, kwargs: Any) -> Any:
    """Unlike other submodules that stay whole, a composite has a body that says what it may do."""
    body = read(module, typed=False)
    meta: dict[str, Any] = {"attribute": module, "body": body}
    meta["kind"] = body.result.meta.get("kind", "any") if isinstance(body.result, fx.Node) else "tensors"
    if body.graph.barriers:
        meta["opaque" if any(map(effects.has_side_effect, body.graph.barriers)) else "random"] = True
    given = signature_of(module.forward).bind(*args, **kwargs).args
    graph = recorder.graph
    node = graph.create(
        "call_module", path, map_leaves(given, recorder.unwrap), {}, meta | recorder.source, recorder.name
    )
    if graph.inference is not None:
        infer_call(graph, node)
    return graph.value(node)


@dataclass
class Source:
    module: fx.GraphModule
    graph: Graph
    nesting: Any  # the result, with anything in place of each leaf
    layers: list[LayerCall]
    built_for: BuiltFor = field(default_factory=BuiltFor)

    @property
    def result(self) -> Any:
        """What the graph returns now, as nodes and literals."""
        remaining = iter(self.graph.output.args[0])  # type: ignore[arg-type]
        return map_leaves(self.nesting, lambda leaf: next(remaining))


def check_graph_module(gm: Any) -> None:
    if not isinstance(gm, fx.GraphModule):
        raise CaptureError(
            f"Expected a torch.fx.GraphModule, not {type(gm).__name__}; trace it with torch.fx.symbolic_trace"
        )


def input_vals(gm: fx.GraphModule) -> list[Any]:
    return [recorded_val(node) for node in gm.graph.find_nodes(op="placeholder")]


def is_typed(vals: list[Any]) -> bool:
    return any(map(torch.is_tensor, leaves(vals)))


def was_dispatched(gm: fx.GraphModule) -> bool:
    """True for what make_fx gives. Our own results hold the ops that were meant."""
    return not isinstance(gm, (OptimizedModule, Composite)) and "rewritten" not in gm.meta


@contextmanager
def replaying(recorder: Recorder) -> Iterator[None]:
    try:
        with TRACING_LOCK, recorder.active():
            yield
    except FxFusionError:
        raise
    except Exception as error:
        raise CaptureError(
            f"The graph cannot be read at node {recorder.name}: {first_line(error)}"
        ) from error


def read(gm: fx.GraphModule, typed: bool = True, built_for: list[Any] | None = None) -> Source:
    """With ``built_for``, a value for each input, sizes are built in as the runner builds them in."""
    check_graph_module(gm)
    # Weights count as constants while reading, so that patterns and callbacks can see their values.
    graph = Graph(inference_for_vals(built_for) if built_for else None, frozen=True)
    recorder = Recorder(graph, "model")
    recorder.state = {id(tensor): (name, True) for name, tensor in reversed(list(named_tensors(gm)))}
    vals, inputs = built_for or input_vals(gm), []
    for node, val in zip(gm.graph.find_nodes(op="placeholder"), vals):
        known = map_leaves(val, graph.inference.fake) if graph.inference else None
        inputs.append(
            recorder.placeholder(str(node.target), known, "tensor" if torch.is_tensor(val) else "any")
        )
    dispatched = was_dispatched(gm) and recomposing.is_dispatched(gm)
    reader = Reader(recorder, gm, dispatched)
    with replaying(recorder):
        nesting = reader.run(inputs)
        recorder.finish(leaves(nesting))
    seal(graph, drop_unused=dispatched)
    for part in graph.with_bodies():
        part.frozen = False  # a parameter that a callback brings stays trainable
    graph.attribute_names |= {name for name, _ in gm.named_children()} | set(dir(gm))
    if typed and not built_for and is_typed(vals):
        for node, result in reader.results.items():
            if isinstance(result, Value) and result.op == "call_module":
                result.node.meta.setdefault("recorded", recorded_val(node))
        infer_all(graph, inference_for_vals(vals), vals)
    return Source(gm, graph, nesting, reader.layers)


def read_for_editing(gm: fx.GraphModule) -> Source:
    check_graph_module(gm)
    tables = gm._forward_pre_hooks, gm._forward_hooks, gm._backward_pre_hooks, gm._backward_hooks
    hooks = [hook for table in tables for hook in table.values()]
    if any(getattr(hook, "__module__", None) != _EXPORT_CHECKS for hook in hooks):
        raise CaptureError(
            "The GraphModule has hooks of its own, which a new one would lose. Add them afterwards."
        )
    source = read(gm)
    if isinstance(gm, Guarded):
        source.built_for = copy.deepcopy(gm.built_for)
    elif any(getattr(each, "__module__", None) == _EXPORT_CHECKS for each in (*hooks, *gm.children())):
        # Export's own checks cannot be saved, so ours take their place.
        sizes = {axis: (size, "torch.export") for axis, size in fixed_sizes(source.graph).items()}
        source.built_for = BuiltFor(sizes, modes_of_calls(source.graph))
    return source
