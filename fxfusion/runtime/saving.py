"""The saved form of a built module: plain data, so that it outlives changes to our classes and to torch's."""

from __future__ import annotations

import dataclasses
import importlib
import operator
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxfusion.capturing import interface as calling
from fxfusion.capturing.terms import Terms
from fxfusion.errors import ConfigError, InputError
from fxfusion.ir.graph import create_node
from fxfusion.ir.literals import map_leaves
from fxfusion.ir.provenance import Origin
from fxfusion.runtime.engine_call import EngineCall, load_weight
from fxfusion.runtime.packing import Packing
from fxfusion.runtime.pickling import check_loaded, self_contained
from fxfusion.support.torch_internals import HigherOrderOperator, OpOverload, OpOverloadPacket, pytree

if TYPE_CHECKING:
    from fxfusion.runtime.module import OptimizedModule

FORMAT_VERSION = 1
# Targets add to these. Each gets a saved graph and its attributes, and raises if this machine cannot run them.
LOAD_CHECKS: list[Callable[[fx.Graph, Mapping[str, Any]], None]] = []
_CHECKS = {kind.__name__: kind for kind in (calling.Check, calling.LiteralCheck, calling.TensorCheck)}


def dump_module(module: OptimizedModule, for_pickle: bool = False) -> dict[str, Any]:
    read = [str(node.target) for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    paths = dict.fromkeys([*module.attribute_paths, *read])
    attributes = {
        path: _dump_packing(module.packed.recipe(path), for_pickle)
        if path in module.packed
        else ("plain", operator.attrgetter(path)(module))
        for path in paths
    }
    return {
        "version": FORMAT_VERSION,
        "nodes": [_dump_node(node) for node in module.graph.nodes],
        "attributes": attributes,
        "unsaved": sorted(paths.keys() - module.state_dict(keep_vars=True).keys()),
        "interface": module.interface and _dump_interface(module.interface),
        "training": module.training,
    }


def _dump_packing(packing: Packing, for_pickle: bool) -> tuple[Any, ...]:
    return (
        "packed",
        packing.op,
        self_contained(packing.weight) if for_pickle else packing.weight,
        packing.options,
    )


def _load_packing(op: str, weight: torch.Tensor, options: tuple[Any, ...]) -> Packing:
    check_loaded(weight)
    return Packing(op, weight, options)


def load_module(saved: dict[str, Any]) -> OptimizedModule:
    """Saved files refer to this function by its name."""
    from fxfusion.runtime.module import OptimizedModule

    if saved["version"] > FORMAT_VERSION:
        raise ConfigError(
            f"This module was saved in format {saved['version']}, by a newer fxfusion. Upgrade fxfusion to load it."
        )
    importlib.import_module("fxfusion.targets")  # they register the ops and the packings that a file may name
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for name, op, target, arguments, origin in saved["nodes"]:
        args, kwargs = map_leaves(arguments, lambda leaf: _load_leaf(leaf, nodes))
        nodes[name] = create_node(graph, op, _load_target(*target), args, kwargs, name)
        if origin:
            nodes[name].meta["origin"] = Origin(*origin)
    attributes = {
        path: _load_packing(*held) if kind == "packed" else held[0]
        for path, (kind, *held) in saved["attributes"].items()
    }
    interface = saved["interface"] and _load_interface(saved["interface"], saved["training"])
    _wrap_bare_regions(graph, attributes, interface)
    for check in LOAD_CHECKS:
        check(graph, attributes)
    return OptimizedModule(attributes, graph, interface, set(saved["unsaved"]), saved["training"])


def _wrap_bare_regions(
    graph: fx.Graph, attributes: dict[str, Any], interface: calling.Interface | None
) -> None:
    """Version 0.1.0 saved an engine's module as it was, and not the dtypes that it was compiled for."""
    checks = interface.checks if interface else ()
    kinds = [
        (c.dtype, c.device)
        for c in checks
        if isinstance(c, calling.TensorCheck) and c.dtype.is_floating_point
    ]
    for node in graph.find_nodes(op="call_module"):
        held, origin = attributes[str(node.target)], node.meta.get("origin")
        if origin and origin.pass_name.startswith("engine.") and not isinstance(held, EngineCall):
            assumed = kinds or [(torch.float32, torch.device("cpu"))]
            attributes[str(node.target)] = EngineCall(held, origin.pass_name, assumed, has_weights=True)


def engine_calls(module: OptimizedModule) -> list[EngineCall]:
    return [child for child in module.children() if isinstance(child, EngineCall)]


def additions(module: OptimizedModule) -> dict[str, Any]:
    """The hooks and attributes that the caller has put on a module. They are copied as any module's are."""
    own = {"interface", "packed", "attribute_paths", *module.attribute_paths, *vars(_blank_module())}
    hooks = {name: held for name, held in vars(module).items() if "_hooks" in name and isinstance(held, dict)}
    public = {name: held for name, held in vars(module).items() if name not in own and name[0] != "_"}
    return {name: held for name, held in hooks.items() if held} | public


@cache
def _blank_module() -> fx.GraphModule:
    return fx.GraphModule({}, fx.Graph())


def check_conversion(module: OptimizedModule, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Refuses a ``.to()`` that would change a dtype or a device, since rewrites were checked for these."""
    if module.interface is None or not module.interface.is_typed:
        return
    held = (*module.parameters(), *module.buffers(), *module.packed.values())
    compiled_for = [kind for call in engine_calls(module) for kind in call.kinds]
    for dtype, device in dict.fromkeys([*compiled_for, *((tensor.dtype, tensor.device) for tensor in held)]):
        probe = convert(torch.empty(0, dtype=dtype, device=device))
        if (probe.dtype, probe.device) != (dtype, device):
            raise InputError(
                f"This module was built for {dtype} on {device}, and cannot be converted to {probe.dtype} on "
                f"{probe.device}. Convert the model, and optimise it again."
            )


def save_packed(module: OptimizedModule, state: dict[str, Any], prefix: str) -> None:
    """A state_dict holds each packed weight in its plain form."""
    state |= {prefix + name: module.packed.recipe(name).weight for name in module.packed}


def load_packed(
    module: OptimizedModule, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]
) -> None:
    for name in list(module.packed):
        packing = module.packed.recipe(name)
        if load_weight(packing.weight, state, prefix + name, missing, errors):
            module.packed.add(name, packing)
            vars(module)[name] = module.packed[name]


def exported_call(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that torch.export was given.

    It runs a GraphModule through fx.Interpreter, with the values of the keywords appended and their names
    dropped. Two keywords of one shape would change places unseen, so the names are read off its frame.
    """
    for frame, _ in traceback.walk_stack(None) if torch.compiler.is_exporting() else ():
        if frame.f_code.co_name == "forward" and frame.f_globals["__name__"] == "torch.export._trace":
            keywords = frame.f_locals["kwargs"]
            if [*map(id, frame.f_locals["args"])] == [*map(id, args)]:
                return args[: len(args) - len(keywords)], keywords
    return args, {}


def _dump_node(node: fx.Node) -> tuple[Any, ...]:
    target = node.target
    if isinstance(target, HigherOrderOperator):
        saved_target: tuple[str, Any] = "op", f"higher_order.{target.name()}"
    else:
        saved_target = (
            ("op", str(target)) if isinstance(target, (OpOverload, OpOverloadPacket)) else ("object", target)
        )
    origin = node.meta.get("origin")
    return (
        node.name,
        node.op,
        saved_target,
        map_leaves((node.args, node.kwargs), _dump_leaf),
        origin and (origin.passes, origin.nodes),
    )


# A set is never an argument, so it can mark the leaves that are not saved as they are.
def _dump_leaf(leaf: Any) -> Any:
    if isinstance(leaf, fx.Node):
        return {("node", leaf.name)}
    return (
        {("torch", str(leaf).removeprefix("torch."))}
        if isinstance(leaf, (torch.memory_format, torch.layout))
        else leaf
    )


def _load_leaf(leaf: Any, nodes: dict[str, fx.Node]) -> Any:
    if not isinstance(leaf, set):
        return leaf
    ((kind, name),) = leaf
    return nodes[name] if kind == "node" else getattr(torch, name)


def _load_target(kind: str, target: Any) -> Any:
    try:
        return operator.attrgetter(target)(torch.ops) if kind == "op" else target
    except AttributeError:
        raise ConfigError(
            f"The saved module calls the op {target}. Import the code that registers it before loading."
        ) from None


def _dump_spec(spec: pytree.TreeSpec | None) -> Any:
    return (
        None if spec is None else (spec.type, spec.context, [_dump_spec(child) for child in spec.children()])
    )


def _load_spec(saved: Any) -> Any:
    if saved is None:
        return None
    kind, context, children = saved
    return (
        pytree.treespec_leaf()
        if kind is None
        else pytree.TreeSpec(kind, context, [*map(_load_spec, children)])
    )


def _dump_interface(interface: calling.Interface) -> dict[str, Any]:
    return {
        "arguments": [(a.name, a.kind, a.default, _dump_spec(a.spec)) for a in interface.arguments],
        "checks": [(type(check).__name__, dict(vars(check))) for check in interface.checks],
        "size_rules": dataclasses.asdict(interface.size_rules),
        "output": _dump_spec(interface.output_spec),
        "terms": interface.terms.saved(),
    }


def _load_interface(saved: dict[str, Any], training: bool) -> calling.Interface:
    return calling.Interface(
        [
            calling.Argument(name, kind, default, _load_spec(spec))
            for name, kind, default, spec in saved["arguments"]
        ],
        [_CHECKS[kind](**fields) for kind, fields in saved["checks"]],
        calling.SizeRules(**saved["size_rules"]),
        _load_spec(saved["output"]),
        # An older file does not say whether its graph holds in the other mode.
        Terms.loaded(saved["terms"]) if "terms" in saved else Terms((training,)),
    )
