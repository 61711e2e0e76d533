"""Writes the Python source of a built module's ``forward``."""

from __future__ import annotations

import inspect
import keyword
import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.interface import Interface
from fxfusion.runtime.callables import cheapest_callable


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


class ForwardWriter:
    """Names from the model reach the source only as string literals or as identifiers that fx has cleaned."""

    def __init__(
        self,
        graph: fx.Graph,
        interface: Interface | None,
        buffers: set[str],
        tables: dict[str, Any],
        checks_state: bool = False,
        bare_regions: Collection[str] = (),
    ) -> None:
        self.graph = graph
        self.interface = interface
        self.buffers = buffers
        self.namespace: dict[str, Any] = {"torch": torch}
        self._taken = {node.name for node in graph.nodes} | {
            a.name for a in (interface.arguments if interface else ())
        }
        self._names: dict[int, str] = {}
        self._tables, self._checks_state, self._bare_regions = tables, checks_state, bare_regions
        self._buffers_name, self._given_name = self._fresh("buffers"), self._fresh("given")

    def source(self) -> str:
        last_use = {source: node for node in self.graph.nodes for source in node.all_input_nodes}
        lines = self._header()
        for node in self.graph.nodes:
            if node.op == "output":
                lines.append(f"    return {self._result(node.args[0])}")
            elif node.op.startswith("call_"):
                dead = [n.name for n in node.all_input_nodes if last_use[n] is node and n.op != "get_attr"]
                assign = f"{node.name} = " if node.users else ""
                lines.append(f"    {assign}{self._call(node)}" + (f"; del {', '.join(dead)}" if dead else ""))
        return "\n".join(lines) + "\n"

    def _header(self) -> list[str]:
        inputs = "".join(f"{node.name}, " for node in self.graph.find_nodes(op="placeholder"))
        buffers = [f"    {self._buffers_name} = self._buffers"] if self.buffers else []
        if self.interface is None:
            return [f"def forward(self, {inputs.rstrip(', ')}):", *buffers]
        declared = [
            p if p.default is p.empty else p.replace(default=_Text(self._literal(p.default, whole=True)))
            for p in self.interface.signature.parameters.values()
        ]
        signature = inspect.Signature(
            [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *declared]
        )
        text = str(signature).replace("(self, /", "(self")
        given = ", ".join(parameter.name for parameter in declared)
        return [
            f"def forward{text}:",
            *["    self.check_state()"] * self._checks_state,
            *[f"    {self._given_name} = ({given},)"] * bool(self.interface.terms.stores and given),
            f"    {inputs and inputs + '= '}self.interface.enter({given})",
            *buffers,
        ]

    def _result(self, result: Any) -> str:
        text = self._literal(result)
        if self.interface and self.interface.terms.stores:
            given = self._given_name if self.interface.arguments else "()"
            return f"self.interface.terms.store(self.interface.leave({text}), self, {given})"
        return (
            f"self.interface.leave({text})"
            if self.interface and not has_plain_output(self.interface)
            else text
        )

    def _call(self, node: fx.Node) -> str:
        args = [self._literal(arg) for arg in node.args]
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if node.op == "call_function":
            function = cheapest_callable(node)
            callee = self._global(function, getattr(function, "__name__", "function"))
        else:
            callee = (
                self._submodule(str(node.target))
                if node.op == "call_module"
                else self._member(args.pop(0), str(node.target))
            )
        args += [
            f"{key}={self._literal(item)}" if _is_name(key) else f"**{self._literal({key: item})}"
            for key, item in node.kwargs.items()
        ]
        return f"{callee}({', '.join(args)})"

    def _member(self, owner: str, name: str) -> str:
        return (
            f"{owner}.{name}" if _is_name(name) else f"{self._global(getattr, 'getattr')}({owner}, {name!r})"
        )

    def _attribute(self, path: str) -> str:
        if path in self.buffers:
            return f"{self._buffers_name}[{path!r}]"
        if path in self._tables:
            return f"self.packed[{path!r}]"
        text = "self"
        for name in path.split("."):
            text = self._member(text, name)
        return text

    def _submodule(self, path: str) -> str:
        module = "self" + "".join(f"._modules[{name!r}]" for name in path.split("."))
        return f"{module}._modules['compiled'].forward" if path in self._bare_regions else module

    def _literal(self, item: Any, whole: bool = False) -> str:
        if isinstance(item, fx.Node):
            return self._attribute(str(item.target)) if item.op == "get_attr" else item.name
        if item is None or type(item) in (bool, int, str) or (type(item) is float and math.isfinite(item)):
            return repr(item)
        if isinstance(item, (torch.dtype, torch.memory_format, torch.layout)):
            return str(item)
        if whole or not isinstance(item, (tuple, list, dict, slice)):
            return self._global(item, type(item).__name__)
        if isinstance(item, dict):
            return f"{{{', '.join(f'{self._literal(key)}: {self._literal(each)}' for key, each in item.items())}}}"
        if isinstance(item, slice):
            return f"{self._global(slice, 'slice')}{self._literal((item.start, item.stop, item.step))}"
        items = ", ".join(map(self._literal, item))
        if hasattr(item, "_fields"):
            return f"{self._global(type(item), type(item).__name__)}({items})"
        return f"[{items}]" if isinstance(item, list) else f"({items}{',' * (len(item) == 1)})"

    def _global(self, item: Any, hint: str) -> str:
        if id(item) not in self._names:
            self._names[id(item)] = name = self._fresh(
                "".join(c if c.isalnum() and c.isascii() else "_" for c in hint)
            )
            self.namespace[name] = item
        return self._names[id(item)]

    def _fresh(self, hint: str) -> str:
        name = f"_{hint.strip('_')}"
        while name in self._taken:
            name = f"{name}_{len(self._taken)}"
        self._taken.add(name)
        return name


def _is_name(text: str) -> bool:
    return text.isidentifier() and text.isascii() and not keyword.iskeyword(text)


def has_plain_output(interface: Interface) -> bool:
    """True if tuples, lists and dicts are all there is to the output, so that the graph can hold it as it is."""
    if interface.terms.stores:
        return False
    pending = [interface.output_spec]
    while pending:
        spec = pending.pop()
        if spec is not None and not spec.is_leaf():
            if spec.type not in (tuple, list, dict):
                return False
            pending += spec.children()
    return True
