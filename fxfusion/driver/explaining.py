"""Says why a pass did not fire."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxfusion.capturing.inputs import inputs_of_typed
from fxfusion.capturing.model import capture_model
from fxfusion.diagnostics.near_misses import NearMiss, near_misses, original_names
from fxfusion.driver.runner import PassRunner
from fxfusion.errors import did_you_mean
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import op_types, ops
from fxfusion.patterns.effects import Updated
from fxfusion.patterns.tree import Op, Pattern
from fxfusion.pipeline.passes import CustomPassStage, DecomposePass, FusionBasePass, PatternFusionPass
from fxfusion.pipeline.registry import PassInfo, lookup, registered_passes
from fxfusion.pipeline.schedule import choose
from fxfusion.pipeline.stages import ActivePass
from fxfusion.pipeline.switches import read_switches
from fxfusion.rewriting.records import AppliedRewrite
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import Ledger, Session

_MISSES_SHOWN = 10
_REWRITES_SHOWN = 3
_UNSPOKEN = {"getitem", "updated"}  # no user writes these
# Many rewrites leave such calls behind, so that is worth saying only if the graph has none.
_COMMON = (ops.POINTWISE - ops.ACTIVATION) | ops.RESHAPE | ops.TRANSPOSE | ["getitem", "to", "contiguous"]


@dataclass(repr=False)
class Explanation(Sequence[NearMiss]):
    """The nearest misses, best first. Each has ``node``, ``source`` and ``reason``. Print it to read it."""

    pass_name: str
    notes: list[str]  # where the pass stands in the pipeline, and what the graph lacks
    rewrites: list[AppliedRewrite] = field(default_factory=list)
    misses: list[NearMiss] = field(default_factory=list)

    def __getitem__(self, index: Any) -> Any:
        return self.misses[index]

    def __len__(self) -> int:
        return len(self.misses)

    def __str__(self) -> str:
        lines = list(self.notes)
        lines += [
            f"  rewrote `{rewrite.node}` at {rewrite.source}" for rewrite in self.rewrites[:_REWRITES_SHOWN]
        ]
        lines += [f"  and {more} more"] if (more := len(self.rewrites) - _REWRITES_SHOWN) > 0 else []
        # Repeated layers miss in the same way, on nodes whose names differ only by a number.
        groups: dict[tuple[str, str], list[NearMiss]] = {}
        for miss in self.misses:
            groups.setdefault((miss.source, re.sub(r"_\d+", "", miss.reason)), []).append(miss)
        lines += ["Nearest misses, best first:"] if groups else []
        for rank, (miss, *alike) in enumerate(list(groups.values())[:_MISSES_SHOWN], 1):
            extent = f", {miss.matched} of {miss.size} ops matched" if miss.size else ""
            extent += f", and {len(alike)} more like it" if alike else ""
            lines += [f"{rank:2}. {miss.reason}", f"    at `{miss.node}`{extent}", f"    {miss.source}"]
        if (more := len(groups) - _MISSES_SHOWN) > 0:
            lines.append(f"... and {more} that are further off.")
        return "\n".join(lines)

    __repr__ = __str__


def explain(
    pass_or_name: Any,
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Any = None,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> Explanation:
    """Where a pass fires on this model, and where it nearly does. Takes the keywords of PassRunner too."""
    if example_inputs is example_kwargs is None:
        example_inputs, example_kwargs = inputs_of_typed(model) or (None, None)
    examples = model, example_inputs, example_kwargs, dynamic_shapes
    run = _WatchedRun(pass_or_name, settings).on(*examples)
    name, entry = run.info.name, run.report[run.info.name]
    if run.turn is None:
        why = entry.skipped or "max_rewrites was reached before its turn"
        return Explanation(name, [f"{name} does not run: {why}."])
    misses = run.misses()
    if any(rewrite.pass_name != name for rewrite in run.report.rewrites):
        alone = _WatchedRun(run.info.cls, settings | {"passes": [], "dump_dir": None}).on(*examples)
        lost = list(_lost_to_other_passes(alone, run))
        # A miss that got further in the pipeline is the one to hear of.
        misses = lost + [
            miss
            for miss in misses
            if not miss.size
            or all(x.involved.isdisjoint(miss.involved) or x.nearness < miss.nearness for x in lost)
        ]
    misses.sort(key=lambda miss: miss.nearness, reverse=True)
    notes = run.standing()
    if not entry.rewrites and not misses and not entry.skipped:
        notes.append(run.absence)
    if not entry.rewrites and not entry.skipped:
        notes += _made_later(run, examples, settings)
    return Explanation(name, notes, entry.rewrites, misses)


class _WatchedRun(PassRunner):
    """Runs the pipeline to the end of one pass's stage, with that pass on, and sees the graph it gets."""

    def __init__(self, wanted: Any, settings: dict[str, Any]) -> None:
        self.wanted = wanted
        self.off: str | None = None  # why the pass would not have run
        self.turn: int | None = None  # how many rewrites had been made when it first ran
        self.near: list[NearMiss] = []
        self.absence = ""
        self.awaited: set[str] = set()  # the ops that it names, and that a later pass might make for it
        self.reached: set[str] = set()  # the nodes that it built a replacement for, and their forebears
        super().__init__(**settings)
        self.verify = self.verify or False

    def schedule(self, frozen: bool) -> list[tuple[PassInfo, str | None]]:
        usual = {info.name: skipped for info, skipped in PassRunner.schedule(self, frozen)}
        self.info = info = lookup(self.wanted, registered_passes())
        self.off = usual.get(info.name, "not among the passes of this run")
        known = registered_passes() | {info.name: info}
        passes = None if self.passes is None else [*self.passes, info.cls]
        switches = read_switches(self.switches, [*known, *usual]) | {info.name: True}
        everywhere = getattr(info.cls, "cleans_up", False)
        return [
            (other, skipped)
            for other, skipped in choose(known, passes, switches, self.target, frozen)
            if everywhere or other.stage <= info.stage
        ]

    def on(self, *examples: Any) -> _WatchedRun:
        captured = capture_model(*examples, freeze=self.freeze)  # type: ignore[misc]
        self.report = self.rewrite(captured, Ledger(self.max_rewrites, inspectors=[self._note_rewrite]))
        return self

    def before_turn(self, active: ActivePass, graph: Graph) -> None:
        if active.info.name != self.info.name or self.turn is not None:
            return
        self.turn = active.session.ledger.count
        self.absence = _absence(active.instance, graph)
        self.awaited = _named_ops(active.instance) - {name for name in _COMMON if graph.calls(name)}
        if isinstance(active.instance, PatternFusionPass):
            for part in graph.with_bodies():
                with active.session.working_on(part):
                    self.near += near_misses(active.instance, part)

    def _note_rewrite(self, session: Session, rewrite: Rewrite) -> None:
        if session.report.name == self.info.name:
            self.reached.update(name for node in rewrite.boundary.members for name in original_names(node))

    def misses(self) -> list[NearMiss]:
        rejections = self.report[self.info.name].rejections
        refused = [NearMiss(r.node, r.meta, r.reason, involved=frozenset({r.node})) for r in rejections]
        settled = self.reached | {rejection.node for rejection in rejections}
        return refused + [miss for miss in self.near if settled.isdisjoint(miss.involved)]

    def earlier_rewrites(self) -> list[AppliedRewrite]:
        return self.report.rewrites[: self.turn]

    def standing(self) -> list[str]:
        name, entry = self.info.name, self.report[self.info.name]
        earlier = ", ".join(dict.fromkeys(rewrite.pass_name for rewrite in self.earlier_rewrites()))
        notes = (
            [f"{name} does not run: it is {self.off}. This is what it would do if it ran."]
            if self.off
            else []
        )
        notes.append(
            f"{name} runs in the stage {entry.stage}, "
            + (
                f"on a graph already changed by {earlier}."
                if earlier
                else "before any pass has changed the graph."
            )
        )
        notes += [f"It does not apply to this graph: {entry.skipped}."] if entry.skipped else []
        notes += self.report.notes
        return [*notes, f"Matched: {entry.match_times}. Rewritten: {entry.effect_times}."]


