"""One turn of one pattern over a graph: which matches are tried, and in what order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir.graph import Graph
from fxfusion.patterns.match import Match, SiblingsMatch
from fxfusion.patterns.search import CompiledPattern, length
from fxfusion.patterns.state import TooManyBindings
from fxfusion.rewriting.boundary import SubgraphBoundary, boundary_of
from fxfusion.rewriting.session import Session, SubgraphRewriter
from fxfusion.support.reject import SKIP, Reject

if TYPE_CHECKING:
    from fxfusion.pipeline.passes import PatternFusionPass

_UNLIKE = "no sibling is enough like it to be merged with"
_ADVICE = "make the pattern more specific, or set PatternMatcherConfig(commutative=False)"


class PatternSweep:
    def __init__(
        self, owner: PatternFusionPass, pattern: CompiledPattern, graph: Graph, session: Session
    ) -> None:
        self.owner, self.pattern, self.graph, self.session = owner, pattern, graph, session
        self.rewriter = SubgraphRewriter(graph)

    def run(self) -> None:
        with self.pattern.looking_at(self.graph):
            self._run()

    def _run(self) -> None:
        roots = self.pattern.candidates(self.graph)
        if not roots or self.pattern.is_ruled_out(self.graph):
            return None
        if self.pattern.has_siblings:
            return self._merge_siblings(sorted(roots))
        if self.pattern.longest_first and (
            not self._try_each(self._longest_first(roots)) or self.pattern.is_ruled_out(self.graph)
        ):
            return None
        # From the front, so that a rewrite can make way for the next one within the same turn.
        self._try_each(
            sorted(node for node in roots if node in self.graph) if self.pattern.longest_first else roots
        )
        return None

    def _longest_first(self, roots: list[fx.Node]) -> list[fx.Node]:
        """A short match must not take nodes from a longer one."""
        roots = sorted(roots, reverse=True)
        if self.pattern.has_chain:
            return (
                roots  # measuring from every link would take quadratic time, and the last link sees the most
            )
        lengths = {root: length(match) for root in roots if (match := next(self._matches(root), None))}
        return sorted(lengths, key=lengths.__getitem__, reverse=True)

    def _matches(self, root: fx.Node) -> Iterator[Match]:
        if root not in self.graph:
            return
        self.session.current = root
        try:
            for match in self.pattern.matches(self.graph, root, self.owner.config):
                if not self.session.made(match.state.nodes, [value.node for value in match.outputs]):
                    yield match
        except TooManyBindings as bound:
            self.rewriter.reject(self.graph.value(root), f"{bound}; {_ADVICE}")

    def _try_each(self, roots: Iterable[fx.Node]) -> int:
        return sum(any(map(self._try, self._matches(root))) for root in roots)

    def _try(self, match: Match) -> bool:
        return bool(self.session.attempt(self.graph, match.root, partial(self._apply, match)))

    def _apply(self, match: Match) -> object:
        if objections := match.state.marks.objections:
            raise Refused(objections[0])
        return self.owner._apply(self.session, match, folds_constants=self.pattern.has_constants)

    def _merge_siblings(self, roots: list[fx.Node]) -> None:
        for found in self._sharing(roots):
            # An earlier rewrite may have taken some of them, or replaced what they read.
            for siblings in self._sharing([match.root for match in found]):
                usable = [match for match in siblings if self._is_usable(match)]
                if len(usable) > 1:
                    self._merge(usable)

    def _sharing(self, roots: list[fx.Node]) -> list[list[Match]]:
        """The sets of two or more matches that agree on the shared parameters, the largest first."""
        sets: dict[Hashable, dict[fx.Node, Match]] = defaultdict(dict)
        for root in roots:
            for match in self._matches(root):
                sets[match.shared_key].setdefault(root, match)
        return sorted(
            (apart for found in sets.values() if len(apart := _apart(found)) > 1), key=len, reverse=True
        )

    def _is_usable(self, match: Match) -> bool:
        if not match.state.marks.objections:
            return True
        return bool(self.rewriter.reject(self.graph.value(match.root), match.state.marks.objections[0]))

    def _merge(self, siblings: list[Match]) -> None:
        place = {match: index for index, match in enumerate(siblings)}
        chosen = list(self.owner.group_siblings(list(siblings)))
        why = next((item.reason for item in chosen if isinstance(item, Reject)), _UNLIKE)
        groups = [sorted(group, key=place.__getitem__) for group in chosen if group]
        grouped = {match for group in groups if len(group) > 1 for match in group}
        for match in siblings:
            if match not in grouped and SKIP not in chosen:
                self.rewriter.reject(self.graph.value(match.root), why)
        for group in groups:
            for together in self.rewriter.groups(group, _boundary):
                self._try(SiblingsMatch(together))


def _boundary(siblings: list[Match]) -> SubgraphBoundary:
    return boundary_of(SiblingsMatch(siblings))


def _apart(found: dict[fx.Node, Match]) -> list[Match]:
    """Without the matches whose result lies inside a later one, as a shorter arm's does."""
    inner = {node for match in found.values() for node in match.state.nodes if node is not match.root}
    return [match for root, match in found.items() if root not in inner]
