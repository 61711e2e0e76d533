"""Compiles the graph that a traced pattern recorded to a pattern tree."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import fx

from fxfusion.capturing.binding import kind_of
from fxfusion.errors import InferShapeError
from fxfusion.ir import effects, versions
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.traits import ops
from fxfusion.patterns import language
from fxfusion.patterns.effects import Copy, Updated
from fxfusion.patterns.equivalents import Cast, Rearrangement, Skippable, Upsampling
from fxfusion.patterns.factories import Factory, Made, is_factory
from fxfusion.patterns.forms import Chain, Conditional, Either, Link, OpenCall, Outliving, Same
from fxfusion.patterns.outline import passes_through
from fxfusion.patterns.pieces import PieceOfSplit, Slice
from fxfusion.patterns.respellings import Respelt, other_spellings
from fxfusion.patterns.search import Undecidable
from fxfusion.patterns.state import State
from fxfusion.patterns.tree import Computed, Constant, Items, Literal, Op, Pattern
from fxfusion.support.torch_internals import OpOverload


def is_computed(leaf: Any) -> bool:
    """True for a size, a dtype or the like that the pattern works out in Python."""
    return (
        isinstance(leaf, fx.Node)
        and effects.is_call(leaf)
        and not isinstance(leaf.target, OpOverload)
        and "form" not in leaf.meta
        and kind_of(leaf) not in ("tensor", "tensors", "any")
    )


def _binds_option(node: fx.Node) -> bool:
    return any(not is_computed(option) for option in effects.nodes_in(node.args[1:]))


def _is_plain_reshape(node: Any) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and op_name(node) in ops.RESHAPE and not _binds_option(node)


class Compiler:
    """With ``respells``, a call also matches what other ops make of it."""

    def __init__(self, respells: bool) -> None:
        self.respells = respells
        self.patterns: dict[fx.Node, Pattern] = {}

    def compile(self, item: Any) -> Pattern:
        if isinstance(item, (tuple, list)) and (nodes := effects.nodes_in(item)):
            written = Items([self.compile(each) for each in item])
            starred = any("starred" in node.meta for node in nodes)
            return Computed(partial(self.evaluate, item), written) if starred else written
        if not isinstance(item, fx.Node):
            return Literal(item)
        if item not in self.patterns:
            self.patterns[item] = self._compile_node(item)
        return self.patterns[item]

    def _compile_node(self, node: fx.Node) -> Pattern:
        if node.op == "get_attr":
            return Constant(node.meta["attribute"])
        if "form" in node.meta:
            return self._compile_form(node)
        if versions.is_update(node):
            whole, cause = node.all_input_nodes
            is_part = versions.is_update(cause) or (
                versions.is_in_place(cause) and cause.args[0] is not whole
            )
            view = self.compile(versions.oldest(cause)) if is_part else None
            return Updated(self.compile(whole), self.compile(cause), view)
        name, given = op_name(node), arguments(node)
        expected = {argument: self.compile(item) for argument, item in given.items()}
        if is_computed(node):
            return Computed(partial(self.evaluate, node), _Written(name, expected))
        call = self._compile_call(node, name, expected)
        if self._is_made(node):
            return Made(call, partial(self._make, node))
        # A hook may read the arguments of a value that has a name.
        if (
            not self.respells
            or "in_place" in node.meta
            or any(user.target is language.capture for user in node.users)
        ):
            return call
        others = [*other_spellings(node, self.compile), *self._as_one_reshape(node)]
        return Respelt(call, others) if others else call

    def _as_one_reshape(self, node: fx.Node) -> Iterator[Pattern]:
        steps = [node]
        while _is_plain_reshape(steps[0]) and _is_plain_reshape(source := steps[0].args[0]):
            if len(source.users) > 1 or "returned" in source.meta:
                break
            steps.insert(0, source)
            operand = {"input": self.compile(source.args[0])}
            yield Rearrangement("reshape", operand, partial(self._apply_all, [*steps]))

    def _apply_all(self, steps: list[fx.Node], state: State, operand: torch.Tensor) -> Any:
        for step in steps:
            operand = self._apply(step, state, operand)
        return operand

    def _compile_call(self, node: fx.Node, name: str, expected: dict[str, Pattern]) -> Pattern:
        if name == "to":
            return Cast(name, expected)
        if name == "copy" and "in_place" in node.meta:
            return Copy(name, expected)
        if is_factory(expected):
            return Factory(name, expected)
        if name == "slice":
            return Slice(name, expected)
        if "any_rank" in node.meta:
            return Upsampling(name, expected)
        if passes_through(node):
            return Skippable(name, expected)
        if (name in ops.RESHAPE or name in ops.TRANSPOSE) and not _binds_option(node):
            return Rearrangement(name, expected, partial(self._apply, node), takes_several=self.respells)
        if node.target is operator.getitem and type(index := node.args[1]) is int:
            cut = node.all_input_nodes[0]
            if op_name(cut) in ops.SPLIT and isinstance(expected["input"], Op) and not _binds_option(cut):
                return PieceOfSplit(expected, index, partial(self._cut, cut))
        return Op(name, expected)

    def _compile_form(self, node: fx.Node) -> Pattern:
        word, form = node.target, node.meta["form"]
        parts = [self.compile(item) for item in node.args]
        if word is language.call:
            return OpenCall(
                form[0], form[1], parts, {name: self.compile(item) for name, item in node.kwargs.items()}
            )
        if word is language.one_of:
            return Either(*parts)
        if word is language.only_if:
            return Conditional(parts[0], form)
        if word is language.may_outlive:
            return Outliving(parts[0])
        if word is language.capture:
            # Where the value has other uses, the name holds only for this one, which may be in an arm.
            return Same(parts[0]) if node.users and len(node.all_input_nodes[0].users) > 1 else parts[0]
        if not parts:
            return Link()
        start, link, step = parts
        assert isinstance(link, Link)
        own, at_least, at_most = form
        return Chain(
            start, link, step, {self.compile(each) for each in own} - self._older(own), at_least, at_most
        )

    def _older(self, own: list[fx.Node]) -> set[Pattern]:
        """A capture in a chain's step may stand for a part from outside the step."""
        return {self.compile(source) for node in own for source in node.all_input_nodes if source not in own}

    def _is_made(self, node: fx.Node) -> bool:
        tensors = [each for each in node.all_input_nodes if kind_of(each) in ("tensor", "tensors", "any")]
        repeatable = effects.is_aten(node) and effects.is_pure(node) and "empty" not in op_name(node)
        return repeatable and all(isinstance(self.compile(each), Made) for each in tensors)

    def _make(self, node: fx.Node, state: State, real: bool) -> torch.Tensor:
        def argument(leaf: Any) -> Any:
            made = isinstance(leaf, fx.Node) and isinstance(self.compile(leaf), Made)
            return self._make(leaf, state, real) if made else self.evaluate(leaf, state)

        args = tuple(self.evaluate(x, state) if _has_star(x) else map_leaves(x, argument) for x in node.args)
        kwargs = map_leaves(dict(node.kwargs), argument)
        if any(isinstance(leaf, SYMBOLIC) for leaf in leaves((args, kwargs))):
            raise Undecidable(f"the pattern's `{node.name}` has a dynamic size here, and so is no constant")
        if real:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        assert state.graph.inference is not None
        try:
            return state.graph.inference.infer(node.target, args, kwargs, {}, may_guard=False)[0]
        except InferShapeError as error:
            raise Undecidable(f"the pattern's `{node.name}` cannot be evaluated here: {error}") from error

    def _apply(self, node: fx.Node, state: State, operand: torch.Tensor) -> Any:
        assert state.graph.inference is not None
        options = self.evaluate(node.args[1:], state)
        return state.graph.inference.infer(node.target, (operand, *options), {}, {}, may_guard=False)[0]

    def _cut(self, node: fx.Node, state: State, whole: torch.Tensor) -> tuple[int, Any]:
        return self.evaluate(arguments(node)["dim"], state), self._apply(node, state, whole)

    def evaluate(self, item: Any, state: State) -> Any:
        """What an expression of the pattern comes to on the bound values."""
        if isinstance(item, (tuple, list)):
            parts = [(self.evaluate(each, state), _is_starred(each)) for each in item]
            return tuple(each for part, starred in parts for each in (part if starred else [part]))
        if isinstance(item, slice):
            return slice(*self.evaluate((item.start, item.stop, item.step), state))
        if not isinstance(item, fx.Node):
            return item
        if not is_computed(item):
            subject = state.bound.get(self.compile(item), item)
            if subject is item and item.target is language.capture:
                return self.evaluate(item.args[0], state)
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


def _is_starred(item: Any) -> bool:
    return isinstance(item, fx.Node) and "starred" in item.meta


def _has_star(item: Any) -> bool:
    return any(map(_is_starred, leaves(item)))


class _Written(Op):
    """A size that the graph computes with nodes of its own. Where others read it too, it is left in place."""

    remembers = False

    def bind_arguments(self, node: fx.Node, state: State, ignored: Sequence[str] = ()) -> Iterator[State]:
        return super().bind_arguments(
            node, replace(state, nodes=state.nodes[:-1]) if len(node.users) > 1 else state
        )
