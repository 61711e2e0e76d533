"""The parts of a pattern that stand for writes, and the order in which its effects must come."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torch import fx

from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.desc import same_shape, same_size
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.overlap import may_share
from fxfusion.ir.pieces import piece_of
from fxfusion.ir.traits import ops
from fxfusion.patterns.agreement import val_of
from fxfusion.patterns.state import Check, Site, State
from fxfusion.patterns.tree import Op, Pattern, match_all, place_of, show

_SCATTERS = ("slice_scatter", "select_scatter")


class Updated(Pattern):
    """``whole`` after ``cause`` has written to it. If that is a write through ``view``, a pure graph has a scatter."""

    def __init__(self, whole: Pattern, cause: Pattern, view: Pattern | None) -> None:
        self.whole, self.cause, self.view = whole, cause, view

    def bind(self, subject: object, state: State, site: Site) -> Iterator[State]:
        if subject is None:
            yield from self.whole.match(None, state, site)
            return
        name = op_name(subject) if isinstance(subject, fx.Node) else ""
        if not isinstance(subject, fx.Node) or name not in self.root_ops():
            state.miss(site.node, lambda: f"expected {self} as {place_of(site)}, found {show(subject)}")
            return
        taken, here = state.taking(subject), Site(versions.writer_of(subject), "input")
        if name in ops.RESHAPE:
            yield from self.cause.match(subject.args[0], taken.checking(self._undoes_reshape(subject)), here)
            return
        taken = taken.checking(self._fills_view(subject)) if name in _SCATTERS else taken
        yield from match_all(
            [(self.cause, subject.args[1], here), (self.whole, subject.args[0], here)], taken
        )

    def _undoes_reshape(self, reshape: fx.Node) -> Check:
        def check(final: State) -> bool:
            view, whole = (final.bound.get(part) for part in (self.view, self.whole))  # type: ignore[arg-type]
            known = isinstance(view, fx.Node) and val_of(whole) is not None and op_name(view) in ops.RESHAPE
            return known and same_shape(val_of(whole).shape, val_of(reshape).shape)

        return check

    def _fills_view(self, scatter: fx.Node) -> Check:
        def check(final: State) -> bool:
            view, given = final.bound.get(self.view), arguments(scatter)  # type: ignore[arg-type]
            if not isinstance(view, fx.Node) or (piece := piece_of(final.graph.value(view))) is None:
                return False
            start, shape = given.get("index", given.get("start")) or 0, val_of(scatter).shape
            return (
                given["dim"] % len(shape) == piece.axis
                and given.get("step", 1) == 1
                and any(same_size(piece.start, each) for each in (start, start + shape[piece.axis]))
            )

        return check

    def root_ops(self) -> Sequence[str]:
        return ["updated", *((*_SCATTERS, *ops.RESHAPE) if self.view else ())]

    def children(self) -> Sequence[Pattern]:
        return [self.cause, self.whole]

    def __str__(self) -> str:
        return f"{self.whole} as {self.cause} leaves it" if self.view is None else f"a write to {self.whole}"


def written_by(end: Pattern) -> Pattern | None:
    """The part of which this is a later version."""
    return (written_by(end.whole) or end.whole) if isinstance(end, Updated) else None


class Copy(Op):
    """``x.copy_(y)``. Functionalisation leaves only ``y``."""

    def bind(self, subject: object, state: State, site: Site) -> Iterator[State]:
        yield from super().bind(subject, state, site)
        if state.graph.functional and not (isinstance(subject, fx.Node) and op_name(subject) == "copy"):
            yield from self.expected["src"].match(subject, state, site)

    def root_ops(self) -> Sequence[str] | None:
        return [self.name, *(self.expected["src"].root_ops() or ())]


def has_effect(node: fx.Node) -> bool:
    """For a node of a pattern: it writes, or is a collective or the like."""
    return bool(versions.targets(node)) or effects.has_side_effect(node)


class Order:
    """A check that the data flow leaves open: a view from before a write sees it, and collectives take turns."""

    def __init__(self, calls: Mapping[fx.Node, Pattern]) -> None:
        self.calls = calls  # in the pattern's order
        self.effects = [node for node in calls if has_effect(node)]
        self.seen_by_views = [node for node in self.effects if _is_seen_by_older_view(node)]

    def __call__(self, state: State) -> bool:
        bound = {
            node: found
            for node, part in self.calls.items()
            if isinstance(found := state.bound.get(part), fx.Node)
        }
        for own in filter(bound.__contains__, self.effects):
            effect = bound[own]
            if own in self.seen_by_views and not effects.written_operands(effect):
                return state.miss(effect, lambda: f"expected a write that a view sees, found {show(effect)}")  # noqa: B023
            for other, found in bound.items():
                if (own < other) != (effect < found) and found is not effect and _conflict(effect, found):
                    order = "before" if own < other else "after"
                    return state.miss(effect, lambda: f"expected {show(effect)} {order} {show(found)}")  # noqa: B023
        return True


def _is_seen_by_older_view(writer: fx.Node) -> bool:
    older = aliasing.views(targets := versions.targets(writer))
    views = (view for view in older if view < writer and view not in targets)
    return any(user > writer and not versions.is_update(user) for view in views for user in view.users)


def _conflict(effect: fx.Node, other: fx.Node) -> bool:
    if effects.is_collective(effect) and effects.is_collective(other):
        return True
    if effects.reads_no_element(other):
        return False
    return any(
        may_share(target, read, {})
        for target in effects.written_operands(effect)
        for read in other.all_input_nodes
    )
