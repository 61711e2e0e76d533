"""Rewrites a GraphModule with callbacks until it is stable."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.recorder import Recorder
from fxfusion.dataflow.editing import Declined, Editor, NodeMap, node_map_of
from fxfusion.dataflow.equality import rebuilds_match
from fxfusion.dataflow.guarded import Axis
from fxfusion.dataflow.patterns import DFPattern, checked
from fxfusion.dataflow.reading import Source, read_for_editing
from fxfusion.dataflow.sizes_read import Probes, note_reads
from fxfusion.dataflow.tree import ordered_arguments
from fxfusion.dataflow.writing import write
from fxfusion.errors import ConfigError, InferShapeError, PassError, Refused
from fxfusion.ir.graph import Graph
from fxfusion.ir.value import Value, active_recorder
from fxfusion.patterns.match import Match
from fxfusion.rewriting.boundary import SubgraphBoundary
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import BudgetSpent, Session
from fxfusion.support.reject import Reject

# What a graph may take to settle: a fixed allowance, and more for each of its calls.
ROUNDS, ROUNDS_PER_CALL = 100, 1
REWRITES, REWRITES_PER_CALL = 1000, 10
_NEEDS_SHAPES = "call InferShapeUtil.infer_graph on the graph first"


class DFPatternCallback:
    """Set ``self.pattern`` and implement ``callback``."""

    pattern: DFPattern
    require_type: bool = False  # whether a graph without shapes is an error
    rewrite_once: bool = False  # whether to stop after the first sweep that changes the graph

    def __init__(self, require_type: bool | None = None, rewrite_once: bool | None = None) -> None:
        self.require_type = self.require_type if require_type is None else require_type
        self.rewrite_once = self.rewrite_once if rewrite_once is None else rewrite_once

    def callback(self, pre: Value, post: Value, node_map: NodeMap) -> Any:
        """What takes the place of the matched value ``post``: a value, ``post`` itself or Reject(why)."""
        raise NotImplementedError

    def rewrite(self, gm: fx.GraphModule, **options: Any) -> fx.GraphModule:
        """The same as ``rewrite(self, gm, ...)``."""
        return rewrite(self, gm, **options)


class _Respelled(Value):
    """``1 - x`` and ``x.square()``, with the operands that ``sub`` and ``pow`` would have."""

    @property
    def args(self) -> tuple[Any, ...]:
        return self.graph.wrap(tuple(ordered_arguments(self.node).values())[:2])


class _CallbackEditor(Editor):
    def __init__(self, callback: DFPatternCallback, once: bool) -> None:
        if not isinstance(callback, DFPatternCallback):
            raise ConfigError(f"rewrite takes instances of DFPatternCallback, not {callback!r}")
        name = type(callback).__name__
        if type(callback).callback is DFPatternCallback.callback and "callback" not in vars(callback):
            raise ConfigError(f"{name} must define callback(self, pre, post, node_map)")
        super().__init__(name, checked(getattr(callback, "pattern", None), f"{name}.pattern"))
        self.callback = callback
        self.once = once or callback.rewrite_once
        self.accepted = False  # the callback left the match as it is, so no other binding is tried
        self._relied_on: dict[Axis, int] = {}  # the sizes of inputs, in all edits so far
        self._pending: dict[Axis, int] = {}  # and in the edit that is being made
        self.session.ledger.inspectors.append(self._refuse_rebuilt)

    def take_turn(self, source: Source) -> bool:
        """One sweep over the graph and its branches. True if it changed anything."""
        ledger, before = self.session.ledger, self.session.ledger.count
        self._probes = Probes(source.graph)
        if not (self.once and before):
            for part in list(source.graph.with_bodies()):
                self._sweep(part)
        source.built_for.sizes |= {axis: (size, self.name) for axis, size in self._relied_on.items()}
        return ledger.count > before

    def _sweep(self, graph: Graph) -> None:
        """Chooses matches that do not overlap, then rewrites them in the order in which they run."""
        pending = self.roots(graph)
        while pending:
            chosen = []
            covered: dict[fx.Node, fx.Node] = {}  # each inner node, and the root of the match that has it
            for root in pending:
                if root not in covered and (match := next(self.matches(graph, root), None)):
                    chosen.append(root)
                    covered |= dict.fromkeys(_private_nodes(match), root)
            changed = {root for root in reversed(chosen) if self._apply(graph, root)}
            pending = [root for root in pending if root in covered and covered[root] not in changed]

    def _apply(self, graph: Graph, root: fx.Node) -> bool:
        self.accepted = False
        for match in self.matches(graph, root):
            # Only the result is replaced. The other matched nodes go if nothing needs them afterwards.
            boundary = SubgraphBoundary(graph.value(root), outputs=[graph.value(root)])
            boundary.reads_since = min(match.state.nodes)
            if self.edit(match, boundary, partial(self._call, match)):
                self._relied_on |= self._pending
                return True
            if self.accepted:
                break
        return False

    def _call(self, match: Match) -> Any:
        graph, root = match.graph, match.root
        respelled = getattr(root.target, "overloadpacket", None) in (
            torch.ops.aten.rsub,
            torch.ops.aten.square,
        )
        post = _Respelled(root, graph) if respelled else graph.value(root)
        recorder, node_map = active_recorder.get(), node_map_of(match)
        reads = {
            (value.node, axis)
            for part, bound in node_map.items()
            for axis in part.fixed_axes
            for value in bound
        }
        note_reads(recorder, reads)
        try:
            result = self.callback.callback(post, post, node_map)
        except Refused as error:
            hint = "" if graph.inference else f"; {_NEEDS_SHAPES}"
            raise self.session.failure(f"{error}{hint}", root) from error
        if isinstance(result, Reject):
            raise Declined(result.reason)
        if isinstance(result, Value) and result.node is root:
            self.accepted = True
            raise Declined("unchanged")
        self._pending = self._probes.followed_by(reads)
        _give_own_copy(recorder, root)
        return result

    def _refuse_rebuilt(self, session: Session, rewrite: Rewrite) -> None:
        if rebuilds_match(rewrite):
            self.accepted = True
            raise Declined("unchanged")


def _private_nodes(match: Match) -> list[fx.Node]:
    inside = set(match.state.nodes)
    return [node for node in inside if node is not match.root and inside >= node.users.keys()]


def _give_own_copy(recorder: Recorder, root: fx.Node) -> None:
    """A replacement such as ``post * 2`` reads the node that it replaces, so it gets that call for itself."""
    stand_in, body = recorder.lifted.get(root), recorder.graph
    if stand_in is None or not stand_in.users:
        return
    with body.fx.inserting_before(stand_in.next):
        args, kwargs = fx.map_arg(
            (root.args, root.kwargs), lambda x: recorder.lift(stand_in.meta["outer"].graph.value(x))
        )
        own = body.create(root.op, root.target, tuple(args), dict(kwargs), dict(root.meta))
    stand_in.replace_all_uses_with(own)


def rewrite(
    callbacks: DFPatternCallback | Sequence[DFPatternCallback],
    gm: fx.GraphModule,
    *,
    rewrite_once: bool = False,
    share_weights: bool = True,
) -> fx.GraphModule:
    """A new GraphModule, in which the callbacks have taken turns until none changes anything."""
    given = callbacks if isinstance(callbacks, Sequence) else [callbacks]
    editors = [_CallbackEditor(callback, rewrite_once) for callback in given]
    source = read_for_editing(gm)
    for editor in editors:
        if editor.callback.require_type and source.graph.inference is None:
            raise InferShapeError(f"{editor.name} requires types; {_NEEDS_SHAPES}")
    _settle(source, editors)
    for editor in editors:
        editor.warn_of_refusals()
    return write(source, share_weights)


def _settle(source: Source, editors: list[_CallbackEditor]) -> None:
    size = source.graph.call_count()
    busy: list[list[str]] = []  # for each round, the callbacks that changed the graph
    for editor in editors:
        editor.session.ledger.limit = REWRITES + REWRITES_PER_CALL * size
    with suppress(BudgetSpent):
        for _ in range(ROUNDS + ROUNDS_PER_CALL * size):
            busy.append([])
            for editor in editors:
                busy[-1].append(editor.name)
                if not editor.take_turn(source):
                    busy[-1].pop()
            if not busy[-1]:
                return
    names = list(dict.fromkeys(name for changed in busy[-2:] for name in changed))
    total = sum(editor.session.ledger.count for editor in editors)
    raise PassError(
        f"the graph does not settle: {' and '.join(names)} still changed it after {total} rewrites. "
        "Return post where nothing is left to do, or set rewrite_once.",
        names[0],
    )
