"""Captures a model, runs the passes on it stage by stage, and builds the result."""

from __future__ import annotations

import copy
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import fx

from fxfusion.budget import inputs
from fxfusion.budget.budget import Budget, Settings, default_max_error
from fxfusion.budget.weight_formats import notes_on_quantized, quantized_weights
from fxfusion.capturing.inputs import inputs_of_typed
from fxfusion.capturing.methods import as_module
from fxfusion.capturing.model import Captured, capture_model
from fxfusion.diagnostics.dumping import Dumper
from fxfusion.diagnostics.final_check import ModuleDiffers, compare_with_model
from fxfusion.diagnostics.spot_checks import SpotChecker
from fxfusion.diagnostics.verifying import Verifier, why_no_values
from fxfusion.driver.engines import Engines
from fxfusion.driver.staging import run_stage
from fxfusion.errors import ConfigError, FxFusionError, InputError, PassError
from fxfusion.ir.graph import Graph
from fxfusion.pipeline.loading import load_configured_passes
from fxfusion.pipeline.passes import CustomPassStage, PassContext
from fxfusion.pipeline.registry import PassInfo, lookup, registered_passes
from fxfusion.pipeline.report import NO_EXAMPLES, Report
from fxfusion.pipeline.schedule import by_target, choose, listed_passes
from fxfusion.pipeline.stages import ActivePass
from fxfusion.pipeline.switches import read_switches
from fxfusion.pipeline.target import Built, Target
from fxfusion.pipeline.target_registry import TargetInfo, find_target, with_fallbacks
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import BudgetSpent, Ledger
from fxfusion.runtime.build import build_module
from fxfusion.support.deep_calls import calls_deeply
from fxfusion.support.garbage_collection import expect_garbage, without_full_collections

# Importing anything from there registers the built-in passes and targets.
from fxfusion.targets.codegen.runtime.compiler import why_no_compiler
from fxfusion.targets.regions import left_in_torch

logger = logging.getLogger("fxfusion")
DEFAULT_TARGET = "codegen"
Subject = tuple[Any, Any, Any, Any]  # the arguments of ``run``


@dataclass(frozen=True)
class RunResult:
    module: fx.GraphModule
    report: Report
    examples: Sequence[Any] | None = field(default=None, repr=False)  # one for each placeholder


