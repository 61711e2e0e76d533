"""Builds the finished module from a captured graph."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing.input_checks import input_checks
from fxfusion.capturing.interface import Interface
from fxfusion.capturing.model import Captured
from fxfusion.ir import effects
from fxfusion.ir.aliasing import returned_buffers
from fxfusion.ir.constants import has_data
from fxfusion.ir.graph import Graph, create_node
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.runtime.emit import Emitter
from fxfusion.runtime.engine_call import EngineCall
from fxfusion.runtime.forward_source import has_plain_output
from fxfusion.runtime.module import OptimizedModule
from fxfusion.runtime.packing import Packing, pack_weights
from fxfusion.runtime.sharing import shared
from fxfusion.shapes.propagation import refresh_strides
from fxfusion.support.module_copies import named_tensors, structural_copy
from fxfusion.support.torch_internals import storage_id

_RESERVED = frozenset(dir(OptimizedModule({}, fx.Graph())))


def build_module(captured: Captured, last_steps: Iterable[Callable[[Graph], bool]] = ()) -> OptimizedModule:
    """Each last step may edit a frozen graph, and says whether that has cost it its gradient."""
    graph = captured.graph
    for part in graph.with_bodies():
        refresh_strides(part)
    lowered = any(
        _is_lowered(node, graph.trains) for part in graph.with_bodies() for node in part.calls(None)
    )
    if graph.frozen and graph.inference is not None:
        for step in last_steps:
            lowered |= bool(step(graph))
    checks, size_rules = input_checks(
        graph, captured.leaves, allows_grad=captured.has_gradients and not lowered
    )
    interface = Interface(captured.arguments, checks, size_rules, captured.output_spec, captured.terms)
    emitter = Emitter(graph)
    outputs = emitter.whole()
    result = interface.leave(outputs) if has_plain_output(interface) else outputs
    create_node(emitter.fx, "output", "output", (result,), {}, None)
    attributes = emitter.attributes
    if graph.frozen:
        pack_weights(emitter.fx, attributes)
        # The caller may write to what it is given.
        attributes = _snapshot(attributes, captured.reached, {*graph.written, *returned_buffers(graph)})
    else:
        attributes = _share(attributes, captured.state)
    attributes |= _kept_modules(graph, captured.state.values())
    renamed = _rename(emitter.fx, attributes, flat=graph.frozen)
    unsaved = () if graph.frozen else {renamed[path] for path in attributes.keys() - captured.saved_names}
    attributes = {renamed[path]: held for path, held in attributes.items()}
    state = captured.python_state() if captured.python_state and not graph.frozen else None
    return OptimizedModule(attributes, emitter.fx, interface, unsaved, captured.training, state)


def _kept_modules(graph: Graph, model_tensors: Iterable[torch.Tensor]) -> dict[str, nn.Module]:
    """What ``keep`` was given stays that very object, unless it holds tensors of the model."""
    kept = {
        str(node.target): node.meta["attribute"] for node in graph.calls("call_module") if "kept" in node.meta
    }
    models = {storage_id(tensor) for tensor in model_tensors} if kept else set()
    return {
        path: module
        for path, module in kept.items()
        if models.isdisjoint(storage_id(tensor) for _, tensor in named_tensors(module))
    }


def _is_lowered(node: fx.Node, trains: bool) -> bool:
    is_region = "allocates" in node.meta and "differentiable" not in node.meta
    # Autograd takes no notice of what a custom op writes.
    hides_writes = (
        "made_by" in node.meta and not effects.is_aten(node) and bool(effects.declared_writes(node))
    )
    return is_region or (hides_writes and not trains) or op_name(node) in ops.NO_GRADIENT


def _snapshot(
    attributes: dict[str, Any], model_tensors: Iterable[torch.Tensor], written: set[Any]
) -> dict[str, Any]:
    """Copies what still shares memory with the model."""
    models = {storage_id(tensor) for tensor in model_tensors}
    memo: dict[Any, Any] = {}
    copies: dict[int, torch.Tensor] = {}
    viewed: Counter[Any] = Counter()  # more bytes than a buffer has mean tied weights, such as w and w.T
    for held in attributes.values():
        if has_data(held):
            viewed[storage_id(held)] += held.nbytes

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        storage, tensor = storage_id(tensor), tensor.detach()
        if not has_data(tensor):
            return tensor.clone() if storage in models else tensor
        if storage in written or 0 in tensor.stride():
            # Unlike a clone, this keeps views of one buffer together, and an expanded tensor small.
            return copy.deepcopy(tensor, memo) if storage in models else tensor
        if storage not in models:
            return shared(tensor, "plain", lambda: tensor)
        if viewed[storage] > tensor.untyped_storage().nbytes():
            return copy.deepcopy(tensor, memo)
        return shared(tensor, "plain", tensor.clone)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = copied(tensor)
        return copies[id(tensor)]

    def own_keeping_class(tensor: torch.Tensor) -> torch.Tensor:
        models.add(storage_id(tensor))  # a module that stays whole may hold it in a closure or a list
        return (
            nn.Parameter(own(tensor), requires_grad=False)
            if isinstance(tensor, nn.Parameter)
            else own(tensor)
        )

    def snapshot(held: Any) -> Any:
        if isinstance(held, Packing) and held.keeps_weight:
            return Packing(held.op, own(held.weight), held.options)
        if isinstance(held, OptimizedModule):
            return held  # a branch or a region, whose tensors come in as operands
        if isinstance(held, EngineCall):
            return held  # it was compiled from copies
        if isinstance(held, nn.Module):
            return structural_copy(held, own_keeping_class)
        return own(held) if isinstance(held, torch.Tensor) else held

    return {path: snapshot(held) for path, held in attributes.items()}


def _share(attributes: dict[str, Any], state: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The model's own tensors under the model's names and in its order, so that optimisers and checkpoints fit."""
    modules = {
        path: structural_copy(held, lambda x: x)
        for path, held in attributes.items()
        if isinstance(held, nn.Module) and not isinstance(held, (EngineCall, OptimizedModule))
    }
    merged: dict[str, Any] = {}
    for path, tensor in state.items():
        owner = next((name for name in modules if path.startswith(f"{name}.")), None)
        merged[owner or path] = modules[owner] if owner else tensor
    return merged | attributes | modules


def _rename(graph: fx.Graph, attributes: dict[str, Any], flat: bool) -> dict[str, str]:
    """Frozen tensors move to the top level, where reading them costs one lookup."""
    renamed: dict[str, str] = {}
    taken = set(_RESERVED) | {path.partition(".")[0] for path in attributes if not flat or "." not in path}
    for path in attributes:
        first, dot, rest = (path.replace(".", "_") if flat else path).partition(".")
        while first in _RESERVED or (flat and first != path and first in taken):
            first += "_"
        taken.add(first)
        renamed[path] = first + dot + rest
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.target = renamed[node.target]
    return renamed
