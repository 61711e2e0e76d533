"""Compares each replacement with the nodes that it replaces, before it is spliced in."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.exporting import TRACING_LOCK
from fxfusion.capturing.inputs import UNKNOWN
from fxfusion.capturing.model import Captured
from fxfusion.diagnostics.build_time import MustNotRun, check_rewrite, outside_effect
from fxfusion.diagnostics.made_up import made_up
from fxfusion.diagnostics.program import Copier
from fxfusion.diagnostics.random_values import RandomValues
from fxfusion.diagnostics.real_values import RealValues, Unavailable, values_in_body
from fxfusion.diagnostics.reproducer import write_reproducer
from fxfusion.diagnostics.trial import NoReference, Trial, upstream_of
from fxfusion.errors import PassError
from fxfusion.ir import effects
from fxfusion.ir.desc import TensorDesc
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.pipeline.report import Report, is_users
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import Session
from fxfusion.shapes.symbols import example_value
from fxfusion.support.torch_internals import FakeTensor

DECLARE_IT = (
    "If the pass changes values on purpose, say so in its decorator: tolerance=0.01 allows that share of the "
    "largest value, steps=1 lets whole numbers be off by one, and tolerance=math.inf allows any change."
)


class Verifier:
    """An inspector for the ledger. Raises PassError for a replacement that computes something else."""

    alone = False  # whether collectives and the like are kept from running

    def __init__(self, captured: Captured, folder: Path | None = None) -> None:
        self._captured = captured
        self._folder = folder
        self._copier = Copier(captured.graph)
        self._random = RandomValues()
        self._values: dict[Graph, RealValues] = {}
        self._gradients = captured.graph.trains
        self._verified = 0
        self._unverified: Counter[tuple[str, str]] = Counter()

    def __call__(self, session: Session, rewrite: Rewrite) -> None:
        is_due = session.tolerance != math.inf and self.is_due(session, rewrite)
        if not is_due and rewrite.graph not in self._values:
            return
        inference = rewrite.graph.inference
        # The lock keeps out another thread's export, which patches nn.Module.
        with TRACING_LOCK, inference.symbols.unguarded() if inference else nullcontext():
            try:
                if is_due and (rewrite.pairs or rewrite.boundary.effects):
                    check_rewrite(rewrite)
                    if rewrite.condition and (sizes := rewrite.condition.other_sizes()) is not None:
                        self.examine_at(session, rewrite, sizes)
                    else:
                        self.examine(session, rewrite)
                self._verified += is_due
            except (NoReference, MustNotRun) as obstacle:
                self._unverified[session.report.name, str(obstacle)] += 1
            if rewrite.graph in self._values:
                self._values[rewrite.graph].expect(rewrite)

    def is_due(self, session: Session, rewrite: Rewrite) -> bool:
        return True

    def conclude(self, report: Report) -> None:
        """Warns of the rewrites that could not be compared."""
        if gaps := self.gaps():
            warnings.warn(" ".join(gaps), stacklevel=6)
        report.notes += [
            f"Verified {self._verified} of {self._verified + self._unverified.total()} rewrites.",
            *gaps,
        ]

    def gaps(self) -> list[str]:
        return [
            f"Could not verify {count} of the rewrites by {name}: {reason}."
            for (name, reason), count in self._unverified.items()
        ]

    def trial(self, session: Session, rewrite: Rewrite, upstream: Sequence[fx.Node] = ()) -> Trial:
        return Trial(rewrite, session.tolerance, upstream, session.steps, self.alone, self._gradients)

    def examine(self, session: Session, rewrite: Rewrite) -> None:
        trial = self.trial(session, rewrite)
        self.examine_random(session, rewrite, trial, self.examine_real(session, rewrite, trial))

    def examine_at(self, session: Session, rewrite: Rewrite, sizes: dict[Any, int]) -> None:
        """A rewrite for other sizes than the examples have gets made-up values."""
        if not sizes or why_no_values(self._captured) or outside_effect(rewrite.new_nodes):
            raise NoReference(f"it is for {rewrite.condition}, and no such example can be run")
        with rewrite.graph.inference.symbols.with_examples(sizes):  # type: ignore[union-attr]
            trial = self.trial(session, rewrite)
            self.examine_random(session, rewrite, trial, made_up(rewrite, trial), made_up)

    def examine_real(self, session: Session, rewrite: Rewrite, trial: Trial) -> list[Any]:
        """Gives the values."""
        real = self.real_values(rewrite, trial)
        if problem := trial.difference(real, self._random, real=True):
            raise self._failure(session, rewrite, trial, real, f"on the example values, {problem}")
        return real

    def examine_random(
        self,
        session: Session,
        rewrite: Rewrite,
        trial: Trial,
        real: Sequence[Any],
        values_for: Callable[[Rewrite, Trial], list[Any]] | None = None,
    ) -> None:
        if (found := self.search(trial, real, trial.scales(real))[0]) is None:
            return
        # Random values break whatever the nodes before the match guarantee, so those get to run as well.
        if upstream := upstream_of(rewrite):
            wider = self.trial(session, rewrite, upstream)
            real = (values_for or self.real_values)(rewrite, wider)
            if (found := self.search(wider, real, wider.scales(real))[0]) is None:
                return
            found = wider.lead_in(found[0]), found[1]
        raise self._failure(session, rewrite, trial, found[0], f"on random values, {found[1]}")

    def search(
        self, trial: Trial, real: Sequence[Any], scales: Iterable[float]
    ) -> tuple[tuple[list[Any], str] | None, bool]:
        """Random values on which the two sides differ, and whether any could be tried.

        Constants stay: the replacement may hold them.
        """
        tried = False
        for scale in scales:
            values = [
                value if "fixed" in node.meta else self._random.like(value, scale, node not in trial.indices)
                for node, value in zip(trial.inputs, real)
            ]
            if not trial.lead_in.nodes and all(drawn is value for drawn, value in zip(values, real)):
                break
            with suppress(NoReference):
                if problem := trial.difference(values, self._random, real=False):
                    return (values, problem), True
                tried = True
        return None, tried

    def real_values(self, rewrite: Rewrite, trial: Trial) -> list[Any]:
        known = self._values_in(rewrite.graph)
        nodes = [*trial.lead_in.nodes, *trial.old.nodes]
        readers = {source: node for node in reversed(nodes) for source in node.all_input_nodes}
        real = [known.read(node, readers.get(node, nodes[-1])) for node in trial.inputs]
        if failed := next((value for value in real if isinstance(value, Unavailable)), None):
            raise NoReference(failed.reason)
        return real

    def _values_in(self, graph: Graph) -> RealValues:
        if graph not in self._values:
            self._values[graph] = (
                RealValues(
                    graph, [example_value(item) for item in self._captured.examples], self._copier, self.alone
                )
                if graph.parent is None
                else values_in_body(graph, self._values_in(graph.parent), self._copier)
            )
        return self._values[graph]

    def _failure(
        self, session: Session, rewrite: Rewrite, trial: Trial, values: Sequence[Any], problem: str
    ) -> PassError | NoReference:
        old_draws, new_draws = _draws(trial.old.nodes), _draws(trial.new.nodes)
        if old_draws and new_draws and old_draws != new_draws:
            return NoReference("the replacement draws its random numbers in another way")
        return session.failure(
            f"verify failed {problem}. The error's .reproducer is a script that shows it."
            + f" {DECLARE_IT}" * is_users(session.report.name),
            rewrite.boundary.root,
            write_reproducer(trial, values, self._folder),
        )


def _draws(nodes: Iterable[fx.Node]) -> list[tuple[str, str]]:
    return [
        (op_name(node), str(getattr(node.meta.get("val"), "shape", None)))
        for node in nodes
        if effects.is_random(node)
    ]


def why_no_values(captured: Captured) -> str | None:
    inputs = {f"the input {leaf.label}": leaf.example for leaf in captured.leaves if leaf.is_input}
    weights = {f"the model's {name}": tensor for name, tensor in captured.state.items()}
    for label, item in (inputs | weights).items():
        if item is UNKNOWN:
            return "it needs example inputs"
        if isinstance(item, (TensorDesc, FakeTensor)) or (torch.is_tensor(item) and item.is_meta):
            kind = {TensorDesc: "a TensorDesc", FakeTensor: "a fake tensor"}.get(type(item), "a meta tensor")
            return f"{label} is {kind}, which holds no values"
    return None