class PassRunner:
    """Holds the settings of a run. One runner can run many models, from any thread."""

    _looks_everywhere = False  # for the rewrite that has spoilt a finished module

    def __init__(
        self,
        *,
        passes: Sequence[Any] | None = None,
        switches: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        target: str | None = None,
        freeze: bool | None = None,
        verify: bool | None = None,
        tune: bool = False,
        max_rewrites: int | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
        precision: str | None = None,
        calibration: Iterable[Any] | None = None,
        max_error: float | None = None,
    ) -> None:
        if not (verify is None or isinstance(verify, int)):
            raise ConfigError(f"verify must be True, False or None, not {verify!r}")
        if max_rewrites is not None and (type(max_rewrites) is not int or max_rewrites < 0):
            raise ConfigError(f"max_rewrites must be a whole number from 0 up, not {max_rewrites!r}")
        if options is not None and not isinstance(options, Mapping):
            raise ConfigError(f"options must be a dict, not {type(options).__name__}")
        if dump_dir is not None and not isinstance(dump_dir, (str, os.PathLike)):
            raise ConfigError(f"dump_dir must be the path of a folder, not {dump_dir!r}")
        self.passes = (
            [passes] if isinstance(passes, (str, type)) else passes if passes is None else list(passes)
        )
        self.switches = switches
        self.options = dict(options or {})
        self.target, self.names_target = DEFAULT_TARGET if target is None else target, target is not None
        self.freeze = freeze
        self.verify = verify if verify is None else bool(verify)
        self.tune = tune
        self.max_rewrites = max_rewrites
        self.dump_dir = dump_dir
        self.schedule(frozen=True)  # a wrong name or order is reported before the model is captured
        inputs.check_precision(precision, self.target)
        inputs.check_max_error(max_error)
        self.budget: Settings | None = None
        if not (precision is calibration is max_error is None):
            given = None if calibration is None else inputs.read_calibration(calibration)
            self.budget = Settings(precision, given, max_error or default_max_error(precision))

    def schedule(self, frozen: bool) -> list[tuple[PassInfo, str | None]]:
        """The passes in order, each with the reason for which it is skipped, if it is."""
        switches = self._switches()
        return choose(registered_passes(), self.passes, switches, self.target, frozen)

    def _switches(self) -> dict[str, bool]:
        load_configured_passes()
        known = registered_passes()
        given = [lookup(item, known).name for item in self.passes or ()]
        return read_switches(self.switches, [*known, *given, *listed_passes(self.target)])

    @calls_deeply
    def run(
        self, model: Any, example_inputs: Any = None, example_kwargs: Any = None, dynamic_shapes: Any = None
    ) -> RunResult:
        subject = as_module(model), example_inputs, example_kwargs, dynamic_shapes
        if example_inputs is example_kwargs is None and (typed := inputs_of_typed(model)):
            subject = model, *typed, dynamic_shapes
        with without_full_collections():
            self.check(subject, built := self.build(subject))
        module = built.module
        if not hasattr(module, "report"):  # the model may have a layer of that name
            # Each GraphModule has a class of its own. There the report is neither saved nor copied with it.
            type(module).report = built.report  # type: ignore[attr-defined]
        return RunResult(module, built.report, built.captured.examples)

    def build(self, subject: Subject) -> Built:
        load_configured_passes()
        return self._choose(partial(self._build_within_budget, subject))

    def check(self, subject: Subject, built: Built) -> None:
        """Compares the finished module with the model, as far as ``verify`` says."""
        if self.verify is False or (self.verify is None and built.report.error):
            return  # a budget has measured it
        # All but a budget's lossy rewrites is verified, in a build without those.
        exact = self._choose(partial(self._build, subject, None)) if self.verify and self.budget else built
        known = [*registered_passes().values(), *(info for info, _ in self.schedule(frozen=True))]
        try:
            compare_with_model(subject[0], exact, subject[2] or (), known, thorough=bool(self.verify))
        except ModuleDiffers:
            if not self.verify and built.report.rewrites:
                self._blame(subject)
            raise
        if exact is not built:
            built.report.notes += [f"Without lossy passes: {note}" for note in exact.report.notes]

    def _blame(self, subject: Subject) -> None:
        """Builds again, and raises for the first rewrite that is wrong."""
        runner = copy.copy(self)
        runner._looks_everywhere, runner.tune = True, False
        try:
            runner._choose(partial(runner._build, subject, None))
        except PassError as culprit:
            raise culprit from None

    def _choose(self, build: Callable[[str], Built]) -> Built:
        if self.passes is None and (info := find_target(self.target)).chooses:
            return _installed(info).create(self._context(frozen=False)).choose(build)
        return build(self.target)

    def _build_within_budget(self, subject: Subject, target: str) -> Built:
        if self.budget is None:
            return self._build(subject, None, target)
        budget = Budget(self.budget)
        return budget.hold(partial(self._build, subject, budget, target))

    def _build(self, subject: Subject, budget: Budget | None, target: str) -> Built:
        runner = copy.copy(self)
        runner.target, runner.verify = target, False if budget and self.verify else self.verify
        if self.budget and budget is None:
            lossy = [info.name for info, _ in self.schedule(frozen=True) if info.is_lossy]
            runner.budget, runner.switches = None, self._switches() | dict.fromkeys(lossy, False)
        runner.check_installed()
        expect_garbage()
        with without_full_collections():
            captured = capture_model(*subject, self.freeze)
            note = runner._do_without_compiler(captured.graph)
            chain = with_fallbacks(runner.target) if self.passes is None else []
            targets = [info.create(runner._context(captured.graph.frozen)) for info in chain]
            report = runner.rewrite(captured, targets=targets, budget=budget)
            module = build_module(captured, [each.finish for each in targets])
        report.notes += [note] if note else []
        return Built(module, report, captured)

    def _do_without_compiler(self, graph: Graph) -> str | None:
        """Makes `native` the default where nothing can be compiled, and gives the note that says so."""
        is_needed = self.names_target or (self.budget and self.budget.precision)
        would_compile = self.target == DEFAULT_TARGET and self.passes is None and graph.frozen
        if is_needed or not would_compile or not (reason := why_no_compiler()):
            return None
        self.target = "native"
        return f"The target is native, which is slower than codegen, because {reason}"

    def check_installed(self) -> None:
        """Raises now what a run would, if the target needs a package that is missing."""
        for target in with_fallbacks(self.target) if self.passes is None else ():
            _installed(target)

    def _context(self, frozen: bool, budget: Budget | None = None) -> PassContext:
        context = PassContext(
            MappingProxyType(self.options), target=self.target, frozen=frozen, tune=self.tune
        )
        precision = self.budget.precision if self.budget else None
        return replace(context, precision=precision, calibration=budget and budget.calibration)

    def rewrite(
        self,
        captured: Captured,
        ledger: Ledger | None = None,
        targets: Sequence[Target] = (),
        budget: Budget | None = None,
    ) -> Report:
        """Runs the stages on a captured graph, in place, and hands regions to the engines of ``targets``."""
        graph, report = captured.graph, Report()
        budget = budget or (Budget(self.budget) if self.budget else None)
        ledger, context = ledger or Ledger(self.max_rewrites), self._context(graph.frozen, budget)
        quantized = quantized_weights(captured)
        if targets and graph.frozen and graph.inference and self.max_rewrites != 0:
            targets[0].prepare(graph)
        passes = self._activated(graph, report, ledger, context)
        engines = Engines(captured, report, ledger, context, targets)
        with self._dumped(graph, report) as dumper, self._inspected(captured, report, ledger, dumper):
            if budget:
                budget.begin(captured, [active.info for active in passes])
                ledger.inspectors.append(budget)
            try:
                with _accounted(graph, report, self.max_rewrites):
                    self._run_stages(graph, passes, engines, dumper)
            finally:
                report.notes += engines.notes() + notes_on_quantized(quantized, report)
        _log_outcome(report)
        return report

    @contextmanager
    def _dumped(self, graph: Graph, report: Report) -> Iterator[Dumper | None]:
        if self.dump_dir is None:
            yield None
            return
        (dumper := Dumper(self.dump_dir, graph)).graph("captured")
        try:
            yield dumper
        finally:
            dumper.graph("final")
            dumper.report(report)

    @contextmanager
    def _inspected(
        self, captured: Captured, report: Report, ledger: Ledger, dumper: Dumper | None
    ) -> Iterator[None]:
        """Inside, rewrites are tuned and checked, as far as the settings say."""
        if self.tune:
            from fxfusion.driver.tuning import Tuner

            ledger.inspectors.append(Tuner(captured, report.notes))
        verifier = self._verifier(captured, dumper.folder if dumper else None)
        ledger.inspectors += [verifier] if verifier else []
        try:
            yield
        finally:
            if verifier:
                verifier.conclude(report)

    def _run_stages(
        self, graph: Graph, passes: list[ActivePass], engines: Engines, dumper: Dumper | None
    ) -> None:
        """For the target and then for each fallback: its passes, and its engine."""

        def turn(active: ActivePass) -> bool:
            self.before_turn(active, graph)
            changed = active.sweep(graph)
            if changed and dumper:
                dumper.graph(active.info.name)
            return changed

        chain = with_fallbacks(self.target)[: None if self.passes is None else 1]
        clean_up = [x for x in passes if self.passes is None and getattr(x.info.cls, "cleans_up", False)]
        for target, names in zip(chain, by_target([active.info for active in passes], chain)):
            own = [active for active in passes if active.info.name in names]
            for stage in CustomPassStage:
                if target is chain[0] or any(active.info.stage is stage for active in own):
                    run_stage(stage, graph, own, clean_up, turn)
            engines.run(target.name)
        engines.compile_groups()

    def _verifier(self, captured: Captured, folder: Path | None) -> Verifier | None:
        if self.verify is None:
            return SpotChecker(captured, folder, self._looks_everywhere)
        if self.verify and (obstacle := why_no_values(captured)):
            raise InputError(f"verify=True compares real values: {obstacle}")
        return Verifier(captured, folder) if self.verify else None

    def _activated(
        self, graph: Graph, report: Report, ledger: Ledger, context: PassContext
    ) -> list[ActivePass]:
        """Gives each pass its entry in the report, and instantiates those that run."""
        passes = []
        for info, skipped in self.schedule(graph.frozen):
            if graph.inference is None and info.stage > CustomPassStage.BEFORE_INFER_SHAPE:
                skipped = skipped or NO_EXAMPLES
            report.passes[info.name] = PassReport(info.name, info.stage.name, skipped)
            if skipped is None:
                passes.append(ActivePass(info, report[info.name], ledger, context))
        return passes

    def before_turn(self, active: ActivePass, graph: Graph) -> None:
        """Lets ``explain`` see the graph that a pass is about to get."""


