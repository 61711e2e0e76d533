"""One pass at work on a graph: every rewrite is built, checked, spliced and recorded here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import fx

from fxfusion.errors import ConfigError, InferShapeError, PassError, Refused, Skipped
from fxfusion.ir.graph import Graph
from fxfusion.ir.provenance import origin_of, source_line
from fxfusion.ir.value import Value
from fxfusion.rewriting import ownership, safety
from fxfusion.rewriting.boundary import SubgraphBoundary
from fxfusion.rewriting.choosing import with_choice
from fxfusion.rewriting.placing import Placement, place
from fxfusion.rewriting.records import AppliedRewrite, PassReport, Rejection, snapshot, source_meta
from fxfusion.rewriting.replacement import Rewrite, build, carry_over_members, fold_constants
from fxfusion.rewriting.splice import splice
from fxfusion.shapes.conditions import Condition
from fxfusion.support.reject import SKIP, Reject
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError

T = TypeVar("T", bound=Hashable)
# An item that fits none of the latest groups starts its own, which keeps the search linear in their number.
_GROUPS_TRIED = 4


class BudgetSpent(BaseException):
    """max_rewrites has been reached. Not an Exception, so that no hook's handler stops it."""


@dataclass
class Ledger:
    """What all the passes of one run share."""

    limit: int | None = None
    count: int = 0
    # Each is called with a rewrite that has passed the safety checks. It may raise Refused or PassError.
    inspectors: list[Callable[[Session, Rewrite], None]] = field(default_factory=list)


class Replaced(tuple[Value, ...]):
    """The new outputs of a rewrite. True even if there are none."""

    def __bool__(self) -> bool:
        return True


