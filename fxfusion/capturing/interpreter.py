"""Replays an fx graph through the recorder, tracing through torch's own layers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing import guards, recomposing, regions, spellings
from fxfusion.capturing.binding import kind_of
from fxfusion.capturing.bodies import Body, call_bodies
from fxfusion.capturing.built import BuiltModule
from fxfusion.capturing.functions import is_harmless, is_torch_code
from fxfusion.capturing.recorder import Recorder
from fxfusion.errors import CaptureError
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.meta import SOURCE_KEYS
from fxfusion.ir.overlap import check_apart
from fxfusion.ir.regions import checkpointed, choose
from fxfusion.ir.value import Value
from fxfusion.support.interrupts import interruption_point
from fxfusion.support.module_copies import has_hooks, structural_copy
from fxfusion.support.signatures import signature_of
from fxfusion.support.torch_internals import HigherOrderOperator, OpOverload

higher_order = torch.ops.higher_order
# Python's own versions would fix a dynamic size at the example's.
_ON_SIZES: dict[Any, Any] = {
    int: torch.sym_int, float: torch.sym_float, min: torch.sym_min, max: torch.sym_max, math.sqrt: torch.sym_sqrt,
}  # fmt: skip
_INNER_TENSOR = "access_subclass_inner_tensor.default"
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
        graph = self.module.graph
        if not (outputs := graph.find_nodes(op="output")):
            raise CaptureError("The graph has no output node")
        self.results |= zip(graph.find_nodes(op="placeholder"), inputs)
        self.replay([node for node in graph.nodes if node.op not in ("placeholder", "output")])
        self.results[outputs[0]] = self._load(outputs[0].args[0])
        return self.results[outputs[0]]

    def replay(self, nodes: Sequence[fx.Node]) -> None:
        """Records these nodes. What they read from elsewhere must be in ``results``."""
        recorder = self.recorder
        code = self.module.graph._co_fields
        forward = (
            {"forward_source": f"{code['co_filename']}:{code['co_firstlineno']}"}
            if "co_filename" in code
            else {}
        )
        outer = recorder.name, recorder.source
        for item in regions.nested(nodes):
            node = item if isinstance(item, fx.Node) else item.entry
            recorder.name = node.name
            recorder.source = (
                forward | outer[1] | {key: node.meta[key] for key in _KEPT_META if key in node.meta}
            )
            if isinstance(item, fx.Node):
                self.step(item)
            else:
                self._flat_region(item)
        recorder.name, recorder.source = outer

    def step(self, node: fx.Node) -> None:
        interruption_point()
        fake = node.meta.get("example_value")
        if self.recorder.graph.inference and isinstance(fake, torch.SymFloat) and fake.node.expr.is_number:
            # With dynamic=True Dynamo passes a float in a tensor, even where a guard has fixed its value.
            self.results[node] = float(fake.node.expr)
            return
        self.results[node] = getattr(self, node.op)(node, *self._load((node.args, node.kwargs)))

    def _load(self, tree: Any) -> Any:
        return map_leaves(tree, lambda x: self.results[x] if isinstance(x, fx.Node) else x)

    def get_attr(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if isinstance(self.module, BuiltModule) and (packing := self.module.packing_call(str(node.target))):
            # Recorded as the call that packs it, a weight can be saved and packed again.
            op, weight, options = packing
            return self.recorder.call(op, (self._value(weight), *options), {})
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
        if getattr(function, "__name__", "") == _INNER_TENSOR and recorder.graph.frozen:
            whole = args[0].node.meta.get("attribute")
            if type(whole).__module__.startswith("torchao."):  # its integers and scales are plain constants
                inner = recorder.graph.attribute(getattr(whole, args[1]), f"{args[0].name}_{args[1]}", True)
                return recorder.graph.value(inner)
        if isinstance(function, OpOverload):
            raised = recomposing.raise_call(node, args, kwargs, self.dispatched)
            return recorder.call(function, args, kwargs) if raised is None else raised
        if isinstance(function, HigherOrderOperator) or function in (choose, checkpointed):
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
        if function is check_apart and all(value.op == "placeholder" for value in args[0]):
            recorder.graph.apart |= {(args[0][one].node, args[0][other].node): None for one, other in args[2]}
            return None
        if function is torch._assert and not isinstance(args[0], Value):
            return function(*args, **kwargs)
        if function is torch.tensor or function is torch.as_tensor:
            return self._literal_tensor(function, args, kwargs)
        if regions.is_switch(node):
            return recorder.foreign("call_function", function, args, kwargs)
        if is_torch_code(function) and hasattr(function, "__code__"):
            # Called directly, it either comes back to the recorder or runs through to calls that do.
            return self._follow(lambda: function(*args, **kwargs), "call_function", function, args, kwargs)
        return recorder.call(function, *self._held((args, kwargs)))

    def _literal_tensor(self, function: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("requires_grad") or any(
            isinstance(x, (Value, *SYMBOLIC)) for x in leaves((args, kwargs))
        ):
            return self.recorder.foreign("call_function", function, args, kwargs)
        held = function(*args, **kwargs)
        graph = self.recorder.graph
        return graph.value(graph.attribute(held, "constant", fixed=True)).clone()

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
        if guards.is_guard_module(module):
            vals = [arg.node.meta.get("val") if isinstance(arg, Value) else arg for arg in args]
            if all(val is not None or arg is None for val, arg in zip(vals, args)):
                return guards.run_guard_module(module, vals)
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
            or getattr(part, "use_nested_tensor", False)  # it writes zeros where a trace of it computes
            or not (isinstance(part, fx.GraphModule) or type(part).__module__.startswith("torch.nn."))
            for part in module.modules()
        )

    def _traceable(self, module: nn.Module) -> Callable[..., Any]:
        twin = structural_copy(module, self._value)
        if isinstance(twin, nn.modules.batchnorm._BatchNorm) and self.recorder.graph.inference is None:
            vars(twin)["_check_input_dim"] = lambda x: None
        return twin.forward

    def call(self, args: Any, kwargs: Any) -> Any:
        """Runs the graph as its ``forward`` would be called."""
        bound = signature_of(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        graph = self.module.graph
        return graph.process_outputs(self.run(graph.process_inputs(*bound.arguments.values())))

    def _region(self, function: Any, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        autocast = recorder.graph.autocast
        if function is choose and isinstance(args[0], bool):
            return type(self)(recorder, args[1 if args[0] else 2]).run(args[3])
        if getattr(function, "__name__", "") == "tag_activation_checkpoint":
            function, args = checkpointed, (args[0].meta.get("_checkpoint_context_fn"), *args)
        if function is checkpointed:
            before, modules, operands = args[:1], args[1:2], args[2:]
            if recorder.graph.frozen:
                return type(self)(recorder, args[1]).run(operands)
        elif function in (higher_order.cond, choose):
            before, modules, operands = args[:1], args[1:3], args[3]
        elif function is higher_order.wrap_with_set_grad_enabled:
            before, modules, operands = args[:1], args[1:2], args[2:]
            if not args[0] and not _writes(args[1]):
                # Without writes, computing under no_grad is computing on detached operands.
                return type(self)(recorder, args[1]).run([_detached(operand) for operand in operands])
        elif function is higher_order.wrap_with_autocast:
            before, modules, operands = args[:4], args[4:5], args[5:]
            autocast = regions.autocast_within(autocast, *args[:3])
            if autocast == recorder.graph.autocast:
                return type(self)(recorder, args[4]).run(operands)
        else:
            return recorder.foreign("call_function", function, *self._held((args, kwargs)))
        bodies = []
        for module in modules:
            body = Body(recorder, operands, autocast)
            with body.recorder.active():
                body.finish(leaves(type(self)(body.recorder, module).run(body.inputs)))
            bodies.append(body)
        return call_bodies(function, before, bodies)

    def _flat_region(self, region: regions.Region) -> None:
        recorder, around = self.recorder, self.recorder.graph.autocast
        if region.is_autocast:
            function, settings = (
                higher_order.wrap_with_autocast,
                regions.autocast_settings(region.entry, around),
            )
            autocast = regions.autocast_within(around, *settings[:3])
            if autocast == around and region.exit:
                return self.replay(region.nodes)
        else:
            function, settings, autocast = (
                higher_order.wrap_with_set_grad_enabled,
                (region.grad_enabled,),
                around,
            )
        for node in region.nodes:
            if node.op == "get_attr":
                self.step(node)
        calls = dict.fromkeys(node for node in region.nodes if node.op != "get_attr")
        read = {s: self.results[s] for node in calls for s in node.all_input_nodes if s not in calls}
        given = [node for node in calls if any(user not in calls for user in node.users)]
        body = Body(
            recorder, list({id(x): x for x in leaves(read) if isinstance(x, Value)}.values()), autocast
        )
        with body.recorder.active():
            results = self._apart(body.recorder, list(calls), map_leaves(read, body.inner), given)
            made = [x for x in leaves(results) if isinstance(x, Value) and body.outer(x) is None]
            body.finish(made := list({id(x): x for x in made}.values()))
        if region.only_stops_gradients and body.is_functional:
            detached = {id(x): _detached(x) for x in body.operands}
            originals = {id(new): old for old, new in zip(body.operands, detached.values())}
            results = self._apart(
                recorder, list(calls), map_leaves(read, lambda x: detached.get(id(x), x)), given
            )
            self.results |= map_leaves(results, lambda x: originals.get(id(x), x))
            return None
        # Inference mode has no higher-order op, and a setting that outlasts its region has to be made for real.
        keeps_switches = region.is_inference_mode or region.exit is None
        if keeps_switches:
            self.step(region.entry)
        outputs = dict(zip(map(id, made), call_bodies(function, settings, [body], len(made))))
        self.results |= map_leaves(
            results, lambda x: outputs.get(id(x), body.outer(x)) if isinstance(x, Value) else x
        )
        if keeps_switches and region.exit:
            self.step(region.exit)
        return None

    def _apart(
        self, recorder: Recorder, nodes: list[fx.Node], read: dict[fx.Node, Any], wanted: list[fx.Node]
    ) -> dict[fx.Node, Any]:
        """Records nodes of this graph on other operands than those in ``results``."""
        inner = type(self)(recorder, self.module, self.dispatched, self.path)
        inner.results = dict(read)
        inner.replay(nodes)
        return {node: inner.results[node] for node in wanted}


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
    if kind_of(operand.node) not in ("tensor", "any"):
        return operand
    exact = operand.is_tensor and not (operand.is_floating_point() or operand.is_complex())
    return operand if exact else operand.detach()
