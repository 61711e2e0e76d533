"""One symbolic run of `forward`, in one mode, that keeps layers whole."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fxfusion.editor.copying import call_hooks, copy_module, plain_tensors
from fxfusion.editor.hook_state import left_by_forward, left_by_hooks
from fxfusion.editor.nodes import Kind, Step, join, map_leaves
from fxfusion.editor.proxies import OUT_OF_PLACE, InPlaceProxy, RecordEagerCalls, computes_size, is_size
from fxfusion.editor.python_state import PythonState
from fxfusion.editor.runtime import require_tensor
from fxfusion.editor.source_code import compares_type_with_tensor, is_torchs, words_of_forward
from fxfusion.errors import first_line
from fxfusion.support.signatures import signature_of

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_CALLERS_STATE = {"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"}
_KINDS: dict[str, Kind] = {
    "placeholder": "input",
    "get_attr": "attribute",
    "call_module": "layer",
    "call_function": "function",
    "call_method": "method",
    "output": "output",
}


@dataclass
class Findings:
    """What the traces of one model share."""

    kept_whole: dict[str, str] = field(default_factory=dict)  # a submodule's name -> why
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    watches_subnets: bool = False  # set once Python state has changed, to find out whose forward did it

    def constant_name(self, tensor: torch.Tensor) -> str:
        for name, known in self.constants.items():
            if (known.dtype, known.device) == (tensor.dtype, tensor.device) and known.equal(tensor):
                return name
        name = f"_editor_constant{len(self.constants)}"
        self.constants[name] = tensor
        return name


def named_inputs(model: nn.Module) -> list[inspect.Parameter]:
    parameters = signature_of(model.forward).parameters.values()
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def trace(model: nn.Module, training: bool, fixed: Mapping[str, Any], findings: Findings) -> list[Step]:
    """The inputs in `fixed` get that value instead of a proxy."""
    while True:
        known = len(findings.kept_whole)
        tracer = _LayerTracer(model, training, fixed, findings)
        state = PythonState(tracer.scratch)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                graph = tracer.trace(tracer.scratch)
            change = state.change()
        finally:
            state.restore()
        # An abandoned attempt leaves nodes and state behind, so only a run without one counts.
        if len(findings.kept_whole) > known:
            continue
        if change is None:
            return _steps_of(graph, model)
        if findings.watches_subnets:
            raise fx.proxy.TraceError(change)
        findings.watches_subnets = True


def _prepare(scratch: nn.Module, training: bool) -> None:
    for module in scratch.modules():
        vars(module)["training"] = training
        # As buffers, plain tensor attributes are proxied too.
        for name, tensor in plain_tensors(module).items():
            del vars(module)[name]
            module._buffers[name] = tensor


def has_own_call(module: nn.Module) -> bool:
    return not is_torchs(type(module).__call__)


def _drop_own_call(layer: nn.Module) -> None:
    """The result calls the layer, so the trace must not hold what its `__call__` does as well."""

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.__call__(self, *args, **kwargs)

    if has_own_call(layer):
        layer.__class__ = type(type(layer).__name__, (type(layer),), {"__call__": call})


def _sub_network(result: Any, args: Any, kwargs: Any) -> Any:
    """The target of the node that closes a traced submodule."""
    return result


def _reason_to_keep_whole(module: nn.Module) -> str | None:
    bases = (base for base in type(module).__mro__ if base not in _CONTAINERS)
    if any(base.__module__.startswith(("torch.nn.", "torch.ao.nn.", "torch.jit.")) for base in bases):
        return "it is one of torch's layers"
    if not module._modules:
        return "it has no submodules"
    if call_hooks(module) or module._state_dict_hooks or module._load_state_dict_pre_hooks:
        return "it has hooks"
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        return "it has extra state"
    return None


class _LayerTracer(fx.Tracer):
    def __init__(
        self, model: nn.Module, training: bool, fixed: Mapping[str, Any], findings: Findings
    ) -> None:
        super().__init__()
        self.scratch = scratch = copy_module(model, convert=lambda tensor: tensor)
        self.hooked, self.unsettled = left_by_hooks(scratch)
        for path, module in scratch.named_modules():
            if path and (path in findings.kept_whole or _reason_to_keep_whole(module)):
                self.unsettled |= left_by_forward(module)
                _drop_own_call(module)
        _prepare(scratch, training)
        self.fixed = fixed
        self.findings = findings
        self.paths = {id(module): name for name, module in scratch.named_modules()}
        tensors = (*scratch.named_parameters(), *scratch.named_buffers())
        self.weights = {id(tensor): name for name, tensor in tensors}
        self.held: dict[Any, torch.Tensor] = dict(tensors)
        self.open_subnets: tuple[Step, ...] = ()
        self.outer_autocast = _autocast_state()

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        args, kwargs = [], {}
        for parameter in named_inputs(self.scratch):
            default = () if parameter.default is parameter.empty else (parameter.default,)
            proxy = self.create_proxy("placeholder", parameter.name, default, {})
            value = self.fixed.get(parameter.name, proxy)
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)

        def run() -> Any:
            self._check_code(self.scratch)
            with RecordEagerCalls(self, self.weights, self.check_read):
                return self.scratch.forward(*args, **kwargs)

        return run, []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return InPlaceProxy(node, self)

    def class_of(self, proxy: fx.Proxy) -> type:
        """The answer to the model's `isinstance`."""
        if proxy.node.op == "get_attr":
            return type(self.held[proxy.node.target])
        self.assume(proxy, None)
        return torch.Tensor

    def assume(self, proxy: fx.Proxy, attribute: str | None) -> None:
        """Takes a value for a tensor, or for something with this attribute. The result checks that in each call."""
        if self.open_subnets or is_size(proxy.node):
            raise fx.proxy.TraceError("it tests the type of a value")
        proxy.node.meta.setdefault("guards", {})[require_tensor, attribute] = None

    def _check_code(self, module: nn.Module) -> None:
        if compares_type_with_tensor(module):
            raise fx.proxy.TraceError("it compares the type() of a value with Tensor")
        words = words_of_forward(module)
        for name in words & _CALLERS_STATE:
            raise fx.proxy.TraceError(f"it asks {name}(), whose answer a graph would keep")
        for name in words & self.unsettled:
            raise fx.proxy.TraceError(f"it reads {name!r}, to which a hook or a layer assigns")

    def check_read(self, value: Any) -> None:
        """Hooks do not run while tracing, so the graph would keep what the last real call left."""
        if id(value) in self.hooked:
            raise fx.proxy.TraceError("it reads a tensor that is not a buffer, and that a hook may replace")

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        self.check_read(attr_val)
        if id(attr_val) in self.weights:
            return self.create_proxy("get_attr", self.weights[id(attr_val)], (), {})
        return attr_val

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            self.check_read(a)
            return self.create_node("get_attr", self.weights.get(id(a)) or self._constant(a), (), {})
        if isinstance(a, nn.Module) and self.paths.get(id(a)):
            self.findings.kept_whole.setdefault(self.paths[id(a)], "it is passed to another layer")
        return super().create_arg(a)

    def _constant(self, tensor: torch.Tensor) -> str:
        if tensor.requires_grad:
            raise fx.proxy.TraceError("it uses a trainable tensor that is not registered on the model")
        return self.findings.constant_name(tensor)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if not torch.is_grad_enabled() or _autocast_state() != self.outer_autocast:
            raise fx.proxy.TraceError("it switches gradients or autocast, which a graph cannot record")
        node = super().create_node(*args, **kwargs)
        node.meta.update(inside=self.open_subnets, is_size=computes_size(node))
        return node

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> Any:
        proxy = super().create_proxy(kind, target, args, kwargs, *rest, **named)
        # After a bare `x.relu_()`, readers of x are users of the relu, and edits must treat them so.
        if args and type(args[0]) is InPlaceProxy and self._overwrites_input(proxy.node):
            args[0].node = proxy.node
        return proxy

    def _overwrites_input(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            layer = self.scratch.get_submodule(str(node.target))
            is_activation = type(layer).__module__ == nn.ReLU.__module__
            return is_activation and vars(layer).get("inplace", False) and not call_hooks(layer)
        if node.op == "call_method":
            return str(node.target).endswith("_") and not str(node.target).endswith("__")
        is_torch = str(getattr(node.target, "__module__", "")).startswith("torch")
        name = getattr(node.target, "__name__", "")
        return is_torch and (node.kwargs.get("inplace") is True or name.endswith("_"))

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.paths.get(id(m))
        if not path:  # made inside forward, as in nn.ReLU()(x)
            return forward(*args, **kwargs)
        reason = self.findings.kept_whole.get(path) or _reason_to_keep_whole(m)
        if reason is None:
            try:
                return self._trace_through(m, path, forward, args, kwargs)
            except Exception as error:
                reason = f"it cannot be traced ({first_line(error)})"
                self.findings.kept_whole[path] = reason
        proxy = self.create_proxy("call_module", path, args, kwargs)
        proxy.node.meta["kept_whole"] = reason
        return proxy

    def _trace_through(self, module: nn.Module, path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        subnet = Step("subnet", path, path, inside=self.open_subnets)
        call = self.create_arg((args, kwargs))
        self._check_code(module)
        known = len(self.findings.kept_whole)
        state = PythonState(module) if self.findings.watches_subnets else None
        self.open_subnets = (*subnet.inside, subnet)
        try:
            result = forward(*args, **kwargs)
        finally:
            self.open_subnets = subnet.inside
        # If a part of it was given up meanwhile, that may have made the change. The next run will tell.
        if state and len(self.findings.kept_whole) == known and (change := state.change()):
            raise fx.proxy.TraceError(change)
        node = self.create_node("call_function", _sub_network, (self.create_arg(result), *call), {})
        node.meta["subnet"] = subnet
        return self.proxy(node) if isinstance(result, fx.Proxy) else result


def _autocast_state() -> tuple[bool, ...]:
    return tuple(torch.is_autocast_enabled(device) for device in ("cpu", "cuda"))


def _steps_of(graph: fx.Graph, model: nn.Module) -> list[Step]:
    steps: dict[fx.Node, Step] = {}
    taken = {name for name, _ in model.named_modules(remove_duplicate=False)}
    for node in graph.nodes:
        args, kwargs = map_leaves(
            (node.args, node.kwargs), lambda leaf: steps[leaf] if isinstance(leaf, fx.Node) else leaf
        )
        if node.target is _sub_network:
            step = node.meta["subnet"]
            step.result, step.args, step.kwargs = args
        else:
            step = Step(_KINDS[node.op], str(node.target), node.target, args, kwargs)
            step.inside, step.is_size = node.meta["inside"], is_size(node)
            step.kept_whole = node.meta.get("kept_whole")
        if step.kind in ("layer", "subnet"):
            step.module = model.get_submodule(step.name)
        elif step.kind != "attribute":
            function = OUT_OF_PLACE.get(node.target, node.target)
            step.name = join(step.scope, getattr(function, "__name__", step.name))
            step.name += "_op" if step.name in taken else ""
        step.guards = tuple(node.meta.get("guards", ()))
        steps[node] = step
    return list(steps.values())
