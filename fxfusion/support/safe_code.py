"""An fx graph whose generated code is right whatever names the model uses.

fx pastes the names of submodules, attributes and keywords into its source as they are, and lets a parameter
hide a global that the source needs.
"""

from __future__ import annotations

import builtins
import dataclasses
import keyword
import re
import unicodedata
from typing import Any

from torch import fx

# What fx's source may use without an import, and so what a parameter must not hide.
_GLOBALS = {"torch", "device", "inf", "nan", "NoneType", "getattr", "slice", "complex", "Ellipsis"}
_UNPACK = "\0"  # stands for ** until the source is written; no literal's repr holds this character


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def is_name(text: str) -> bool:
    """True if Python reads the text as this very name. It reads `ﬁ` as `fi`."""
    return text.isidentifier() and not keyword.iskeyword(text) and unicodedata.is_normalized("NFKC", text)


def member(owner: str, path: str) -> str:
    """The expression for a dotted path below ``owner``."""
    for name in path.split("."):
        owner = f"{owner}.{name}" if is_name(name) else f"getattr({owner}, {name!r})"
    return owner


class SafeGraph(fx.Graph):
    """Its nodes are ordinary ones. Only the source differs, and only where fx's own would be wrong."""

    def python_code(self, root_module: str, **settings: Any) -> fx.graph.PythonCode:
        if not is_misspelt(self):
            return super().python_code(root_module, **settings)
        parameters = [str(node.target) for node in self.find_nodes(op="placeholder")]
        is_wrapped = _has_clash(self)
        code = _stand_in(self, root_module, is_wrapped).python_code(root_module, **settings)
        source = re.sub(f"{_UNPACK} ?= ?", "**", code.src)
        return dataclasses.replace(code, src=_wrapped(source, parameters) if is_wrapped else source)

    def __deepcopy__(self, memo: Any = None) -> SafeGraph:
        return made_safe(super().__deepcopy__(memo))


class SafeTracer(fx.Tracer):
    """A saved GraphModule is traced again on loading, by the tracer that its graph names."""

    def trace(self, *args: Any, **kwargs: Any) -> fx.Graph:
        return made_safe(super().trace(*args, **kwargs))


def made_safe(graph: fx.Graph) -> Any:
    graph.__class__, graph._tracer_cls = SafeGraph, SafeTracer
    return graph


def is_misspelt(graph: fx.Graph) -> bool:
    return any(map(_is_odd, graph.nodes)) or _has_clash(graph)


def _is_odd(node: fx.Node) -> bool:
    if node.name == "self" and node.op != "placeholder":
        return True
    if node.target is getattr:
        return isinstance(name := node.args[1], str) and not is_name(name)
    names = str(node.target).split(".") if node.op in ("get_attr", "call_module", "call_method") else []
    return not all(is_name(name) or name.isdecimal() for name in names) or not all(map(is_name, node.kwargs))


def _has_clash(graph: fx.Graph) -> bool:
    """fx copies a parameter called `input` to `input_1`, which may be another parameter."""
    parameters = {str(node.target) for node in graph.find_nodes(op="placeholder")}
    if type(graph._codegen) is not fx.CodeGen or not all(map(is_name, parameters)):
        return False  # the signature is not made of these names
    renamed = parameters & vars(builtins).keys()
    return bool(parameters & _GLOBALS) or any(name.rpartition("_")[0] in renamed for name in parameters)


def _stand_in(graph: fx.Graph, root: str, renames_parameters: bool) -> fx.Graph:
    """The same calls in forms that fx spells correctly."""
    twin = fx.Graph()
    twin.set_codegen(graph._codegen)
    twins: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        op, target = node.op, node.target
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), twins.__getitem__)
        if not all(map(is_name, kwargs)):
            kwargs = {_UNPACK: kwargs}
        if op == "get_attr" and _is_odd(node):
            owner, _, name = str(target).rpartition(".")
            op, target, args = "call_function", getattr, (_Code(member(root, owner) if owner else root), name)
        elif op == "call_module" and _is_odd(node):
            op, target, args = "call_method", "__call__", (_Code(member(root, str(target))), *args)
        elif op == "call_method" and not is_name(str(target)):
            method = twin.call_function(getattr, (args[0], target, None))
            target, args = "__call__", (method, *args[1:])
        if target is getattr and isinstance(args[1], str) and not is_name(args[1]):
            args = args[0], _Code(repr(args[1])), *args[2:]
        name = "self_" if node.name == "self" else node.name
        twins[node] = made = twin.create_node(op, target, args, kwargs, name, node.type)
        made.meta = node.meta
        if op == "placeholder" and renames_parameters:
            made.target = made.name
    return twin


def _wrapped(source: str, parameters: list[str]) -> str:
    """The body moves to a function of its own, where the user's parameters are out of sight."""
    body = "_body"
    while body in source or body in parameters:
        body += "_"
    listed = ", ".join(["self", *parameters])
    return (
        f"{source.replace('def forward(', f'def {body}(', 1).rstrip()}\n\n"
        f"def forward({listed}):\n    return {body}({listed})\n\n"
        f"forward.__defaults__ = {body}.__defaults__\n"
    )
