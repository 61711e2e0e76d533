"""Builds a model with fewer and fewer of its lossy rewrites, until the measured error is within the budget."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fxfusion.budget import inputs, notes
from fxfusion.budget.calibration import Calibration, layer_key
from fxfusion.budget.error import Measure, Squares, error_of
from fxfusion.budget.ranking import Candidate, rank
from fxfusion.budget.replay import Replay, Run, for_real
from fxfusion.capturing.model import Captured
from fxfusion.diagnostics.other_inputs import as_call
from fxfusion.diagnostics.program import Program
from fxfusion.errors import ConfigError, Refused
from fxfusion.ir.literals import leaves
from fxfusion.pipeline.registry import PassInfo
from fxfusion.pipeline.target import Built
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import Session
from fxfusion.shapes.symbols import example_value
from fxfusion.support.comparison import difference
from fxfusion.support.torch_internals import pytree

DEFAULT_MAX_ERROR, DEFAULT_MAX_ERROR_OF_INT4 = 0.05, 0.25
AIM, NEAR_ENOUGH = 0.93, 0.8  # shares of the budget
MAX_REFINEMENTS = 3  # builds after the first; more follow only while none has been within the budget


def default_max_error(precision: str | None) -> float:
    return DEFAULT_MAX_ERROR_OF_INT4 if precision == "int4" else DEFAULT_MAX_ERROR


class Attempt(NamedTuple):
    built: Built
    squares: list[list[Squares]]  # for each input

    @property
    def error(self) -> float:
        return error_of(self.squares)


@dataclass
class Settings:
    precision: str | None
    calibration: Sequence[Any] | None
    max_error: float
    # For accelerate, which passes on calls that a graph may not take, and has a clock of its own.
    described: str | None = None
    skips_misfits: bool = False
    shows_progress: bool = True
    of_scores: bool = False


class Budget:
    """An inspector for the ledger of each build."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.calibration = settings, Calibration(settings.max_error)
        self._candidates: dict[Hashable, Candidate] = {}
        self._refusals: dict[Hashable, str] = {}
        self._left_out: set[Candidate] = set()
        self._lossy: dict[str, str] = {}  # what the report calls the precision of each lossy pass
        self._measure = Measure()
        self._progress: Any = None

    def begin(self, captured: Captured, passes: Sequence[PassInfo]) -> None:
        settings, lossy = self.settings, [info for info in passes if info.is_lossy]
        self._lossy = {info.name: getattr(info.cls, "precision", info.name) for info in lossy}
        self._measure = Measure(max((info.steps for info in lossy), default=0), settings.of_scores)
        if not captured.graph.frozen:
            raise ConfigError("An error budget needs frozen weights. Call model.eval(), or pass freeze=True.")
        given = inputs.flat_inputs(captured, settings.calibration, settings.skips_misfits)
        self._flat = given or [inputs.flat_examples(captured)]
        if not settings.skips_misfits:  # accelerate goes on to check later calls
            inputs.check_not_blank(self._flat)
        self._source = (given and settings.described) or notes.source(len(given))
        taken = [[x for x, leaf in zip(flat, captured.leaves) if leaf.is_input] for flat in self._flat]
        self.calibration.begin(captured.graph, taken)

    def __call__(self, session: Session, rewrite: Rewrite) -> None:
        self.calibration.follow(session)
        if session.report.name not in self._lossy:
            return
        key = session.report.name, layer_key(rewrite.boundary.root)
        if key in self._refusals:
            raise Refused(self._refusals[key])
        if key not in self._candidates:
            try:
                self._candidates[key] = self._candidate(session, rewrite)
            except Refused as refusal:
                self._refusals[key] = str(refusal)
                raise
            self._tick("calibrating")
        if self._candidates[key] in self._left_out:
            raise Refused(notes.left_out(self._candidates[key].error, self.settings.max_error))

    def _candidate(self, session: Session, rewrite: Rewrite) -> Candidate:
        olds, news = [old for old, _ in rewrite.pairs], [new for _, new in rewrite.pairs]
        replay, nodes = self.calibration.locate([*rewrite.inputs.values(), *olds])
        count = len(rewrite.inputs)
        compute = Program(rewrite.body, rewrite.inputs, rewrite.new_nodes, news, example_sizes=False)
        if not session.builtin:  # its author has said how much one rewrite may lose
            with for_real():
                for values in self.calibration.values_in(nodes):
                    if problem := difference(
                        values[count:], compute(values[:count]), session.tolerance, session.steps
                    ):
                        raise Refused(f"it is over its tolerance on the calibration inputs: {problem}")
        vals = filter(torch.is_tensor, leaves([node.meta.get("val") for node in rewrite.boundary.members]))
        size = sum(example_value(val.numel()) or 0 for val in vals)
        layer = layer_key(rewrite.boundary.root)
        saving, unit = self.calibration.savings.get(layer, (size, layer))
        return Candidate(replay, nodes[:count], nodes[count:], compute, max(saving, 1), unit)

    def _tick(self, doing: str) -> None:
        if self._progress is not None:
            self._progress.set_description_str(doing, refresh=False)
            self._progress.update()

    def hold(self, build: Callable[[], Built]) -> Built:
        """The build that saves most, of those that were measured within the budget."""
        with tqdm(
            desc="calibrating", unit=" steps", delay=1, leave=False, disable=not self.settings.shows_progress
        ) as bar:
            self._progress, built = bar, build()
            error = 0.0
            if self._candidates:
                assert self.calibration.exact is not None
                self._expected = [
                    self._exact_outputs(self.calibration.exact, x) for x in self.calibration.inputs
                ]
                best = self._measured(built)
                # Where a rewrite is left out, another pass may offer a milder one. Those are searched next.
                while best.error > self.settings.max_error and (
                    taken := [each for each in self._candidates.values() if each not in self._left_out]
                ):
                    best = self._search(best, taken, build)
                built, error = best.built, best.error
        notes.write(built, self.settings, self._source, error, self._lossy, bool(self._candidates))
        return built

    def _exact_outputs(self, replay: Replay, given: Sequence[Any]) -> list[Any]:
        self._tick("measuring the error")
        with for_real(self.calibration.may_draw):
            return Run(replay, given).outputs()

    def _measured(self, built: Built) -> Attempt:
        squares = []
        for flat, expected in zip(self._flat, self._expected):
            module: Any = built.module
            if built.captured.graph.written:
                module, flat = copy.deepcopy(module), pytree.tree_map_only(torch.Tensor, torch.clone, flat)
            args, kwargs = as_call(module.interface, flat)
            with for_real():
                squares.append(self._measure(expected, module(*args, **kwargs)))
            self._tick("measuring the error")
        return Attempt(built, squares)

    def _search(self, attempt: Attempt, offers: list[Candidate], build: Callable[[], Built]) -> Attempt:
        """Squared errors are taken to add up. Each measurement corrects the factor between that sum and the truth.

        If the result is over the budget, it has none of the offers.
        """
        limit, chosen = self.settings.max_error, set(offers)
        rank(
            offers,
            self.calibration.inputs,
            attempt.squares,
            self._measure,
            lambda: self._tick("trying each layer"),
        )
        tried, best, best_saving, too_much = [chosen], None, -1.0, math.inf
        while best is None or (len(tried) <= MAX_REFINEMENTS and best.error < NEAR_ENOUGH * limit):
            predicted = sum(each.error**2 for each in chosen if each.error < math.inf)
            too_much = too_much if attempt.error <= limit else predicted
            aim = AIM * limit / 2 ** max(0, len(tried) - MAX_REFINEMENTS)
            allowance = (
                predicted * (aim / attempt.error) ** 2 if 0 < attempt.error < math.inf else predicted / 2
            )
            chosen = _within(offers, allowance if allowance < too_much else (predicted + too_much) / 2)
            if chosen in tried:
                if best is not None:
                    break
                chosen = set()
            self._left_out = self._left_out.union(offers) - chosen
            tried.append(chosen)
            attempt = self._measured(build())
            saving = sum(each.saving for each in chosen)
            if (attempt.error <= limit or not chosen) and saving > best_saving:
                best, best_saving = attempt, saving
        return best


def _within(offers: Sequence[Candidate], allowance: float) -> set[Candidate]:
    """Those that lose least for the time that they save."""
    units: dict[Hashable, list[Candidate]] = defaultdict(list)
    for each in offers:
        units[each.unit].append(each)
    losses = {unit: sum(each.error**2 for each in members) for unit, members in units.items()}
    chosen: set[Candidate] = set()
    for unit in sorted(units, key=lambda unit: losses[unit] / sum(each.saving for each in units[unit])):
        if losses[unit] <= allowance:
            chosen.update(units[unit])
            allowance -= losses[unit]
    return chosen
