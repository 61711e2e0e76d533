"""Finds the sizes of 1 and 0 for which a trace holds, from what the model's own code asked about sizes.

Export takes every dynamic size for 2 or more, so it answers ``n == 1`` with False and leaves no guard. Where a size
of 1 would change such an answer, the model is replayed with the changed answers.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from fxfusion.capturing.replays import Diverged
from fxfusion.capturing.transcript import Call, Transcript, is_asked_by_the_model
from fxfusion.ir.literals import leaves
from fxfusion.support.patching import Patches
from fxfusion.support.reach import names_in
from fxfusion.support.torch_internals import DisableTorchFunction

Sizes = Mapping[sympy.Symbol, int]
_MAX_SYMBOLS = 4  # each set of them is replayed
_RANK = frozenset({"dim", "ndim", "shape", "size"})


@dataclass
class SmallSizes:
    """In export's symbols."""

    not_one: set[sympy.Symbol] = field(default_factory=set)
    not_zero: set[sympy.Symbol] = field(default_factory=set)
    guards: list[sympy.Basic] = field(default_factory=list)  # these hold for all larger sizes
    shapes_read: set[tuple[Any, ...]] = field(default_factory=set)


def shape_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in tensor.shape)


_EVALUATE = ShapeEnv.evaluate_sym_node  # each bool(), int() and float() of a dynamic size goes through it
_answerer: ContextVar[Callable[..., Any]] = ContextVar("answerer", default=_EVALUATE)
_QUESTIONS_HEARD = Patches(
    {(ShapeEnv, "evaluate_sym_node"): lambda *args, **kwargs: _answerer.get()(*args, **kwargs)}
)


