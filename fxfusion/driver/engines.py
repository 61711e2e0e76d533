"""The part of a run that hands regions to engines."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fxfusion.capturing.fusing import notes_on_fused
from fxfusion.capturing.model import Captured
from fxfusion.diagnostics.examples import example_reader
from fxfusion.ir.graph import Graph
from fxfusion.pipeline.passes import CustomPassStage, PassContext
from fxfusion.pipeline.report import Report
from fxfusion.pipeline.target import Target
from fxfusion.pipeline.target_registry import find_target, with_fallbacks
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import Ledger, Session
from fxfusion.targets.groups import Groups
from fxfusion.targets.regions import GroupHandOver, HandOver, hand_over


class Engines:
    """``targets`` are those of the run, in the order of their fallbacks."""

    def __init__(
        self,
        captured: Captured,
        report: Report,
        ledger: Ledger,
        context: PassContext,
        targets: Sequence[Target],
    ) -> None:
        self.captured, self.report, self.ledger, self.context = captured, report, ledger, context
        self.engines = {target.name: target for target in targets if find_target(target.name).has_engine}
        self._why_unfused: str | None = "the run stopped early"
        for name in self.engines:
            self._session(name)

    def _session(self, name: str) -> Session:
        key, stage = f"engine.{name}", CustomPassStage.AFTER_GRAPH_OPTIMIZE.name
        return Session(self.report.passes.setdefault(key, PassReport(key, stage)), self.ledger)

    def _hand_over(self, work: type[HandOver], graph: Graph, engine: Target, only_fused: bool) -> None:
        examples = partial(example_reader, self.captured)
        hand_over(
            partial(work, only_fused=only_fused),
            graph,
            engine,
            self._session(engine.name),
            examples,
            self.report.notes,
        )

    def run(self, name: str) -> None:
        if name in self.engines:
            self._hand_over(HandOver, self.captured.graph, self.engines[name], only_fused=False)

    def compile_groups(self) -> None:
        """Of those that ``match.fuse()`` made. Frozen ones go first to the engine that the target names."""
        graph, chain = self.captured.graph, with_fallbacks(self.context.target)
        name = next(filter(None, (info.cls.fuses_with for info in chain)), None)
        if name is None:
            self._why_unfused = f"the target is {self.context.target}"
            return
        if graph.frozen and graph.calls("fused") and name not in self.engines:
            self._hand_over(HandOver, graph, find_target(name).create(self.context), only_fused=True)
        if parts := [part for part in graph.with_bodies() if part.calls("fused")]:
            groups = Groups(self.context)
            for part in parts:
                self._hand_over(GroupHandOver, part, groups, only_fused=True)
        self._why_unfused = None

    def notes(self) -> list[str]:
        entry = self.report.passes.get("engine.fuse")
        reasons = {each.node: each.reason.rstrip(".") for each in entry.rejections} if entry else {}
        usual = self._why_unfused or (entry and entry.skipped) or "the run stopped early"
        return notes_on_fused(self.captured.graph, lambda group: reasons.get(group, usual))
