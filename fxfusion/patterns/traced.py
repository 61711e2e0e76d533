"""Compiles a ``@pattern`` method, which is ordinary torch code, to a pattern tree."""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.recorder import Recorder
from fxfusion.errors import ConfigError, first_line
from fxfusion.ir import effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.value import Value
from fxfusion.patterns.annotations import parameters_of
from fxfusion.patterns.compiler import Compiler
from fxfusion.patterns.effects import Order, has_effect
from fxfusion.patterns.language import capture
from fxfusion.patterns.search import CompiledPattern
from fxfusion.patterns.tree import Pattern
from fxfusion.support.patching import Patches


def pattern(method: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a method of a PatternFusionPass as one thing that it matches."""
    method.is_pattern = True  # type: ignore[attr-defined]
    return method


@dataclass
class TracedPattern(CompiledPattern):
    """Keeps the function and the results that it recorded, so that examples can be built from them."""

    function: Callable[..., Any] | None = None
    results: Sequence[fx.Node] = ()


def _with_recorded_math(method: Callable[..., Any], recorder: Recorder) -> Callable[..., Any]:
    """``math.sqrt(x.shape[-1])`` would demand a number, so the pattern gets its own view of ``math``."""

    def call(function: Callable[..., Any], *args: Any) -> Any:
        recorded = any(isinstance(arg, Value) for arg in args)
        return recorder.foreign("call_function", function, args, {}) if recorded else function(*args)

    def recording(item: Any) -> Any:
        if item is math:
            return types.SimpleNamespace(**{name: recording(held) for name, held in vars(math).items()})
        return partial(call, item) if inspect.isbuiltin(item) and item.__module__ == "math" else item

    function = getattr(method, "__func__", method)
    if not inspect.isfunction(function):
        return method
    scope = {name: recording(item) for name, item in function.__globals__.items()}
    twin = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    return types.MethodType(twin, method.__self__) if inspect.ismethod(method) else twin


def _taking_spread_sizes(factory: Callable[..., Any]) -> Callable[..., Any]:
    """torch's own parser takes ``ones((n, n))`` but not ``ones(n, n)`` where ``n`` is no number."""

    @wraps(factory)
    def make(*sizes: Any, **options: Any) -> Any:
        spread = len(sizes) > 1 and isinstance(sizes[0], Value)
        return factory(sizes, **options) if spread else factory(*sizes, **options)

    return make


_SPREAD_SIZES = Patches(
    {
        (torch, name): _taking_spread_sizes(getattr(torch, name))
        for name in ("zeros", "ones", "empty", "rand", "randn")
    }
)


def trace_pattern(method: Callable[..., Any], owner: str) -> TracedPattern:
    title = f"Pattern {owner}.{method.__name__}"
    recorder = Recorder(Graph(None), "pattern")
    recorder.graph.has_versions = True
    compiler = Compiler(respells=not method.__module__.startswith("fxfusion."))  # ours name each spelling
    try:
        values = {}
        for parameter in parameters_of(method):
            kind = next((kind for kind in sorted(parameter.kinds or (), key=_precedence)), "any")
            values[parameter.name] = recorder.placeholder(parameter.name, kind=kind)
            compiler.patterns[values[parameter.name].node] = parameter
        function = _with_recorded_math(method, recorder)
        with _SPREAD_SIZES, recorder.active():
            returned = function(**values)
            results = [] if returned is None else [recorder.unwrap(result) for result in leaves(returned)]
            finals = {name: recorder.unwrap(value) for name, value in values.items()}
    except Exception as error:
        raise ConfigError(f"{title} cannot be traced: {first_line(error)}") from error
    written = {
        name: node for name, node in finals.items() if node.op != "placeholder" and node not in results
    }
    unreturned = _unreturned(recorder.graph, results, [*written.values()])
    if not (results or unreturned) or not all(
        isinstance(result, fx.Node) and effects.is_call(result) for result in results
    ):
        raise ConfigError(f"{title} must return the result of an op on its parameters, or a tuple of them")
    for result in results:
        result.meta["returned"] = True
    outputs = [compiler.compile(result) for result in results]
    if any(output.root_ops() == [] for output in outputs):
        raise ConfigError(f"{title} must return the result of an op, which no arm of its result is")
    hidden = [compiler.compile(node) for node in unreturned]
    reached = {part for output in (*outputs, *hidden) for part in output.walk()}
    parameters = {name: compiler.patterns[value.node] for name, value in values.items()}
    captured: dict[str, list[Pattern]] = {}
    for node in recorder.graph.fx.nodes:
        if node.target is capture:
            part = compiler.compile(node)
            captured.setdefault(node.meta["form"], []).append(
                part if part in reached else compiler.compile(node.args[0])
            )
    for name, parts in (captured | {name: [part] for name, part in parameters.items()}).items():
        if reached.isdisjoint(parts):
            raise ConfigError(
                f"{title} cannot bind {name!r}: it is not an argument of any op that leads to the result"
            )
    varies = any(part.varies for part in reached)
    compiled = TracedPattern(
        method.__name__, outputs, parameters, captured, varies, function=method, results=results
    )
    calls = {node: compiler.compile(node) for node in recorder.graph.calls(None) if node in compiler.patterns}
    if (order := Order(calls)).effects:
        compiled.hidden, compiled.checks = hidden, (order,)
        compiled.effects = [calls[node] for node in order.effects]
        compiled.written = {parameters[name]: compiler.compile(node) for name, node in written.items()}
    return compiled


def _unreturned(graph: Graph, results: list[Any], written: list[fx.Node]) -> list[fx.Node]:
    """Where the pattern's writes and other effects end, unless they lead to a result."""
    ends, needed = [], set(effects.nodes_in(results))
    for node in reversed(graph.fx.nodes):
        if node not in needed and (node in written or (has_effect(node) and not versions.is_in_place(node))):
            ends.append(node)
            needed.add(node)
        needed.update(node.all_input_nodes if node in needed else ())
    return ends


def _precedence(kind: str) -> tuple[bool, bool, str]:
    """While it is traced, a parameter that binds several kinds of argument acts as the first in this order."""
    return kind != "tensor", kind == "none", kind
