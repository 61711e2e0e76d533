"""The two sides of one rewrite, as functions of the same inputs."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import fx

from fxfusion.diagnostics.build_time import MustNotRun
from fxfusion.diagnostics.dry_run import DryRun
from fxfusion.diagnostics.gradients import (
    Gradients,
    allowed_error,
    gradient_errors,
    passes_gradient,
    weighted_gradients,
)
from fxfusion.diagnostics.narrow import Roundings, Wide, is_within_rounding, widened
from fxfusion.diagnostics.noise import ExactOps
from fxfusion.diagnostics.observation import copied
from fxfusion.diagnostics.program import Program
from fxfusion.diagnostics.random_values import HALF_PRECISION_SCALES, SCALES, RandomValues, possible_indices
from fxfusion.errors import first_line
from fxfusion.ir import aliasing, effects
from fxfusion.ir.constants import has_data
from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import op_name
from fxfusion.rewriting import writes
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.support.comparison import (
    are_alike,
    difference,
    drift,
    drift_for,
    gain_error,
    largest_error,
    tolerance_for,
)

_MAX_UPSTREAM = 64
_ROUNDING_STEPS = 4  # how many times the effect of the inputs' last bit is put down to rounding
_DRIFT_STEPS = 2  # the same in the L2 norm, for results in 16 bits
_ANOTHER_PLACE = 1e-2  # a share of each value
# No pass can know anything about the values that these give.
_ARBITRARY = ("conv", "linear", "matmul", "addmm", "baddbmm", "einsum", "embedding", "_norm", "attention")


class NoReference(Exception):
    """The matched nodes themselves fail or overflow on these values, or must not run."""


class Trial:
    """With ``upstream``, both sides start that much earlier in the graph. ``alone`` is that of DryRun."""

    def __init__(
        self,
        rewrite: Rewrite,
        tolerance: float | None,
        upstream: Sequence[fx.Node] = (),
        steps: int = 0,
        alone: bool = False,
        gradients: bool = False,
    ) -> None:
        self.steps, self._alone, self._gradients = steps, alone, gradients
        self._declared = tolerance or 0.0
        graph, boundary, pairs = rewrite.graph, rewrite.boundary, [*rewrite.pairs, *_kept_writes(rewrite)]
        # A view that stays must be taken again, so that a write through it reaches the operand.
        members = sorted(boundary.matched) if boundary.effects else boundary.members
        self._results = [old for old, _ in pairs]
        self._writes = any(map(effects.written_operands, (*members, *rewrite.body.barriers)))
        self.names = [aliasing.label(old) for old in self._results]
        # The results of an autocast region are no more precise than the dtype that it computes in.
        self.tolerance = max([tolerance or 0.0, *map(tolerance_for, graph.autocast.values())])
        self._read = read = _read_by(members, rewrite)
        self.inputs = [node for node in _read_by([*upstream, *members], rewrite) if node not in upstream]
        self.lead_in = Program(graph, self.inputs, upstream, read)
        self.old = Program(graph, read, members, self._results)
        self.new = Program(rewrite.body, rewrite.inputs, rewrite.new_nodes, [new for _, new in pairs])
        self.indices = possible_indices([*upstream, *members, *rewrite.new_nodes], rewrite.inputs)
        position = {node: index for index, node in enumerate(read)}
        self.new_operands = [position[outer] for outer in rewrite.inputs.values()]

    def scales(self, values: Sequence[Any]) -> Sequence[float]:
        """Those at which to draw random values."""
        half = any(torch.is_tensor(x) and x.is_floating_point() and x.element_size() < 4 for x in values)
        return HALF_PRECISION_SCALES if half or self.old.autocast else SCALES

    def difference(self, values: Sequence[Any], random: RandomValues, real: bool) -> str | None:
        """How the replacement differs from the matched nodes on these values of ``inputs``, if it does."""
        operands, expected = self._reference(values, real)
        try:
            with DryRun(alone=self._alone):
                actual = self.new(self._own([operands[index] for index in self.new_operands]))
        except MustNotRun as refusal:
            raise NoReference(str(refusal)) from refusal
        except Exception as error:
            return f"the replacement raises {type(error).__name__}: {first_line(error)}"
        nearby: list[list[Any]] = []
        for index, (name, old, new) in enumerate(zip(self.names, expected, actual)):
            if (problem := self._problem(old, new)) is None:
                continue
            with DryRun(alone=self._alone), Roundings() as roundings:
                narrowest = roundings.of(self.old(self._own(operands))[index])
            if is_within_rounding(old, new, narrowest, partial(self._wide, operands, index)):
                continue
            nearby = nearby or [
                self._reference(each, real=True)[1] for each in zip(*map(random.nudged, values))
            ]
            others = [results[index] for results in nearby]
            if self._is_rounding(old, new, others, narrowest):
                continue
            with ExactOps():
                exact = self._reference(values, real=True)[1][index]
            if not self._is_rounding(old, new, [*others, exact], narrowest):
                return f"the replacement for `{name}` differs: {problem}"
        # Real values may lie right on a kink, where the two sides are free to differ.
        return self._gradient_difference(operands, random) if self._gradients and not real else None

    def _wide(self, operands: list[Any], index: int) -> Any:
        with suppress(Exception), DryRun(alone=self._alone), Wide():  # a kernel may insist on its dtypes
            return self.old(widened(copied(operands)))[index]

    def _own(self, operands: list[Any]) -> list[Any]:
        return copied(operands) if self._writes else operands  # type: ignore[no-any-return]

    def allowed_drift(self) -> float:
        vals = leaves([node.meta.get("val") for node in (*self._read, *self.old.nodes)])
        dtypes = {torch.float16, *self.old.autocast.values(), *(x.dtype for x in vals if torch.is_tensor(x))}
        return max(self._declared, *(drift_for(dtype) for dtype in dtypes if dtype.is_floating_point))

    def _problem(self, old: Any, new: Any) -> str | None:
        if problem := difference(old, new, self.tolerance, self.steps):
            return problem
        if (moved := drift(old, new)) and moved > (allowed := self.allowed_drift()):
            return f"the error is {moved:.3g} of the reference in the L2 norm; the tolerance is {allowed:.3g}"
        return None

    def _reference(self, values: Sequence[Any], real: bool) -> tuple[list[Any], list[Any]]:
        try:
            with DryRun(alone=self._alone):
                operands = self.lead_in(values)
                return operands, self.old(self._own(operands), None if real else _stop_at_overflow)
        except MustNotRun as refusal:
            raise NoReference(str(refusal)) from refusal
        except Exception as error:
            raise NoReference(f"the matched nodes fail on the example values: {first_line(error)}") from error

    def _is_rounding(self, old: Any, new: Any, nearby: list[Any], narrowest: torch.dtype | None) -> bool:
        """Whether the inputs' last bit can explain it: where terms cancel, or a value lies at a threshold."""
        if not all(are_alike(old, other) for other in (new, *nearby)):
            return False
        if not tolerance_for(old.dtype):
            flips = sum(int((old != other).sum()) for other in nearby)
            return int((old != new).sum()) <= _ROUNDING_STEPS * flips
        if drift(old, new) > self.allowed_drift() + _DRIFT_STEPS * max(drift(old, x) for x in (old, *nearby)):
            return False
        if narrowest and gain_error(old, new) > max(
            self._declared, drift_for(narrowest)
        ) + _DRIFT_STEPS * max(gain_error(old, x) for x in (old, *nearby)):
            return False
        moved, scale = max((largest_error(old, other) for other in nearby), default=(0.0, 0.0))
        return bool(scale) and not difference(old, new, max(self.tolerance, _ROUNDING_STEPS * moved / scale))

    def _gradient_difference(self, operands: list[Any], random: RandomValues) -> str | None:
        """A value that rounding has moved across a kink is somewhere else the second time."""
        if not self._wrong_gradient(operands):
            return None
        return self._wrong_gradient([random.nudged(value, _ANOTHER_PLACE)[0] for value in operands])

    def _wrong_gradient(self, operands: list[Any]) -> str | None:
        try:
            expected = self._gradients_of(self.old, operands, range(len(operands)))
            actual = self._gradients_of(self.new, operands, self.new_operands)
        except (RuntimeError, MustNotRun):
            return None  # an op without a backward says so itself, if one is ever asked for
        for node, error in gradient_errors(expected, actual).items():
            allowed = max(self.tolerance, *(allowed_error(x.dtype) for x in expected.values()))
            if error > allowed and passes_gradient(node, self._results):
                return f"the gradient for `{node.name}` is off by {error:.3g} of its norm"
        return None

    def _gradients_of(self, side: Program, operands: list[Any], taken: Sequence[int]) -> Gradients:
        with torch.inference_mode(False), DryRun(alone=self._alone):
            sources = {
                node: x.detach().clone().requires_grad_()
                for node, x in zip(self._read, operands)
                if has_data(x) and x.is_floating_point() and x.element_size() > 1 and "fixed" not in node.meta
            }
            given = [sources.get(node, x) for node, x in zip(self._read, operands)]
            with torch.enable_grad():  # a leaf cannot be written to
                given = [x.clone() if self._writes and torch.is_tensor(x) else x for x in given]
            return weighted_gradients(
                leaves(side([given[index] for index in taken], gradients=True)), sources
            )


def _kept_writes(rewrite: Rewrite) -> list[tuple[fx.Node, fx.Node]]:
    """The operands that both sides write and that someone may read, as each side knows them."""
    written = writes.matched_writes(rewrite)
    return [
        (outer, inner)
        for inner, outer in rewrite.inputs.items()
        if outer in written and not writes.is_unread(rewrite, outer)
    ]


def _stop_at_overflow(node: fx.Node, result: Any) -> None:
    """Elsewhere than after a logarithm, minus infinity is more likely a mask than a number out of range."""
    for item in leaves(result):
        if has_data(item) and item.is_floating_point():
            infinite = torch.isinf if op_name(node).startswith("log") else torch.isposinf
            if infinite(item.float() if item.element_size() == 1 else item).any():
                raise OverflowError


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
        if (
            not effects.is_call(node)
            or not effects.is_pure(node)
            or "fixed" in node.meta
            or op_name(node) == "updated"
        ):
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