@contextmanager
def _accounted(graph: Graph, report: Report, max_rewrites: int | None) -> Iterator[None]:
    """The report gets the graph's size before and after, and the reason for an early end."""
    _warn_of_skipped(report)
    report.nodes_before = graph.call_count()
    report.size_names = graph.inference.symbols.names if graph.inference else {}
    try:
        yield
    except BudgetSpent:
        report.notes.append(f"Stopped after max_rewrites={max_rewrites}.")
    except FxFusionError as error:
        report.notes.append(f"Stopped by an error: {error}")
        raise
    finally:
        report.nodes_after, report.left_in_torch = graph.call_count(), left_in_torch(graph)


def _installed(target: TargetInfo) -> TargetInfo:
    if missing := target.missing_packages:
        raise ConfigError(f"target={target.name!r} needs more packages: pip install {' '.join(missing)}")
    return target


def _log_outcome(report: Report) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        for name, entry in report.items():
            if entry.skipped:
                logger.debug("%s was skipped: %s", name, entry.skipped)
            for rejection in entry.rejections:
                logger.debug(
                    "%s refused %s (%s): %s", name, rejection.node, rejection.source, rejection.reason
                )
    logger.info("Calls: %d before, %d after", report.nodes_before, report.nodes_after)


def _warn_of_skipped(report: Report) -> None:
    names = [
        name
        for name, entry in report.items()
        if entry.skipped == NO_EXAMPLES and not name.startswith("builtin.")
    ]
    if names:
        warnings.warn(
            "Without example inputs only the first stage runs, so these passes were skipped: "
            + ", ".join(names),
            stacklevel=7,
        )


def optimize(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Any = None,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> fx.GraphModule:
    """The model with the passes applied. Takes the keywords of PassRunner too."""
    return PassRunner(**settings).run(model, example_inputs, example_kwargs, dynamic_shapes).module