@dataclass
class Session:
    report: PassReport
    ledger: Ledger
    builtin: bool = False
    fusing: bool = False
    shapes_visible: bool = True
    recursive: bool = False
    optional: bool = False  # the rewrite is a bet on speed, which tune=True may call off
    tolerance: Any = None
    steps: int = 0
    keeps_values: bool = True  # False for an edit, which may change what the graph computes and its types
    current: fx.Node | None = None

    @contextmanager
    def working_on(self, graph: Graph) -> Iterator[None]:
        graph.session, rewrites = self, self.ledger.count
        try:
            if graph.inference is None:
                yield
            else:
                with graph.inference.symbols.proofs_only():
                    yield
        finally:
            graph.session = None
            if self.ledger.count != rewrites:
                graph.findings.clear()

    def attempt(self, graph: Graph, root: fx.Node, action: Callable[[], Any]) -> Any:
        """Runs hooks for the match at ``root``. A refusal is recorded and returned. Other errors name the pass."""
        self.current = root
        key = id(graph), root.name
        known = key in self.report.matched
        self.report.matched.add(key)
        try:
            result = action()
        except Skipped:
            if not known:
                self.report.matched.remove(key)
            return SKIP
        except (Refused, InferShapeError) as refusal:
            reason = str(refusal)
        except (NewGuardError, GuardOnDataDependentSymNode) as error:
            assert graph.inference is not None
            reason = graph.inference.symbols.unproven(error)
        except PassError:
            raise
        except Exception as error:
            raise self.failure(f"{type(error).__name__}: {error}", root) from error
        else:
            self.report.refused.pop(key, None)
            return result
        self.report.refused.setdefault(key, {})[reason] = Rejection(root.name, source_meta(root), reason)
        return Reject(reason)

    def failure(self, problem: str, node: fx.Node | None, reproducer: str | None = None) -> PassError:
        name, source = (node.name, source_line(node)) if node is not None else (None, None)
        return PassError(problem, self.report.name, name, source, reproducer)

    def made(self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> bool:
        """True if matching these nodes would be recursion: one rewrite of this pass made them, or added to them."""
        if outputs and all(self.report.name in node.meta.get("extended_by", ()) for node in outputs):
            return True
        maker = nodes[0].meta.get("made_by")
        if maker is None or self.recursive or maker[0] != self.report.name:
            return False
        return all(node.meta.get("made_by") == maker for node in nodes)

    def rewrite(
        self,
        boundary: SubgraphBoundary,
        make: Callable[[], Any],
        folds_constants: bool = False,
        condition: Condition | None = None,
    ) -> Replaced:
        """Call within ``attempt``. With a ``condition``, the old nodes stay for the sizes that do not meet it."""
        safety.check_region(boundary)
        with condition.assumed() if condition else nullcontext():
            rewrite = build(boundary, make, trusted=self.builtin)
            rewrite.condition = condition
            if rewrite.pairs and all(rewrite.inputs.get(new) is old for old, new in rewrite.pairs):
                raise Refused("the replacement is the matched value itself")
            extends = self.keeps_values and carry_over_members(rewrite)
            if folds_constants:
                fold_constants(rewrite)
            placement = self._checked(rewrite)
            final = with_choice(rewrite, self.report.name) if condition else rewrite
        if self.ledger.count == self.ledger.limit:
            raise BudgetSpent
        for inspect in self.ledger.inspectors:
            inspect(self, rewrite)
        self.ledger.count += 1
        return self._spliced(final, placement, extends)

    def _checked(self, rewrite: Rewrite) -> Placement:
        if self.builtin:
            ownership.check_builtin(rewrite, self.fusing)
        if self.keeps_values:
            safety.check_types(rewrite)
        placement = place(rewrite)
        if self.keeps_values:
            safety.check_memory(rewrite, placement)
        if self.builtin and self.fusing:
            safety.check_backward(rewrite)
        return placement

    def _spliced(self, rewrite: Rewrite, placement: Placement, extends: bool) -> Replaced:
        boundary, graph, ledger = rewrite.boundary, rewrite.graph, self.ledger
        name, root = self.report.name, boundary.root
        marks: dict[str, Any] = {"origin": origin_of(boundary.members, name), "made_by": (name, ledger.count)}
        if mark := ownership.mark_for(rewrite, name, self.builtin):
            marks["user_rewrite"] = mark
        before = snapshot(boundary.members)
        checked = graph.inference is not None and all("val" in old.meta for old, _ in rewrite.pairs)
        results, made = splice(rewrite, placement, marks, drops_collectives=not self.builtin)
        if not self.keeps_values:
            graph.findings.clear()
        for (old, _), new in zip(rewrite.pairs, results):
            if extended_by := {*old.meta.get("extended_by", ()), *[name] * extends}:
                new.meta["extended_by"] = extended_by.union(new.meta.get("extended_by", ()))
        for node in made:
            if node.meta.pop("carried_over", None) == "output":
                node.meta["extended_by"] = {name, *node.meta.get("extended_by", ())}
        outputs = [(old.name, new.name) for (old, _), new in zip(rewrite.pairs, results)]
        self.report.rewrites.append(
            AppliedRewrite(
                root.name, source_meta(root), ledger.count, name, checked, before, snapshot(made), outputs
            )
        )
        rewrite.body.release()
        return Replaced(map(graph.value, results))


class SubgraphRewriter:
    """The only way for a whole-graph pass to change the graph."""

    def __init__(self, graph: Graph) -> None:
        if not isinstance(graph, Graph) or graph.session is None:
            raise ConfigError("SubgraphRewriter takes the graph that the runner passes to FusionBasePass.run")
        self._graph = graph
        self._session = graph.session

    def replace(
        self, boundary: SubgraphBoundary, fn: Callable[..., Any] | fx.GraphModule
    ) -> Replaced | Reject:
        """Replaces the boundary's outputs with ``fn(*boundary.inputs)``.

        Gives the new outputs, which are true, or a Reject, which is false and is also in the report.
        """
        if self._session.made(boundary.members, [value.node for value in boundary.outputs]):
            return Reject("this pass made these nodes, and is not marked recursive")
        make = (lambda: fn) if isinstance(fn, fx.GraphModule) else lambda: fn(*boundary.inputs)
        return self._session.attempt(
            self._graph, boundary.root, lambda: self._session.rewrite(boundary, make)
        )

    def allows(self, boundary: SubgraphBoundary) -> bool | Reject:
        """Whether these nodes could be replaced together, as far as that can be told without a replacement.

        Nothing is changed or reported, so a pass can use it to choose which nodes to group.
        """
        unchanged = [(value.node, value.node) for value in boundary.outputs]
        trial = Rewrite(boundary, Graph(None), {}, unchanged)
        try:
            safety.check_region(boundary)
            if self._session.builtin:
                ownership.check_builtin(trial, self._session.fusing)
            place(trial)
        except Refused as refusal:
            return Reject(str(refusal))
        return True

    def groups(self, items: list[T], boundary: Callable[[list[T]], SubgraphBoundary]) -> Iterator[list[T]]:
        """Sets of two or more items whose nodes can be replaced together. The report says why any is left out."""
        if len(items) < 2:
            return
        if self.allows(boundary(items)):
            yield items
            return
        groups: list[list[T]] = []
        reasons = {}
        for item in items:
            for group in reversed(groups[-_GROUPS_TRIED:]):
                if not isinstance(verdict := self.allows(boundary([*group, item])), Reject):
                    group.append(item)
                    break
                reasons[item] = reasons[group[0]] = verdict.reason
            else:
                groups.append([item])
        for group in groups:
            if len(group) > 1:
                yield group
            else:
                self.reject(self._graph.value(boundary(group).root), reasons[group[0]])

    def reject(self, node: Value, reason: str) -> Reject:
        """Says in the report why a node that the pass looked at stays as it is."""

        def refuse() -> None:
            raise Refused(reason)

        return self._session.attempt(self._graph, node.node, refuse)
