"""Dataflow patterns: expressions that say what to match, and compile to the matcher's pattern tree."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.functions import is_torch_code
from fxfusion.capturing.spellings import OPERATORS
from fxfusion.dataflow import conditions, tree
from fxfusion.dataflow.neighbourhood import matches_node
from fxfusion.errors import ConfigError
from fxfusion.ir.desc import TensorDesc
from fxfusion.ir.literals import leaves
from fxfusion.ir.op_names import op_type
from fxfusion.ir.ops import target_name
from fxfusion.ir.value import Value
from fxfusion.patterns.forms import Either
from fxfusion.patterns.search import CompiledPattern
from fxfusion.patterns.tree import Constant, Items, Literal, Pattern
from fxfusion.support.torch_internals import CustomOpDef, OpOverload, OpOverloadPacket


class DFPattern:
    """Made by ``wildcard``, ``is_op`` and the like. A pattern that is used twice must bind one node."""

    fixed_axes: tuple[int, ...] = ()  # those whose size `has_shape` asks for

    def __init__(self, compiled: Pattern, text: str, *parts: Any) -> None:
        self._tree = compiled
        self._text = text
        self._parts = [part for part in leaves(parts) if isinstance(part, DFPattern)]

    def __call__(self, *operands: Any, **keywords: Any) -> DFPattern:
        """A call with these first arguments, and these by name. ``pattern(None)`` takes any operands."""
        listed = None if len(operands) == 1 and operands[0] is None else [*map(_compile, operands)]
        call = tree.Call(self._tree, listed, {name: _compile(item) for name, item in keywords.items()})
        shown = [*map(_brief, operands), *(f"{name}={_brief(item)}" for name, item in keywords.items())]
        return DFPattern(call, f"{self}({', '.join(shown)})", self, operands, keywords)

    def __or__(self, other: DFPattern) -> DFPattern:
        other = checked(other, "Each side of |")
        text = f"({_brief(self)} | {_brief(other)})"
        return DFPattern(Either(self._tree, other._tree), text, self, other)

    def optional(self, option: Callable[[DFPattern], DFPattern]) -> DFPattern:
        """``option(self)`` where the graph has it, and otherwise this pattern alone."""
        if not callable(option):
            raise ConfigError(f"optional takes a function from a pattern to a pattern, not {option!r}")
        return checked(option(self), "What optional's function gives") | self

    def has_attr(self, attrs: Mapping[str, Any]) -> DFPattern:
        """Compares an op's arguments by their schema names, or a composite's attributes."""
        if not isinstance(attrs, Mapping):
            raise ConfigError(f"has_attr takes a dict such as {{'groups': 1}}, not {attrs!r}")
        return self._such("has_attr", dict(attrs), conditions.has_attrs)

    def has_dtype(self, dtype: torch.dtype | str) -> DFPattern:
        resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if not isinstance(resolved, torch.dtype):
            raise ConfigError(f"has_dtype takes a torch.dtype or its name, not {dtype!r}")
        return self._such("has_dtype", resolved, conditions.has_dtype)

    def has_shape(self, shape: Sequence[int | str | None]) -> DFPattern:
        """Strings are symbols, as in a TensorDesc. None stands for any size."""
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise ConfigError(f"has_shape takes a tuple of sizes, not {shape!r}")
        sizes = tuple(None if size is None else TensorDesc([size]).shape[0] for size in shape)
        shaped = self._such("has_shape", sizes, conditions.has_shape)
        shaped.fixed_axes = tuple(axis for axis, size in enumerate(sizes) if type(size) is int)
        return shaped

    def _such(self, name: str, wanted: Any, test: Callable[..., bool]) -> DFPattern:
        such = tree.Such(self._tree, f"{name.removeprefix('has_')} {wanted}", partial(test, wanted))
        return DFPattern(such, f"{self}.{name}({wanted})", self)

    def dominates(self, parent: DFPattern, path: DFPattern | None = None) -> DFPattern:
        return dominates(parent, wildcard() if path is None else path, self)

    def match(self, node: fx.Node | Value) -> bool:
        """True if the pattern matches with this node as its result."""
        return matches_node(self._tree, node)

    def partition(self, gm: fx.GraphModule, *args: Any, **options: Any) -> fx.GraphModule:
        """The same as ``partition(self, gm, ...)``."""
        from fxfusion.dataflow.partitioning import partition

        return partition(self, gm, *args, **options)

    def compile_pattern(self) -> CompiledPattern:
        """What PatternFusionPass searches with. Its parameters are the leaves, from left to right."""
        return self._compiled

    @cached_property
    def _compiled(self) -> CompiledPattern:
        if self._tree.root_ops() == [] or isinstance(self._tree, _Tuple):
            raise ConfigError(f"Only the result of a call can be replaced, and {self} matches none")
        parts: dict[DFPattern, Pattern] = {}
        pending = [self]
        while pending:
            if (part := pending.pop()) not in parts:
                parts[part] = part._tree
                pending += reversed(part._parts)
        bindable = set(self._tree.walk()) - {self._tree}
        inputs: dict[DFPattern, Pattern] = {
            part: node for part, node in parts.items() if isinstance(node, tree.Leaf) and node in bindable
        }
        return CompiledPattern(
            str(self), [tree.Rooted(self._tree)], inputs, {part: [node] for part, node in parts.items()}
        )

    def __add__(self, other: Any) -> DFPattern:
        return is_op("add")(self, other, alpha=1)

    def __radd__(self, other: Any) -> DFPattern:
        return is_op("add")(other, self, alpha=1)

    def __sub__(self, other: Any) -> DFPattern:
        return is_op("sub")(self, other, alpha=1)

    def __rsub__(self, other: Any) -> DFPattern:
        return is_op("sub")(other, self, alpha=1)

    def __mul__(self, other: Any) -> DFPattern:
        return is_op("mul")(self, other)

    def __rmul__(self, other: Any) -> DFPattern:
        return is_op("mul")(other, self)

    def __truediv__(self, other: Any) -> DFPattern:
        return is_op("div")(self, other, rounding_mode=None)

    def __rtruediv__(self, other: Any) -> DFPattern:
        # torch computes number / tensor through the reciprocal.
        return is_op("div")(other, self, rounding_mode=None) | is_op("reciprocal")(self) * other

    def __matmul__(self, other: Any) -> DFPattern:
        return is_op("matmul")(self, other)

    def __pow__(self, other: Any) -> DFPattern:
        return is_op("pow")(self, other)

    def __neg__(self) -> DFPattern:
        return is_op("neg")(self)

    def __repr__(self) -> str:
        return self._text


class _Tuple(Items):
    remembers = True

    def __str__(self) -> str:
        return f"a list of {len(self.items)}"


def checked(pattern: Any, role: str) -> DFPattern:
    if not isinstance(pattern, DFPattern):
        raise ConfigError(f"{role} must be a dataflow pattern, not {pattern!r}")
    return pattern


def _brief(item: Any) -> str:
    """Shared parts would make the full text grow exponentially."""
    text = "a tensor" if isinstance(item, torch.Tensor) else repr(item)
    return text if len(text) < 200 else "..."


def _compile(item: Any) -> Pattern:
    if isinstance(item, DFPattern):
        return item._tree
    if isinstance(item, torch.Tensor):
        return Constant(item)
    if isinstance(item, (tuple, list)) and any(isinstance(leaf, DFPattern) for leaf in leaves(item)):
        return Items([*map(_compile, item)])
    if callable(item) or isinstance(item, (fx.Node, Value)):
        raise ConfigError(f"An operand must be a dataflow pattern, a literal or a tensor, not {item!r}")
    return Literal(item)


def wildcard() -> DFPattern:
    """Any value or literal but None. Called with operands, it is any op or submodule."""
    return DFPattern(tree.Leaf("an operand", conditions.is_present), "wildcard()")


def is_constant() -> DFPattern:
    """A parameter, a buffer or a number, if nothing writes to it."""
    return DFPattern(tree.Leaf("a constant", conditions.is_constant, []), "is_constant()")


def is_input(name: str | None = None) -> DFPattern:
    """An input of the graph, or the one with this name."""
    leaf = tree.Leaf(
        f"the input {name}" if name else "an input", partial(conditions.is_input, name or None), []
    )
    return DFPattern(leaf, f"is_input({name!r})" if name else "is_input()")


_RELAY_NAMES = {"nn.dense": "linear", "nn.bias_add": "add"}


def is_op(op: str | Callable[..., Any]) -> DFPattern:
    """A call to an op in any spelling, or to a function of your own that the graph calls whole."""
    if isinstance(op, str):
        op = _RELAY_NAMES.get(op, op).removeprefix("nn.")
    elif not callable(op) or isinstance(op, (type, torch.nn.Module, DFPattern)):
        raise ConfigError(f"is_op takes an op's name, such as 'conv2d', or a function, not {op!r}")
    elif op in OPERATORS:
        op = OPERATORS[op]
    elif not (
        isinstance(op, (OpOverload, OpOverloadPacket, CustomOpDef))
        or is_torch_code(op)
        or op is operator.getitem
    ):
        name = target_name(op)
        return DFPattern(tree.AnyCall(name, lambda node: node.target is op), f"is_op({name})")
    kind = op_type(op)
    return DFPattern(tree.AnyCall(kind.name, kind.accepts), f"is_op({kind.spelling!r})")


def is_tuple(fields: Sequence[Any] | None = None) -> DFPattern:
    """A list argument, or the graph's tuple of outputs, with these items. None allows any."""
    if fields is None:
        leaf = tree.Leaf("a list", lambda state, subject: isinstance(subject, (tuple, list)), [])
        return DFPattern(leaf, "is_tuple(None)")
    if not isinstance(fields, (tuple, list)):
        raise ConfigError(f"is_tuple takes a list of patterns, or None, not {fields!r}")
    text = f"is_tuple([{', '.join(map(_brief, fields))}])"
    return DFPattern(_Tuple([*map(_compile, fields)]), text, fields)


def is_tuple_get_item(whole: DFPattern, index: int | None = None) -> DFPattern:
    """One result of a call that has several: the one at ``index``, or any."""
    whole = checked(whole, "The first argument of is_tuple_get_item")
    return is_op("getitem")(whole) if index is None else is_op("getitem")(whole, index)


def dominates(parent: DFPattern, path: DFPattern, child: DFPattern) -> DFPattern:
    """``child``, if its operands come from one ``parent`` through ``path`` nodes, and nothing else does."""
    parts = [checked(part, "Each argument of dominates") for part in (parent, path, child)]
    text = f"dominates({', '.join(map(_brief, parts))})"
    return DFPattern(tree.Dominates(*(part._tree for part in parts)), text, parts)
