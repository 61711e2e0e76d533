"""What a lossy pass finds in ``self.context.calibration``."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import fx

from fxfusion.budget.replay import Replay, Run, for_real
from fxfusion.diagnostics.build_time import MustNotRun
from fxfusion.errors import Refused
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.value import Value
from fxfusion.rewriting.session import Session

T = TypeVar("T")


def layer_key(node: fx.Node) -> Hashable:
    """The same in each build of a model."""
    return node.name, node.meta["origin"].nodes if "origin" in node.meta else ()


def _may_draw(call: fx.Node) -> bool:
    """The schema of a custom op does not tell."""
    is_known = effects.is_aten(call) or effects.is_repeatable(call)
    return effects.is_random(call) or not is_known


class Calibration:
    """The values that a graph has on the calibration inputs. A run builds several times, and they all share it."""

    def __init__(self, max_error: float) -> None:
        self.max_error = max_error
        self.savings: dict[Hashable, tuple[float, Hashable]] = {}  # each with the key of its weight
        self._answers: dict[Hashable, Any] = {}

    def begin(self, graph: Graph, inputs: Sequence[Sequence[Any]]) -> None:
        self._graph, self.inputs = graph, inputs
        self.may_draw = True  # as any replay so far may
        self.exact: Replay | None = None  # the graph before its first lossy rewrite
        self._runs: list[Run] = []
        self._latest: Session | None = None

    def values(self, value: Value) -> list[Any]:
        """What ``value`` is on each calibration input, without the errors of lossy rewrites. Do not write to them."""
        with for_real(self.may_draw):
            _, (node,) = self.locate([value.node])
            return [run.value(node) for run in self._runs]

    def once(self, layer: Value, compute: Callable[..., T], *settings: Hashable) -> T:
        """``compute(layer, *settings)``, remembered for later builds. Torch calls in it take real tensors only."""
        key = getattr(compute, "__qualname__", None), layer_key(layer.node), settings
        if key not in self._answers:
            with for_real(seeded=False):  # fitting takes many small ops, which seeding slows
                self._answers[key] = compute(layer, *settings)
        return self._answers[key]  # type: ignore[no-any-return]

    def note_saving(self, layer: Value, multiply_adds: float, weight: Value | None = None) -> None:
        """Tells the budget what the rewrite of this call saves. Otherwise it goes by the size of its results.

        Calls that name the same ``weight`` are all rewritten or all left alone, so that it is held once.
        """
        self.savings[layer_key(layer.node)] = (
            multiply_adds,
            layer_key((layer if weight is None else weight).node),
        )

    def follow(self, session: Session) -> None:
        """Call before each rewrite, so that its results keep the values of what they replace."""
        if self._runs and self._latest and self._latest.report.rewrites:
            known = self._runs[0].replay.by_name
            known.update(
                {new: known[old] for old, new in self._latest.report.rewrites[-1].outputs if old in known}
            )
        self._latest = session

    def locate(self, nodes: Sequence[fx.Node]) -> tuple[Replay, list[fx.Node]]:
        """A replay that has these nodes, and what they are in it."""
        if any(node not in self._graph for node in nodes):
            raise Refused("it lies in a branch, where its error cannot be measured")
        self.follow(self._latest)  # type: ignore[arg-type]
        if not self._runs or any(node.name not in self._runs[0].replay.by_name for node in nodes):
            try:
                replay = Replay(self._graph)
            except MustNotRun as refusal:
                raise Refused(f"its error cannot be measured, since {refusal}") from None
            self.may_draw = any(map(_may_draw, self._graph.calls(None))) or bool(self.exact and self.may_draw)
            self.exact, self._runs = self.exact or replay, [Run(replay, each) for each in self.inputs]
        replay = self._runs[0].replay
        return replay, [replay.by_name[node.name] for node in nodes]

    def values_in(self, nodes: Sequence[fx.Node]) -> list[list[Any]]:
        """For each input, the values of these nodes of the latest replay."""
        found = [{node: run.value(node) for node in sorted(nodes)} for run in self._runs]
        return [[known[node] for node in nodes] for known in found]