def _lost_to_other_passes(alone: _WatchedRun, run: _WatchedRun) -> Iterator[NearMiss]:
    """What the pass finds when it runs alone, and no longer finds in the pipeline."""
    name = run.info.name
    settled = run.reached | {rejection.node for rejection in run.report[name].rejections}
    earlier = {step.name: r.pass_name for r in run.earlier_rewrites() for step in r.before}
    others = {step.name: r.pass_name for r in run.report.rewrites if r.pass_name != name for step in r.before}
    for rewrite in alone.report[name].rewrites:
        nodes = [step.name for step in rewrite.before]
        node = next((node for node in (rewrite.node, *nodes) if node in others), None)
        if node is not None and rewrite.node not in settled:
            what = "this node" if node == rewrite.node else f"`{node}`, a part of this match"
            reason = f"an earlier pass, {others[node]}, rewrote {what}; run alone, {name} fires here"
            yield NearMiss(rewrite.node, rewrite.meta, reason, involved=frozenset(nodes))
    for miss in alone.misses():
        if miss.node in earlier and settled.isdisjoint(miss.involved):
            reason = f"{miss.reason}; besides, an earlier pass, {earlier[miss.node]}, rewrote this node"
            yield dataclasses.replace(miss, reason=reason)


def _made_later(run: _WatchedRun, examples: tuple[Any, ...], settings: dict[str, Any]) -> list[str]:
    """Names the built-in passes of later stages that would create an op that the pass waits for."""
    if not run.awaited:
        return []
    plain = {key: item for key, item in settings.items() if key not in ("verify", "dump_dir", "max_rewrites")}
    later = PassRunner(**plain, verify=False)
    report = later.rewrite(capture_model(*examples, freeze=later.freeze))  # type: ignore[misc]
    notes = {}
    for rewrite in report.rewrites:
        stage = CustomPassStage[report[rewrite.pass_name].stage]
        made = {step.op for step in rewrite.after} - {step.op for step in rewrite.before}
        for op in sorted(made & run.awaited) if stage > run.info.stage else ():
            after = CustomPassStage(min(stage + 1, max(CustomPassStage)))
            order = f", after={rewrite.pass_name!r}" if after is stage else ""
            notes[op, rewrite.pass_name] = (
                f"It waits for `{op}`, which {rewrite.pass_name} makes later, in the stage {stage.name}. "
                f"To see those calls, register it with stage=CustomPassStage.{after.name}{order}."
            )
    return list(notes.values())


