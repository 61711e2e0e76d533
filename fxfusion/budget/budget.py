"""Builds a model with fewer and fewer of its lossy rewrites, until the measured error is within the budget."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from tqdm import tqdm

from fxfusion.budget import inputs, notes
from fxfusion.budget.calibration import Calibration, layer_key
from fxfusion.budget.error import Squares, error_of, squares_of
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

DEFAULT_MAX_ERROR = 0.05
RANKING_INPUTS = 3  # on so many, each rewrite is tried alone
AIM, NEAR_ENOUGH = 0.93, 0.8  # shares of the budget
MAX_REFINEMENTS = 3  # builds after the first; more follow only while none has been within the budget


@dataclass(eq=False)
class Candidate:
    """A lossy rewrite."""

    replay: Replay
    operands: list[fx.Node]
    results: list[fx.Node]
    compute: Program
    saving: float
    error: float = math.inf  # at the outputs, if it were the only one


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


class Budget:
    """An inspector for the ledger of each build."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.calibration = settings, Calibration(settings.max_error)
        self._candidates: dict[Hashable, Candidate] = {}
        self._refusals: dict[Hashable, str] = {}
        self._allowed: set[Candidate] | None = None  # None in the first build, which takes all
        self._lossy: dict[str, str] = {}  # what the report calls the precision of each lossy pass
        self._steps = 0
        self._progress: Any = None

    def begin(self, captured: Captured, passes: Sequence[PassInfo]) -> None:
        settings, lossy = self.settings, [info for info in passes if info.is_lossy]
        self._lossy = {info.name: getattr(info.cls, "precision", info.name) for info in lossy}
        self._steps = max((info.steps for info in lossy), default=0)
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
        if self._allowed is None:
            try:
                self._candidates[key] = self._candidate(session, rewrite)
            except Refused as refusal:
                self._refusals[key] = str(refusal)
                raise
            return self._tick("calibrating")
        if key in self._refusals:
            raise Refused(self._refusals[key])
        if key not in self._candidates:
            raise Refused("the error budget has not measured it")
        if self._candidates[key] not in self._allowed:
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
        saving = self.calibration.savings.get(layer_key(rewrite.boundary.root), size)
        return Candidate(replay, nodes[:count], nodes[count:], compute, max(saving, 1))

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
                best = self._search(self._measured(built), build)
                built, error = best.built, best.error
        notes.write(built.report, self.settings, self._source, error, self._lossy, bool(self._candidates))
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
                squares.append(squares_of(expected, module(*args, **kwargs), self._steps))
            self._tick("measuring the error")
        return Attempt(built, squares)

    def _search(self, attempt: Attempt, build: Callable[[], Built]) -> Attempt:
        """Squared errors are taken to add up. Each measurement corrects the factor between that sum and the truth."""
        limit = self.settings.max_error
        if attempt.error <= limit:
            return attempt
        self._rank(attempt)
        chosen = set(self._candidates.values())
        tried, best, best_saving, too_much = [chosen], None, -1.0, math.inf
        while best is None or (len(tried) <= MAX_REFINEMENTS and best.error < NEAR_ENOUGH * limit):
            predicted = sum(each.error**2 for each in chosen if each.error < math.inf)
            too_much = too_much if attempt.error <= limit else predicted
            aim = AIM * limit / 2 ** max(0, len(tried) - MAX_REFINEMENTS)
            allowance = (
                predicted * (aim / attempt.error) ** 2 if 0 < attempt.error < math.inf else predicted / 2
            )
            chosen = self._within(allowance if allowance < too_much else (predicted + too_much) / 2)
            if chosen in tried:
                if best is not None:
                    break
                chosen = set()
            self._allowed = chosen
            tried.append(chosen)
            attempt = self._measured(build())
            saving = sum(each.saving for each in chosen)
            if (attempt.error <= limit or not chosen) and saving > best_saving:
                best, best_saving = attempt, saving
        return best

    def _within(self, allowance: float) -> set[Candidate]:
        """Those that lose least for the time that they save."""
        chosen = set()
        for each in sorted(self._candidates.values(), key=lambda each: each.error**2 / each.saving):
            if each.error**2 <= allowance:
                chosen.add(each)
                allowance -= each.error**2
        return chosen

    def _rank(self, attempt: Attempt) -> None:
        """Tries each rewrite alone, in torch, on the inputs that have lost most."""
        losses = [sum(each.wrong for each in call) for call in attempt.squares]
        worst = sorted(range(len(losses)), key=losses.__getitem__)[-RANKING_INPUTS:]
        squares: dict[Candidate, list[list[Squares]]] = {each: [] for each in self._candidates.values()}
        for place in worst:
            for replay in dict.fromkeys(each.replay for each in squares):
                with for_real():
                    run = Run(replay, self.calibration.inputs[place], forgets=False)
                    expected = run.outputs()
                for each in (each for each in squares if each.replay is replay):
                    with for_real():
                        lossy = each.compute([*map(run.value, each.operands)])
                        actual = run.outputs_if(dict(zip(each.results, lossy)))
                    squares[each].append(squares_of(expected, actual, self._steps))
                    self._tick("trying each layer")
        for each, found in squares.items():
            each.error = error_of(found)
