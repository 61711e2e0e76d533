"""Reads an optimised module as one blueprint, which takes all the module's inputs and gives all its outputs."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from fxfusion.capturing.interface import TensorCheck
from fxfusion.errors import Refused, brief
from fxfusion.ir.graph import create_node
from fxfusion.ir.literals import leaves
from fxfusion.runtime.module import OptimizedModule
from fxfusion.support.torch_internals import pytree
from fxfusion.targets.codegen.blueprint import Blueprint, Type, described
from fxfusion.targets.codegen.ir.sizes import dense_strides
from fxfusion.targets.codegen.library.one_region import only_region, origin
from fxfusion.targets.codegen.render.description import NamedPort
from fxfusion.targets.codegen.render.expressions import C_TYPES

MAX_RANK = 8  # as in model.h


class WholeModel:
    """Raises Refused unless one region does all the work."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, OptimizedModule) or module.interface is None:
            raise Refused(f"it takes the result of fxfusion.optimize, and got {type(module).__name__}.")
        module.check_state()
        self._module, self._interface = module, module.interface
        self._call, region = only_region(module)
        if self._interface.terms.stores:
            raise Refused(
                "the model writes to a Python object, such as a cache or one of its own attributes."
            )
        self.rules = self._interface.size_rules
        checks = [(place, check) for place, check in enumerate(self._interface.checks) if check.is_input]
        self.inputs = [self._input_port(check) for _, check in checks]
        ranks = [(place, len(port.shape)) for (place, _), port in zip(checks, self.inputs)]
        # How the rules spell each size of each input, in turn.
        self.size_codes = [f"inputs[{place}].shape[{axis}]" for place, rank in ranks for axis in range(rank)]
        results = self._named_results()
        self.blueprint, self.constants = self._joined(*region.parts(), [node for _, node in results])
        self.outputs = self._output_ports([name for name, _ in results])
        for port in (*self.inputs, *self.outputs):
            if port.dtype not in C_TYPES or len(port.shape) > MAX_RANK or 0 in port.shape:
                raise Refused(f"{port.name} is {port.type}, which a library has no dtype or shape for.")

    def _input_port(self, check: Any) -> NamedPort:
        if not isinstance(check, TensorCheck):
            raise Refused(f"the input {check.label} is not a tensor.")
        keywords = (each for each in self._interface.arguments if each.kind == "VAR_KEYWORD" and each.spec)
        names = {f"{each.name}[{key!r}]": key for each in keywords for key in each.spec.context}  # type: ignore[union-attr]
        return NamedPort(names.get(check.label, check.label), check.dtype, check.shape)

    def _named_results(self) -> list[tuple[str, fx.Node]]:
        spec, given = self._interface.output_spec, leaves(self._module.graph.output_node().args)
        results = [(name, x) for name, x in zip(_names_in(spec, ""), given, strict=True) if x is not None]
        for name, result in results:
            if not isinstance(result, fx.Node):
                raise Refused(f"{name} is {brief(result)}, and a library gives only tensors.")
        return [(name, origin(result)) for name, result in results]

    def _joined(
        self, region: Blueprint, weights: list[torch.Tensor], results: Sequence[fx.Node]
    ) -> tuple[Blueprint, list[torch.Tensor]]:
        inner, graph, examples = region.module.graph, fx.Graph(), dict(region.examples)
        own = inner.find_nodes(op="placeholder")
        given = [*map(origin, self._call.args)]  # type: ignore[arg-type]
        types: dict[str, Any] = {}
        copies: dict[fx.Node, fx.Node] = {}  # of the nodes of both graphs

        def placeholder(of: fx.Node, type: Type) -> None:
            copies[of] = create_node(graph, "placeholder", of.name, (), {}, of.name)
            types[copies[of].name] = type

        known = {outer: region.types[node.name].shape for outer, node in zip(given, own)}
        for node, port in zip(self._module.graph.find_nodes(op="placeholder"), self.inputs, strict=True):
            shape = known.get(node) or _with_new_symbols(port.shape, examples)
            placeholder(node, Type(shape, tuple(dense_strides(shape)), port.dtype))
        for node, weight in zip(own[len(given) :], weights):
            placeholder(node, described(weight))
        for node in dict.fromkeys(node for node in (*given, *results) if node.op == "get_attr"):
            weights = [*weights, operator.attrgetter(str(node.target))(self._module).detach()]
            placeholder(node, described(weights[-1]))
        copies |= {node: copies[outer] for outer, node in zip(given, own)}
        for node in (node for node in inner.nodes if node.op == "call_function"):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = create_node(graph, node.op, node.target, args, kwargs, node.name)
            types |= {copies[node].name: region.types[node.name]} if node.name in region.types else {}
        computed = leaves(inner.output_node().args)
        copies |= {item: copies[computed[item.args[1]]] for item in self._call.users}  # type: ignore[index]
        create_node(graph, "output", "output", (tuple(map(copies.__getitem__, results)),), {}, None)
        groups = {
            copies[node].name: region.groups[node.name] for node in inner.nodes if node.name in region.groups
        }
        whole = replace(
            region, module=OptimizedModule({}, graph), types=types, examples=examples, groups=groups
        )
        return whole, weights

    def _output_ports(self, names: Sequence[str]) -> list[NamedPort]:
        graph, types = self.blueprint.module.graph, self.blueprint.types
        spelt = {
            size: sympy.Symbol(str(name))
            for node, port in zip(graph.find_nodes(op="placeholder"), self.inputs)
            for size, name in zip(types[node.name].shape, port.shape)
            if isinstance(size, sympy.Symbol)
        }

        def shown(size: Any) -> int | str:
            return int(size) if (size := sympy.sympify(size)).is_Integer else str(size.xreplace(spelt))

        found = (types[node.name] for node in leaves(graph.output_node().args))
        return [NamedPort(name, x.dtype, [*map(shown, x.shape)]) for name, x in zip(names, found)]


def _with_new_symbols(shape: Sequence[int | str], examples: dict[Any, int]) -> tuple[Any, ...]:
    """For an input that the region does not read. The module's rules still say what its sizes may be."""
    sizes = tuple(
        size if isinstance(size, int) else sympy.Dummy(integer=True, positive=True) for size in shape
    )
    examples |= {size: 2 for size in sizes if not isinstance(size, int)}
    return sizes


def _names_in(spec: pytree.TreeSpec | None, path: str) -> Iterator[str]:
    """Such as ``logits``, ``hidden_states[2]`` or ``output[0]``."""
    if spec is None or spec.is_leaf():
        yield path or "output"
        return
    keys: Any = getattr(spec.context, "_fields", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass lists its Nones too
        keys = keys[0]
    is_keyed = isinstance(keys, (list, tuple)) and len(keys) == spec.num_children
    for key, child in zip(keys if is_keyed else range(spec.num_children), spec.children()):
        is_name = isinstance(key, str)
        yield from _names_in(
            child, f"{path}{'.' * bool(path)}{key}" if is_name else f"{path or 'output'}[{key}]"
        )