class SizeReads:
    def __init__(self, inputs: list[Any], transcript: Transcript) -> None:
        with DisableTorchFunction():
            sizes = leaves([list(x.shape) if torch.is_tensor(x) else x for x in inputs])
        self._sizes: list[Any] = [size for size in sizes if isinstance(size, torch.SymInt)]
        self._env: Any = self._sizes[0].node.shape_env if self._sizes else None
        self.are_dynamic = bool(self._sizes)
        self._transcript = transcript
        self._asks_in_a_branch = False
        self._answers: dict[sympy.Basic, Any] = {}

    @contextmanager
    def _answering(self, evaluate: Callable[..., Any]) -> Iterator[None]:
        token = _answerer.set(evaluate)
        try:
            with _QUESTIONS_HEARD if self._env is not None else nullcontext():
                yield
        finally:
            _answerer.reset(token)

    def recording(self) -> AbstractContextManager[None]:
        def evaluate(env: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
            is_models = not self._transcript.is_inside_torch and is_asked_by_the_model(sys._getframe(2))
            asked, answer = node.expr, _EVALUATE(env, node, *args, **kwargs)
            if is_models and env is self._env:
                self._answers[asked] = sympy.sympify(answer)
            elif is_models:  # the branch of a torch.cond, in symbols that cannot be traced back to ours
                self._asks_in_a_branch |= bool(asked.free_symbols)
            return answer

        return self._answering(evaluate)

    def replaying(self, sizes: Sizes) -> AbstractContextManager[None]:
        """A question that the trace did not ask, and that has no sure answer, ends the replay."""
        answers = {asked.xreplace(sizes): answer for asked, answer in self._current_answers().items()}

        def evaluate(env: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_asked_by_the_model(sys._getframe(2)):
                with env.suppress_guards():
                    return _EVALUATE(env, node, *args, **kwargs)
            if (asked := node.expr.xreplace(sizes)) in answers:
                answer = self._value(asked, sizes)
                return answers[asked] if answer is None else answer
            if (answer := self._value(asked, sizes, surely=True)) is None:
                raise Diverged
            return answer

        return self._answering(evaluate)

    def learn(self, replay: Callable[[AbstractContextManager[None]], Diverged | None]) -> bool:
        """Adds the questions of a replay at the example's sizes, if it takes the traced path."""
        heard: dict[sympy.Basic, Any] = {}

        def evaluate(env: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_asked_by_the_model(sys._getframe(2)):
                with env.suppress_guards():
                    return _EVALUATE(env, node, *args, **kwargs)
            if node.hint is None:
                raise Diverged
            return heard.setdefault(node.expr, sympy.sympify(node.hint))

        if replay(self._answering(evaluate)):
            return False
        self._answers |= heard
        return True

    def _current_answers(self) -> dict[sympy.Basic, Any]:
        """Sizes that were apart when the model asked may have turned out equal."""
        return {self._env.replace(asked): answer for asked, answer in self._answers.items()}

    def _value(self, asked: sympy.Basic, sizes: Sizes, surely: bool = False) -> Any:
        """Its one value while the other sizes stay in their ranges, or None. ``surely``, these may be 1 as well."""
        try:
            rest = sympy.sympify(asked.xreplace(sizes))
        except ZeroDivisionError:
            return None
        if not rest.free_symbols:
            return rest
        ranges = {symbol: self._env.var_to_range[symbol] for symbol in rest.free_symbols}
        if surely:
            ranges = {s: ValueRanges(1, r.upper) if r.lower == 2 else r for s, r in ranges.items()}
        bounds = bound_sympy(rest, ranges)
        return bounds.lower if bounds.is_singleton() else None

    def small_sizes(self, holds_at: Callable[[Sizes], bool], clamps: bool, reads_layout: bool) -> SmallSizes:
        """``clamps`` says that the trace has a min or max of sizes, which export simplifies for sizes above 0."""
        if self._env is None:
            return SmallSizes()
        symbols = {s for s in free_symbols(self._sizes) if self._env.var_to_range[s].lower <= 2}
        answers = self._current_answers()
        with DisableTorchFunction():
            found = SmallSizes(shapes_read={shape_of(x) for x, _ in self._transcript.shapes_read})
            # An axis of 1 has any stride, so a transposed tensor may be contiguous.
            found.not_one = (
                set(symbols) if reads_layout or self._asks_in_a_branch else _with_rank_read(self._transcript)
            )
        # sympy has already made True of ``n > 0``.
        found.not_zero = (
            set(symbols) if clamps or any(not asked.free_symbols for asked in self._answers) else set()
        )
        assumed = {}  # the answers that only the assumption has given, each with the sizes that change it
        for asked, answer in answers.items():
            own = sorted(asked.free_symbols & symbols, key=str)
            found.not_zero |= {s for s in own if self._value(asked, {s: 0}, surely=True) != answer}
            values = [(sizes, self._value(asked, sizes)) for sizes in ({}, *_ones(own))]
            if any(value is None for _, value in values):
                found.guards.append(_as_guard(asked, answer))
            elif changed := [sizes for sizes, value in values if value != answer]:
                assumed[asked] = changed
        doubtful = sorted(
            _tied({s for asked in assumed for s in asked.free_symbols}, found.guards) & symbols, key=str
        )
        if len(doubtful) > _MAX_SYMBOLS:
            found.guards += [_as_guard(asked, answers[asked]) for asked in assumed]
            return found
        for sizes in _ones(doubtful):
            changes = [
                asked for asked, at in assumed.items() if any(each.keys() <= sizes.keys() for each in at)
            ]
            is_refused = any(self._value(guard, sizes) is sympy.false for guard in found.guards)
            if not changes or is_refused or not found.not_one.isdisjoint(sizes) or holds_at(sizes):
                continue
            if len(sizes) == 1:
                found.not_one.update(sizes)
            else:
                found.guards += [_as_guard(asked, answers[asked]) for asked in changes]
        return found


def _tied(symbols: set[sympy.Symbol], guards: list[sympy.Basic]) -> set[sympy.Symbol]:
    """With those that a guard may force to be 1 along with them, as a mask's length is with the text's."""
    more = symbols.union(*(guard.free_symbols for guard in guards if guard.free_symbols & symbols))
    return symbols if more == symbols else _tied(more, guards)


def _ones(symbols: list[sympy.Symbol]) -> list[Sizes]:
    """Each way to make some of them 1, the smallest first."""
    chosen = (itertools.combinations(symbols, count) for count in range(1, len(symbols) + 1))
    return [dict.fromkeys(each, sympy.S.One) for each in itertools.chain.from_iterable(chosen)]  # type: ignore[arg-type]


def _as_guard(asked: Any, answer: Any) -> sympy.Basic:
    if isinstance(answer, sympy.logic.boolalg.BooleanAtom):
        return asked if answer else sympy.Not(asked)
    return sympy.Eq(asked, answer)


def _with_rank_read(transcript: Transcript) -> set[sympy.Symbol]:
    """The symbols at whose 1 a squeeze drops an axis, where Python goes on to count the axes."""
    squeezed: dict[int, set[sympy.Symbol]] = {}
    found: set[sympy.Symbol] = set()
    for call in transcript.calls:
        symbols = {s for operand in leaves(call.operands) for s in squeezed.get(id(operand), ())}
        found |= symbols if symbols and _counts_axes(call) else set()
        if call.name.startswith("squeeze"):
            x, *rest = leaves(call.operands)
            axes = [axis for axis in rest if type(axis) is int and -x.ndim <= axis < x.ndim]
            # After an earlier squeeze, any axis may have moved there.
            symbols |= set(
                free_symbols([x.shape[axis] for axis in (axes if rest and not symbols else range(x.ndim))])
            )
        squeezed |= {id(x): symbols for x in leaves(call.result) if symbols and torch.is_tensor(x)}
    return found.union(*(squeezed.get(id(x), ()) for x, name in transcript.shapes_read if name != "numel"))


def _counts_axes(call: Call) -> bool:
    """Whether torch turns the call into other ops for another rank."""
    if call.name in ("__getitem__", "__setitem__"):
        return any(item is Ellipsis for item in leaves(call.operands))
    if call.name.endswith("softmax") and call.operands[1].get("dim") is not None:
        return False
    code = getattr(call.func, "__code__", None)
    return code is not None and not _RANK.isdisjoint(names_in(code)[1])
