"""What ``rewrite`` and ``partition`` share: choosing matches, and one checked edit through the splice."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from fxfusion.dataflow.patterns import DFPattern
from fxfusion.dataflow.retyping import infer_downstream
from fxfusion.dataflow.tree import bindings
from fxfusion.errors import InferShapeError, PassError, Refused
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import map_leaves
from fxfusion.ir.provenance import source_line
from fxfusion.patterns.match import Match
from fxfusion.patterns.state import PatternMatcherConfig
from fxfusion.rewriting.boundary import SubgraphBoundary
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import Ledger, Session
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError

NodeMap = dict[DFPattern, list[Any]]


class Declined(Refused):
    """The user's own code turned this binding down, so nothing needs to be said about it."""


def node_map_of(match: Match) -> NodeMap:
    """What each part of the pattern bound. A part that is not on the matched alternative has no entry."""
    owners = {node: part for part, (node,) in match.pattern.captured.items()}
    found: NodeMap = defaultdict(list)
    for node, subject in bindings(match.state.bound):
        if node in owners:
            found[owners[node]].append(
                map_leaves(subject, lambda x: match.graph.value(x) if isinstance(x, fx.Node) else x)
            )
    return dict(found)


def _only_updates_state(node: fx.Node) -> bool:
    """Such as the ``add`` with which a batch norm counts its batches."""
    written = effects.written_operands(node)
    return not node.users and bool(written) and all(each.op == "get_attr" for each in written)


class Editor:
    """Edits the matches of one pattern. An edit is checked for structure, and may change values and types."""

    def __init__(self, name: str, pattern: DFPattern) -> None:
        self.name = name
        self.pattern = pattern.compile_pattern()
        self.session = Session(PassReport(name, "dataflow"), Ledger(), recursive=True, keeps_values=False)
        self.refusals: dict[fx.Node, str] = {}

    def matches(self, graph: Graph, root: fx.Node) -> Iterator[Match]:
        return self.pattern.matches(graph, root, PatternMatcherConfig()) if root in graph else iter(())

    def roots(self, graph: Graph) -> list[fx.Node]:
        """From the outputs backwards, so that ``p.optional(q)`` is found with its ``q`` first."""
        found = [node for node in self.pattern.candidates(graph) if not _only_updates_state(node)]
        return sorted(found, reverse=True)

    def edit(self, match: Match, boundary: SubgraphBoundary, make: Callable[[], Any]) -> bool:
        """False if the edit was declined or refused."""
        graph, root = match.graph, match.root
        try:
            with self.session.working_on(graph):
                outputs = self.session.rewrite(boundary, make)
        except Declined:
            return False
        except Refused as refusal:
            self.refusals[root] = str(refusal)
            return False
        except (NewGuardError, GuardOnDataDependentSymNode) as error:
            assert graph.inference is not None
            self.refusals[root] = graph.inference.symbols.unproven(error)
            return False
        except InferShapeError as error:
            raise InferShapeError(
                f"{self.name} at node {root.name} ({source_line(root)}): {error}"
            ) from error
        except PassError:
            raise
        except Exception as error:
            raise self.session.failure(f"{type(error).__name__}: {error}", root) from error
        if graph.written:
            graph.find_writes()
        infer_downstream(graph, [value.node for value in outputs])
        return True

    def warn_of_refusals(self) -> None:
        """There is no report to look in, and a match that silently stays would be a puzzle."""
        left = [(root, why) for root, why in self.refusals.items() if not root._erased]
        if left:
            (root, why), others = left[0], f" and {len(left) - 1} more" * (len(left) > 1)
            warnings.warn(f"{self.name} left the match at {root.name}{others} as it is: {why}", stacklevel=3)
