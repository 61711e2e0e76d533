"""Compiles a ``@pattern`` method, which is ordinary torch code, to a pattern tree."""

from __future__ import annotations

import inspect
import math
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.binding import kind_of
from fxfusion.capturing.recorder import Recorder
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.traits import ops
from fxfusion.ir.value import Value, active_recorder
from fxfusion.patterns.equivalents import Cast, Rearrangement, Skippable, Upsampling
from fxfusion.patterns.search import CompiledPattern, Undecidable
from fxfusion.patterns.state import State
from fxfusion.patterns.tree import Computed, Constant, Items, Literal, Op, Parameter, Pattern, passes_through
from fxfusion.support.errors import ConfigError, first_line

_KINDS: dict[Any, tuple[str, ...]] = {
    torch.Tensor: ("tensor",), Value: ("tensor",), float: ("float", "int"), int: ("int",), bool: ("bool",),
    str: ("str",), torch.dtype: ("dtype",), torch.device: ("device",), torch.Size: ("ints",),
    torch.memory_format: ("memory_format",), type(None): ("none",), None: ("none",), list: ("ints",), tuple: ("ints",),
}  # fmt: skip


def pattern(method: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a method of a PatternFusionPass as one thing that it matches."""
    method.is_pattern = True  # type: ignore[attr-defined]
    return method


def capture(name: str, value: Any) -> Any:
    """Names an inner value of a pattern, for ``match[name]``, and returns it."""
    recorder = active_recorder.get()
    if recorder is not None and recorder.role == "pattern":
        if not isinstance(value, Value):
            raise ConfigError(f"capture({name!r}, ...) needs a value of the pattern, not {value!r}")
        recorder.unwrap(value).meta.setdefault("captured_as", []).append(name)
    return value


@dataclass
class TracedPattern(CompiledPattern):
    """Keeps the function too, so that examples can be built from it."""

    function: Callable[..., Any] | None = None


def _kinds(annotation: Any) -> tuple[str, ...] | None:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is inspect.Parameter.empty:
        return ("tensor",)
    if annotation in (Any, object):
        return None
    if origin in (typing.Union, types.UnionType):
        return tuple(kind for part in parts for kind in _kinds(part) or ())
    if origin in (list, tuple, Sequence):
        return tuple(f"{kind}s" for kind in _kinds(parts[0]) or ())
    if annotation not in _KINDS:
        raise TypeError(f"a parameter cannot be annotated with {annotation!r}")
    return _KINDS[annotation]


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


def trace_pattern(method: Callable[..., Any], owner: str) -> TracedPattern:
    title = f"Pattern {owner}.{method.__name__}"
    recorder = Recorder(Graph(None), "pattern")
    compiler = _Compiler()
    try:
        values = {}
        for name, declared in inspect.signature(method, eval_str=True).parameters.items():
            if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
                raise TypeError(f"its parameter {name} must be an ordinary named one")
            kinds = _kinds(declared.annotation)
            values[name] = recorder.placeholder(
                name, kind=next((k for k in kinds or () if k != "none"), "any")
            )
            compiler.patterns[values[name].node] = Parameter(name, kinds and frozenset(kinds))  # type: ignore[arg-type]
        function = _with_recorded_math(method, recorder)
        with recorder.active():
            results = [recorder.unwrap(result) for result in leaves(function(**values))]
    except Exception as error:
        raise ConfigError(f"{title} cannot be traced: {first_line(error)}") from error
    if not results or not all(isinstance(result, fx.Node) and effects.is_call(result) for result in results):
        raise ConfigError(f"{title} must return the result of an op on its parameters, or a tuple of them")
    outputs = [compiler.compile(result) for result in results]
    reached = {part for output in outputs for part in output.walk()}
    parameters = {name: compiler.patterns[value.node] for name, value in values.items()}
    captured = {
        name: compiler.compile(node)
        for node in recorder.graph.fx.nodes
        for name in node.meta.get("captured_as", ())
    }
    for name, part in (parameters | captured).items():
        if part not in reached:
            raise ConfigError(
                f"{title} cannot bind {name!r}: it is not an argument of any op that leads to the result"
            )
    return TracedPattern(method.__name__, outputs, parameters, captured, method)


def _is_computed(leaf: Any) -> bool:
    return (
        isinstance(leaf, fx.Node)
        and effects.is_call(leaf)
        and not effects.is_aten(leaf)
        and kind_of(leaf) not in ("tensor", "tensors", "any")
    )


class _Compiler:
    def __init__(self) -> None:
        self.patterns: dict[fx.Node, Pattern] = {}

    def compile(self, item: Any) -> Pattern:
        if isinstance(item, (tuple, list)) and (nodes := effects.nodes_in(item)):
            written = Items([self.compile(each) for each in item])
            return (
                Computed(partial(self.evaluate, item), written)
                if any("starred" in n.meta for n in nodes)
                else written
            )
        if not isinstance(item, fx.Node):
            return Literal(item)
        if item not in self.patterns:
            self.patterns[item] = self._compile_node(item)
        return self.patterns[item]

    def _compile_node(self, node: fx.Node) -> Pattern:
        if node.op == "get_attr":
            return Constant(node.meta["attribute"])
        name = op_name(node)
        expected = {argument: self.compile(item) for argument, item in arguments(node).items()}
        if _is_computed(node):
            return Computed(partial(self.evaluate, node), _Written(name, expected))
        if name == "to":
            return Cast(name, expected)
        if "any_rank" in node.meta:
            return Upsampling(name, expected)
        if passes_through(node):
            return Skippable(name, expected)
        binds_option = any(option.op == "placeholder" for option in effects.nodes_in(node.args[1:]))
        if (name in ops.RESHAPE or name in ops.TRANSPOSE) and not binds_option:
            return Rearrangement(name, expected, partial(self.apply, node))
        return Op(name, expected)

    def apply(self, node: fx.Node, state: State, operand: torch.Tensor) -> Any:
        assert state.graph.inference is not None and callable(node.target)
        options = self.evaluate(node.args[1:], state)
        return state.graph.inference.infer(node.target, (operand, *options), {}, {}, may_guard=False)[0]

    def evaluate(self, item: Any, state: State) -> Any:
        """What an expression of the pattern comes to on the bound values."""
        if isinstance(item, (tuple, list)):
            parts = [
                (self.evaluate(each, state), isinstance(each, fx.Node) and "starred" in each.meta)
                for each in item
            ]
            return tuple(each for part, starred in parts for each in (part if starred else [part]))
        if isinstance(item, slice):
            return slice(*self.evaluate((item.start, item.stop, item.step), state))
        if not isinstance(item, fx.Node):
            return item
        if not _is_computed(item):
            subject = state.bound.get(self.compile(item), item)
            val = subject.meta.get("val") if isinstance(subject, fx.Node) else subject
            if val is None and subject is not None:
                raise Undecidable(f"the pattern needs the type of `{subject.name}`, which is not known")
            return val
        args = self.evaluate(item.args, state)
        try:
            if item.op == "call_method":
                return getattr(args[0], str(item.target))(*args[1:])
            return item.target(*args)  # type: ignore[operator]
        except (LookupError, ArithmeticError, AttributeError, ValueError) as error:
            raise Undecidable(f"the pattern's `{item.name}` cannot be evaluated here: {error}") from error


class _Written(Op):
    """A size that the graph computes with nodes of its own. Where others read it too, it is left in place."""

    remembers = False

    def bind_arguments(self, node: fx.Node, state: State) -> Any:
        if len(node.users) > 1:
            state = State(
                state.graph, state.config, state.misses, state.bound, state.nodes[:-1], state.checks
            )
        return super().bind_arguments(node, state)