def _named_ops(instance: FusionBasePass) -> set[str]:
    if isinstance(instance, DecomposePass):
        return {kind.name for kind in op_types(instance.op_types)}
    patterns = instance.compiled_patterns if isinstance(instance, PatternFusionPass) else []
    return {name for each in patterns for part in each.parts if part.is_op for name in part.root_ops() or ()}


def _spoken(part: Pattern) -> Pattern:
    """The call that gives a result or a new version."""
    while isinstance(part, Updated) or (isinstance(part, Op) and part.name == "getitem"):
        part = part.children()[0]
    return part


def _absence(instance: FusionBasePass, graph: Graph) -> str:
    """What to say if the pass comes near nothing at all."""
    if isinstance(instance, DecomposePass):
        wanted = [kind.name for kind in op_types(instance.op_types)]
    elif isinstance(instance, PatternFusionPass):
        roots = [_spoken(end).root_ops() for each in instance.compiled_patterns for end in each.ends]
        wanted = [name for names in roots for name in names or ()]
    else:
        return "It looked at the whole graph, and neither proposed a rewrite nor gave a reason."
    present = sorted({op_name(node) for part in graph.with_bodies() for node in part.calls(None)} - _UNSPOKEN)
    missing = [name for name in dict.fromkeys(wanted) if name not in present and name not in _UNSPOKEN]
    if not missing:
        return "The graph calls the ops that it looks for, but not in the form that it names."
    return (
        f"The graph has no call to {' or '.join(f'`{name}`' for name in missing)}."
        f"{did_you_mean(missing[0], present)} It calls: {', '.join(present) or 'nothing'}."
    )
