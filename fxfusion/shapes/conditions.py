"""Conditions on dynamic sizes: finding those under which a function says yes, and working under them."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from fxfusion.errors import Refused
from fxfusion.ir.desc import follows
from fxfusion.support.torch_internals import NewGuardError, assumed_facts, decided_by, proves

MAX_BRANCHES = 32  # of one function, each of which costs a call of it
_SIZES_TRIED = 4096


@dataclass(frozen=True)
class Condition:
    """It holds if all the facts of one of its cases do."""

    inference: Any
    cases: Sequence[Sequence[sympy.Basic]]

    @property
    def expression(self) -> sympy.Basic:
        return sympy.Or(*(sympy.And(*facts) for facts in self.cases))

    def __str__(self) -> str:
        return self.inference.symbols.named(str(self.expression))  # type: ignore[no-any-return]

    def as_argument(self) -> torch.SymBool:
        env = self.inference.symbols.env
        return torch.SymBool(SymNode(self.expression, env, bool, self._holds(env.backed_var_to_val)))

    def _holds(self, sizes: Any) -> bool:
        return self.expression.xreplace(sizes) is sympy.true

    @contextmanager
    def assumed(self) -> Iterator[None]:
        """Inside, what all its cases have in common is known. What is inferred there is forgotten afterwards."""
        inference, env = self.inference, self.inference.symbols.env
        facts = [fact for fact in self.cases[0] if all(fact in case for case in self.cases)]
        known, inference.results = inference.results, ChainMap({}, inference.results)
        try:
            with assumed_facts(env, facts), decided_by(env, lambda question: _implied(env, question)):
                yield
        finally:
            inference.results = known

    def other_sizes(self) -> dict[sympy.Symbol, int] | None:
        """None if it holds for the examples. Otherwise sizes near its limits for which it does, or none."""
        symbols = self.inference.symbols
        if self._holds(examples := symbols.examples):
            return None
        limits = {abs(int(number)) for number in self.expression.atoms(sympy.Integer)}
        free = sorted(self.expression.free_symbols, key=str)
        near = sorted(
            {
                size
                for limit in (*limits, 2, 8)
                for size in (limit - 1, limit, limit + 1, 2 * limit)
                if size > 1
            }
        )
        for sizes in itertools.islice(itertools.product(near, repeat=len(free)), _SIZES_TRIED):
            if self._holds(values := examples | dict(zip(free, sizes))) and symbols.allows(values):
                return values  # type: ignore[no-any-return]
        return {}


def _implied(env: Any, question: sympy.Basic) -> bool | None:
    claims = {True: question, False: sympy.Not(question)}
    return next((x for x, claim in claims.items() if proves(env, claim) or follows(env, claim)), None)


def where_true(inference: Any, ask: Callable[[], Any]) -> tuple[Any, Condition | None]:
    """Calls ``ask`` for each way in which its branches on sizes can go.

    Gives an answer, which is true if any is, and the condition for that, which is None if it always is.
    """
    if inference is None or not inference.is_dynamic:
        return _settled(ask()), None
    env, pending = inference.symbols.env, [[]]  # type: ignore[var-annotated]
    answers: list[tuple[list[sympy.Basic], Any]] = []
    while pending:
        if len(answers) == MAX_BRANCHES:
            raise Refused(f"it depends on dynamic sizes in more than {MAX_BRANCHES} ways")
        facts = pending.pop()

        def decide(question: sympy.Basic, facts: list[sympy.Basic] = facts) -> bool:
            if not question.free_symbols <= env.backed_var_to_val.keys():
                raise NewGuardError(question)
            if question not in facts and sympy.Not(question) not in facts:
                pending.append([*facts, sympy.Not(question)])
                facts.append(question)
            return question in facts

        with decided_by(env, decide):
            answers.append((facts, _settled(ask())))
    cases = [facts for facts, answer in answers if answer]
    answer = next((answer for _, answer in answers if answer), answers[0][1])
    return answer, Condition(inference, cases) if 0 < len(cases) < len(answers) else None


def _settled(answer: Any) -> Any:
    return bool(answer) if isinstance(answer, torch.SymBool) else answer
