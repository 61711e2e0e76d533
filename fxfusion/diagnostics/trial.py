"""The two sides of one rewrite, as functions of the same inputs."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.diagnostics.build_time import MustNotRun
from fxfusion.diagnostics.program import Program, draws_undone
from fxfusion.diagnostics.random_values import RandomValues, possible_indices
from fxfusion.ir import effects
from fxfusion.ir.constants import has_data
from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import op_name
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.support.comparison import difference, largest_error, tolerance_for
from fxfusion.support.errors import first_line

_MAX_UPSTREAM = 64
_ROUNDING_STEPS = 4  # how many times the effect of the inputs' last bit is put down to rounding
# No pass can know anything about the values that these give.
_ARBITRARY = ("conv", "linear", "matmul", "addmm", "baddbmm", "einsum", "embedding", "_norm", "attention")


class NoReference(Exception):
    """The matched nodes themselves fail or overflow on these values, or must not run."""


class Trial:
    """With ``upstream``, both sides start that much earlier in the graph."""

    def __init__(
        self, rewrite: Rewrite, tolerance: float | None, upstream: Sequence[fx.Node] = (), steps: int = 0
    ) -> None:
        self.steps = steps
        graph, members = rewrite.graph, rewrite.boundary.members
        self.names = [old.name for old, _ in rewrite.pairs]
        # The results of an autocast region are no more precise than the dtype that it computes in.
        self.tolerance = max([tolerance or 0.0, *map(tolerance_for, graph.autocast.values())])
        read = _read_by(members, rewrite)
        self.inputs = [node for node in _read_by([*upstream, *members], rewrite) if node not in upstream]
        self.lead_in = Program(graph, self.inputs, upstream, read)
        self.old = Program(graph, read, members, [old for old, _ in rewrite.pairs])
        self.new = Program(rewrite.body, rewrite.inputs, rewrite.new_nodes, [new for _, new in rewrite.pairs])
        self.indices = possible_indices([*upstream, *members, *rewrite.new_nodes], rewrite.inputs)
        position = {node: index for index, node in enumerate(read)}
        self.new_operands = [position[outer] for outer in rewrite.inputs.values()]

    def difference(self, values: Sequence[Any], random: RandomValues, real: bool) -> str | None:
        """How the replacement differs from the matched nodes on these values of ``inputs``, if it does."""
        operands, expected = self._reference(values, real)
        try:
            with draws_undone(self.new.nodes):
                actual = self.new([operands[index] for index in self.new_operands])
        except MustNotRun as refusal:
            raise NoReference(str(refusal)) from refusal
        except Exception as error:
            return f"the replacement raises {type(error).__name__}: {first_line(error)}"
        nearby = None
        for index, (name, old, new) in enumerate(zip(self.names, expected, actual)):
            if (problem := difference(old, new, self.tolerance, self.steps)) is None:
                continue
            nearby = nearby or self._reference([random.nudged(value) for value in values], real=True)[1]
            if difference(old, new, max(self.tolerance, _rounding(old, nearby[index]))):
                return f"the replacement for `{name}` differs: {problem}"
        return None

    def _reference(self, values: Sequence[Any], real: bool) -> tuple[list[Any], list[Any]]:
        try:
            operands = self.lead_in(values)
            with draws_undone(self.old.nodes):
                return operands, self.old(operands, None if real else _stop_at_overflow)
        except MustNotRun as refusal:
            raise NoReference(str(refusal)) from refusal
        except Exception as error:
            raise NoReference(f"the matched nodes fail on the example values: {first_line(error)}") from error


def _stop_at_overflow(node: fx.Node, result: Any) -> None:
    """Elsewhere than after a logarithm, minus infinity is more likely a mask than a number out of range."""
    for item in leaves(result):
        if has_data(item) and item.is_floating_point():
            infinite = torch.isinf if op_name(node).startswith("log") else torch.isposinf
            if infinite(item.float() if item.element_size() == 1 else item).any():
                raise OverflowError


def _rounding(result: Any, nearby: Any) -> float:
    """The share of a result that rounding can explain: much, where terms cancel or a softmax is steep."""
    if not torch.is_tensor(result) or not tolerance_for(result.dtype) or result.shape != nearby.shape:
        return 0.0
    moved, scale = largest_error(result, nearby)
    return _ROUNDING_STEPS * moved / scale if scale else 0.0


def _read_by(nodes: Sequence[fx.Node], rewrite: Rewrite) -> list[fx.Node]:
    inside = set(nodes)
    sources = [*(source for node in nodes for source in node.all_input_nodes), *rewrite.inputs.values()]
    return [source for source in dict.fromkeys(sources) if source not in inside]


def upstream_of(rewrite: Rewrite) -> list[fx.Node]:
    """The nodes before a match from which a pass may have learnt, say, that a value is positive."""
    members = rewrite.boundary.members
    # A replacement that reads other values than the match does relies on how the two are related.
    related = not {source for node in members for source in node.all_input_nodes} >= {
        *rewrite.inputs.values()
    }
    pending = sorted(_read_by(members, rewrite))
    seen = {*members, *pending}
    found: list[fx.Node] = []
    while pending and len(found) < _MAX_UPSTREAM:
        node = pending.pop()
        if not effects.is_call(node) or not effects.is_pure(node) or "fixed" in node.meta:
            continue
        if not related and any(word in op_name(node) for word in _ARBITRARY):
            continue
        if any(source in members for source in node.all_input_nodes):
            continue
        found.append(node)
        for source in set(node.all_input_nodes) - seen:
            seen.add(source)
            bisect.insort(pending, source)
    return sorted(found)
