"""Captures a model, runs the passes on it stage by stage, and builds the result."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from torch import fx

# Importing them registers the built-in passes, in the order in which they run.
from fxfusion import builtin, targets  # noqa: F401
from fxfusion.capturing.model import Captured, capture_model
from fxfusion.diagnostics.dumping import Dumper
from fxfusion.diagnostics.verifying import Verifier
from fxfusion.ir.graph import Graph
from fxfusion.pipeline.loading import load_configured_passes
from fxfusion.pipeline.passes import CustomPassStage, PassContext
from fxfusion.pipeline.registry import PassInfo, lookup, registered_passes
from fxfusion.pipeline.report import Report
from fxfusion.pipeline.schedule import choose
from fxfusion.pipeline.stages import ActivePass, run_until_stable
from fxfusion.pipeline.switches import read_switches
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import BudgetSpent, Ledger
from fxfusion.runtime.build import build_module
from fxfusion.shapes.propagation import complete
from fxfusion.support.errors import ConfigError, FxFusionError, did_you_mean
from fxfusion.support.garbage_collection import without_full_collections

logger = logging.getLogger("fxfusion")

ENGINES = ("inductor", "onnxruntime", "auto")
TARGETS = ("portable", "native", *ENGINES)


@dataclass(frozen=True)
class RunResult:
    module: fx.GraphModule
    report: Report
    examples: Sequence[Any] | None = field(default=None, repr=False)  # one for each placeholder


class PassRunner:
    """Holds the settings of a run. One runner can run many models, from any thread."""

    def __init__(
        self,
        *,
        passes: Sequence[Any] | None = None,
        switches: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        target: str = "native",
        freeze: bool | None = None,
        verify: bool = False,
        tune: bool = False,
        max_rewrites: int | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if target not in TARGETS:
            raise ConfigError(
                f"The target must be one of {', '.join(TARGETS)}, not {target!r}."
                + did_you_mean(str(target), TARGETS)
            )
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
        self.target = target
        self.freeze = freeze
        self.verify = verify
        self.tune = tune
        self.max_rewrites = max_rewrites
        self.dump_dir = dump_dir
        self.schedule(frozen=True)  # a wrong name or order is reported before the model is captured

    def schedule(self, frozen: bool) -> list[tuple[PassInfo, str | None]]:
        """The passes in order, each with the reason for which it is skipped, if it is."""
        load_configured_passes()
        known = registered_passes()
        given = [lookup(item, known).name for item in self.passes or ()]
        return choose(known, self.passes, read_switches(self.switches, [*known, *given]), self.target, frozen)

    def run(
        self, model: Any, example_inputs: Any = None, example_kwargs: Any = None, dynamic_shapes: Any = None
    ) -> RunResult:
        if self.passes is None and self.target in ENGINES:
            from fxfusion.targets.auto import run_on_engine

            return run_on_engine(self, model, example_inputs, example_kwargs, dynamic_shapes)
        with without_full_collections():
            captured = capture_model(model, example_inputs, example_kwargs, dynamic_shapes, self.freeze)
            report = self.rewrite(captured)
            module = build_module(captured, reuse_buffers=self.passes is None and self.target == "native")
        return RunResult(module, report, captured.examples)

    def rewrite(
        self,
        captured: Captured,
        ledger: Ledger | None = None,
        last_step: Callable[[Report, Ledger], None] | None = None,
    ) -> Report:
        """Runs the stages on a captured graph, in place. ``last_step`` is verified and counted as they are."""
        graph, report = captured.graph, Report()
        ledger = ledger or Ledger(self.max_rewrites)
        if self.tune:
            from fxfusion.front.tuning import Tuner

            ledger.inspectors.append(Tuner(captured))
        dumper = None if self.dump_dir is None else Dumper(self.dump_dir, graph)
        verifier = Verifier(captured, dumper.folder if dumper else None) if self.verify else None
        ledger.inspectors += [verifier] if verifier else []
        context = PassContext(
            MappingProxyType(self.options), target=self.target, frozen=graph.frozen, tune=self.tune
        )
        passes = []
        for info, skipped in self.schedule(graph.frozen):
            if (
                skipped is None
                and graph.inference is None
                and info.stage > CustomPassStage.BEFORE_INFER_SHAPE
            ):
                skipped = _NO_EXAMPLES
            report.passes[info.name] = PassReport(info.name, info.stage.name, skipped)
            if skipped is None:
                passes.append(ActivePass(info, report[info.name], ledger, context))
        _warn_of_skipped(report)
        report.nodes_before = graph.call_count()
        report.size_names = graph.inference.symbols.names if graph.inference else {}
        if dumper:
            dumper.graph("captured")
        try:
            for stage in CustomPassStage:
                self._run_stage(stage, graph, passes, dumper)
            if last_step:
                last_step(report, ledger)
        except BudgetSpent:
            report.notes.append(f"Stopped after max_rewrites={self.max_rewrites}.")
        except FxFusionError as error:
            report.notes.append(f"Stopped by an error: {error}")
            raise
        finally:
            report.nodes_after = graph.call_count()
            report.notes += verifier.conclude() if verifier else []
            if dumper:
                dumper.graph("final")
                dumper.report(report)
        _log_outcome(report)
        return report

    def before_turn(self, active: ActivePass, graph: Graph) -> None:
        """Lets ``explain`` see the graph that a pass is about to get."""

    def _run_stage(
        self, stage: CustomPassStage, graph: Graph, passes: list[ActivePass], dumper: Dumper | None
    ) -> None:
        def turn(active: ActivePass) -> bool:
            self.before_turn(active, graph)
            changed = active.sweep(graph)
            if changed and dumper:
                dumper.graph(active.info.name)
            return changed

        clean_up = [
            active
            for active in passes
            if self.passes is None and getattr(active.info.cls, "cleans_up", False)
        ]
        own = [active for active in passes if active.info.stage is stage and active not in clean_up]
        if stage is CustomPassStage.BUILTIN_FUSION:
            own += clean_up  # each fusion leaves things behind that would hide the next
        run_until_stable(graph, own, turn)
        if stage is CustomPassStage.BEFORE_INFER_SHAPE:
            for part in graph.with_bodies():
                complete(part)
            return  # folding now would hide `x @ w.T` or `1 + w` from a pattern that is written like the model
        run_until_stable(graph, clean_up, turn)
        if stage is CustomPassStage.AFTER_INFER_SHAPE:
            # A second turn, for the patterns that only match once the graph is clean.
            run_until_stable(graph, own, turn)
            run_until_stable(graph, clean_up, turn)


_NO_EXAMPLES = "it needs shapes, and there are no example inputs"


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
        if entry.skipped == _NO_EXAMPLES and not name.startswith("builtin.")
    ]
    if names:
        warnings.warn(
            "Without example inputs only the first stage runs, so these passes were skipped: "
            + ", ".join(names),
            stacklevel=4,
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
