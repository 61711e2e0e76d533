"""Replays an fx graph through the recorder, tracing through torch's own layers."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxfusion._torch import HigherOrderOperator, OpOverload
from fxfusion.errors import CaptureError
from fxfusion.frontend import raising, spellings
from fxfusion.frontend.modules import has_hooks, structural_copy
from fxfusion.frontend.recorder import Recorder, is_harmless, is_torch_code
from fxfusion.frontend.sealing import seal
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.provenance import SOURCE_KEYS
from fxfusion.ir.value import Value

higher_order = torch.ops.higher_order
# Python's own versions would fix a dynamic size at the example's.
_ON_SIZES: dict[Any, Any] = {
    int: torch.sym_int, float: torch.sym_float, min: torch.sym_min, max: torch.sym_max, math.sqrt: torch.sym_sqrt,
}  # fmt: skip
_KEPT_META = (*SOURCE_KEYS, "origin")


class Interpreter:
    def __init__(
        self, recorder: Recorder, module: fx.GraphModule, dispatched: bool = False, path: str = ""
    ) -> None:
        self.recorder = recorder
        self.module = module
        self.dispatched = dispatched
        self.path = path
        self.results: dict[fx.Node, Any] = {}

    def run(self, inputs: Sequence[Any]) -> Any:
        """Takes one item for each placeholder, and gives what the graph returns."""
        recorder, results = self.recorder, self.results
        remaining = iter(inputs)
        code = getattr(self.module.graph, "_co_fields", {})
        forward = (
            {"forward_source": f"{code['co_filename']}:{code['co_firstlineno']}"}
            if "co_filename" in code
            else {}
        )
        outer = recorder.name, recorder.source
        for node in self.module.graph.nodes:
            if node.op == "placeholder":
                results[node] = next(remaining)
                continue
            args, kwargs = map_leaves(
                (node.args, node.kwargs), lambda x: results[x] if isinstance(x, fx.Node) else x
            )
            recorder.name = node.name
            recorder.source = (
                forward | outer[1] | {key: node.meta[key] for key in _KEPT_META if key in node.meta}
            )
            results[node] = args[0] if node.op == "output" else getattr(self, node.op)(node, args, kwargs)
            if node.op == "output":
                recorder.name, recorder.source = outer
                return results[node]
        raise CaptureError("The graph has no output node")

    def get_attr(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        held = operator.attrgetter(str(node.target))(self.module)
        return self._value(held) if isinstance(held, torch.Tensor) else held

    def _value(self, tensor: torch.Tensor) -> Value:
        return self.recorder.graph.value(self.recorder.tensor(tensor))

    def call_method(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if isinstance(args[0], Value):
            return self.recorder.method(str(node.target), *args, **kwargs)
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)

    def call_function(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        recorder, function = self.recorder, node.target
        assert callable(function)
        if isinstance(function, OpOverload):
            raised = raising.raise_call(node, args, kwargs, self.dispatched)
            return recorder.call(function, args, kwargs) if raised is None else raised
        if isinstance(function, HigherOrderOperator):
            return self._region(function, args, kwargs)
        if function in spellings.OPERATORS and isinstance(args[0], Value):
            return recorder.call(function, args, kwargs)
        if function is getattr and isinstance(args[0], Value):
            return recorder.attribute(args[0], args[1])
        if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields"):
            return function(*args, **kwargs)
        if is_harmless(function):
            if function is len and isinstance(args[0], Value) and args[0].is_tensor:
                return args[0].shape[0]
            if not any(isinstance(arg, Value) for arg in args):
                symbolic = any(isinstance(arg, SYMBOLIC) for arg in args)
                return (_ON_SIZES.get(function, function) if symbolic else function)(*args, **kwargs)
        if function is torch._assert and not isinstance(args[0], Value):
            return function(*args, **kwargs)
        if function is torch.amp.autocast_mode._enter_autocast:
            raise CaptureError(
                "The graph switches autocast on or off; give the nn.Module instead of its graph"
            )
        if is_torch_code(function) and hasattr(function, "__code__"):
            # Called directly, it either comes back to the recorder or runs through to calls that do.
            return self._follow(lambda: function(*args, **kwargs), "call_function", function, args, kwargs)
        return recorder.call(function, *self._held((args, kwargs)))

    def _follow(self, run: Callable[[], Any], *call: Any) -> Any:
        return self.recorder.trace(run, lambda: self.recorder.foreign(*call), intercept=True)

    def _held(self, tree: Any) -> Any:
        """Modules and script objects cannot stand in generated code, so they are read as attributes."""
        graph = self.recorder.graph
        return map_leaves(
            tree,
            lambda x: (
                graph.value(graph.attribute(x, "held", False))
                if isinstance(x, (nn.Module, torch.ScriptObject))
                else x
            ),
        )

    def call_module(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        module = self.module.get_submodule(str(node.target))
        path = f"{self.path}{node.target}"
        if self.keeps_whole(module):
            return self.recorder.foreign("call_module", path, args, kwargs, module)
        if isinstance(module, fx.GraphModule):
            return type(self)(self.recorder, module, path=f"{path}.").call(args, kwargs)
        return self._follow(
            lambda: self._traceable(module)(*args, **kwargs), "call_module", path, args, kwargs, module
        )

    def keeps_whole(self, module: nn.Module) -> bool:
        """A hook, or a class that its tracer left whole, may do more than compute."""
        return any(
            has_hooks(part)
            or not (isinstance(part, fx.GraphModule) or type(part).__module__.startswith("torch.nn."))
            for part in module.modules()
        )

    def _traceable(self, module: nn.Module) -> Callable[..., Any]:
        twin = structural_copy(module, self._value)
        if isinstance(twin, nn.modules.batchnorm._BatchNorm) and self.recorder.graph.engine is None:
            vars(twin)["_check_input_dim"] = lambda x: None
        return twin.forward

    def call(self, args: Any, kwargs: Any) -> Any:
        """Runs the graph as its ``forward`` would be called."""
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        graph = self.module.graph
        return graph.process_outputs(self.run(graph.process_inputs(*bound.arguments.values())))

    def _region(self, function: Any, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        autocast = dict(recorder.graph.autocast)
        if function is higher_order.cond:
            positions, operands = [1, 2], args[3]
        elif function is higher_order.wrap_with_set_grad_enabled:
            positions, operands = [1], args[2:]
            if not args[0] and not _writes(args[1]):
                # Without writes, computing under no_grad is computing on detached operands.
                return type(self)(recorder, args[1]).run([_detached(operand) for operand in operands])
        elif function is higher_order.wrap_with_autocast:
            positions, operands = [4], args[5:]
            device_type, dtype, enabled = args[:3]
            if not enabled and device_type not in autocast:
                return type(self)(recorder, args[4]).run(operands)
            autocast = {
                device: low
                for device, low in (autocast | {device_type: dtype}).items()
                if enabled or device != device_type
            }
        else:
            return recorder.foreign("call_function", function, *self._held((args, kwargs)))
        args = list(args)
        bodies = [self._body(args[position], operands, autocast) for position in positions]
        for position, body in zip(positions, bodies):
            args[position] = recorder.graph.value(recorder.graph.attribute(body, "body", False))
        barriers = [barrier for body in bodies for barrier in body.barriers]
        meta: dict[str, Any] = {"bodies": bodies, "kind": "tensors"}
        if barriers:
            meta["opaque" if any(map(effects.has_side_effect, barriers)) else "random"] = True
        return recorder.add("call_function", function, map_leaves(tuple(args), recorder.unwrap), {}, meta)

    def _body(
        self, module: fx.GraphModule, operands: Sequence[Any], autocast: dict[str, torch.dtype]
    ) -> Graph:
        outer = self.recorder
        body = Graph(outer.graph.engine, outer.graph.frozen, parent=outer.graph)
        body.autocast = autocast
        recorder = Recorder(body, "model")
        recorder.state = outer.state
        inputs = []
        for operand, declared in zip(operands, module.graph.find_nodes(op="placeholder")):
            if not isinstance(operand, Value):
                recorder.placeholder(declared.name, operand)
                inputs.append(operand)
                continue
            source = outer.unwrap(operand)
            inputs.append(recorder.placeholder(declared.name, source.meta.get("val")))
            if source.op in ("get_attr", "placeholder") and "fixed" in source.meta:
                inputs[-1].node.meta |= {"fixed": True, "outer": outer.graph.value(source)}
        with recorder.active():
            recorder.finish(leaves(type(self)(recorder, module).run(inputs)))
        seal(body)
        return body


def _writes(module: fx.GraphModule) -> bool:
    targets = [
        node.target
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.nodes
    ]
    return any(
        isinstance(op, OpOverload) and op._schema.is_mutable and op is not torch.ops.aten.detach_.default
        for op in targets
    )


def _detached(operand: Any) -> Any:
    if not isinstance(operand, Value) or "fixed" in operand.node.meta:
        return operand
    exact = operand.is_tensor and not (operand.is_floating_point() or operand.is_complex())
    return operand if exact else operand.detach()
