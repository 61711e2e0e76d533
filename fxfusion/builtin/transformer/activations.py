"""Written-out activations. Most are outer(x, gate(inner(x))), for two polynomials and one other op."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Match,
    PatternFusionPass,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    pattern,
)
from fxfusion.builtin.transformer.operands import is_call, number
from fxfusion.builtin.transformer.polynomials import (
    ARITHMETIC,
    MAX_DEPTH,
    Expansion,
    Polynomial,
    same_coefficients,
    same_terms,
)

ONE, X, X_CUBED, GATE, X_GATE = (0, 0), (1, 0), (3, 0), (0, 1), (1, 1)
_OUTER_DEPTH = 3


@dataclass(frozen=True)
class Form:
    """``outer(x, gate(inner(x))) = fused(x)``. A gate that clamps has ``bounds``."""

    gates: tuple[str, ...]
    inner: Polynomial
    outer: Polynomial
    fused: Callable[[Any], Any]
    bounds: tuple[float, ...] = ()


class _GatedActivation(FusionBasePass):
    forms: ClassVar[tuple[Form, ...]]

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for form in self.forms:
            for gate in graph.find(*form.gates):
                if is_call(gate, *form.gates) and _bounds(gate) == form.bounds:
                    _fuse(rewriter, form, gate)


def _bounds(gate: Value) -> tuple[float | None, ...]:
    return tuple(number(bound) for name, bound in gate.arguments.items() if name != "input")


def _fuse(rewriter: SubgraphRewriter, form: Form, gate: Value) -> None:
    near_miss = None
    for x in _sources(gate["input"]):
        inside = Expansion(x)
        inner = inside.of(gate["input"])
        if not x.is_floating_point() or not same_terms(inner, form.inner):
            continue
        # Models round these constants, often to five or six digits.
        rtol = 1e-10 if x.dtype == torch.float64 else 2e-5
        for result in _results(gate):
            outside = Expansion(x, gate)
            outer = outside.of(result)
            if not same_terms(outer, form.outer):
                continue
            if same_coefficients(inner, form.inner, rtol) and same_coefficients(outer, form.outer, rtol):
                boundary = SubgraphBoundary([*inside.nodes, gate, *outside.nodes], [x], [result])
                rewriter.replace(boundary, form.fused)
                return
            near_miss = result
    if near_miss is not None:
        rewriter.reject(near_miss, "it has the activation's form, but other constants")


def _sources(value: Value) -> Iterator[Value]:
    """What the value may be a polynomial of. Every path leads there, so one path is enough."""
    for _ in range(MAX_DEPTH):
        yield value
        varying = [source for source in value.inputs if number(source) is None]
        if not varying or not is_call(value, *ARITHMETIC):
            return
        value = varying[0]


def _results(gate: Value) -> Iterator[Value]:
    level = [gate]
    for _ in range(_OUTER_DEPTH + 1):
        yield from level
        level = list({user: None for value in level for user in value.users if is_call(user, *ARITHMETIC)})


_SLOPE = math.sqrt(2 / math.pi)
_CUBIC = _SLOPE * 0.044715
_tanh_gelu = partial(F.gelu, approximate="tanh")
_CLAMPS = ("hardtanh", "clamp")


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.GELU")
class GELU(_GatedActivation):
    """x / 2 * (1 + erf(x / sqrt(2))) is gelu(x), and x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))
    is its tanh approximation, however they are bracketed or multiplied out.

    Every step has the shape and the floating-point dtype of x, and the constants are right to 2 parts in
    100,000 (in float64, to ten digits).
    """

    forms = (
        Form(("erf",), {X: math.sqrt(0.5)}, {X: 0.5, X_GATE: 0.5}, F.gelu),
        Form(("tanh",), {X: _SLOPE, X_CUBED: _CUBIC}, {X: 0.5, X_GATE: 0.5}, _tanh_gelu),
        Form(("sigmoid",), {X: 2 * _SLOPE, X_CUBED: 2 * _CUBIC}, {X_GATE: 1}, _tanh_gelu),
    )


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.Hardswish")
class Hardswish(_GatedActivation):
    """x * relu6(x + 3) / 6, x * clamp(x / 6 + 0.5, 0, 1) and x * hardsigmoid(x) are hardswish(x), however
    they are bracketed.

    Every step has the shape and the floating-point dtype of x.
    """

    forms = (
        Form(_CLAMPS, {X: 1, ONE: 3}, {X_GATE: 1 / 6}, F.hardswish, bounds=(0, 6)),
        Form(_CLAMPS, {X: 1 / 6, ONE: 0.5}, {X_GATE: 1}, F.hardswish, bounds=(0, 1)),
        Form(("hardsigmoid",), {X: 1}, {X_GATE: 1}, F.hardswish),
    )


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.Hardsigmoid")
class Hardsigmoid(_GatedActivation):
    """relu6(x + 3) / 6 and clamp(x / 6 + 0.5, 0, 1) are hardsigmoid(x), however they are bracketed.

    Every step has the shape and the floating-point dtype of x.
    """

    forms = (
        Form(_CLAMPS, {X: 1, ONE: 3}, {GATE: 1 / 6}, F.hardsigmoid, bounds=(0, 6)),
        Form(_CLAMPS, {X: 1 / 6, ONE: 0.5}, {GATE: 1}, F.hardsigmoid, bounds=(0, 1)),
    )


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.SiLU")
class SiLU(PatternFusionPass):
    """x * sigmoid(x) and x / (1 + exp(-x)) are silu(x).

    x is floating-point.
    """

    @pattern
    def gated(self, x: torch.Tensor) -> Any:
        return torch.sigmoid(x) * x

    @pattern
    def quotient(self, x: torch.Tensor) -> Any:
        return x / (1 + torch.exp(-x))

    def meet_requirements(self, match: Match) -> Any:
        return match["x"].is_floating_point() or Reject("silu takes a floating-point tensor")

    def replacement(self, match: Match) -> Any:
        return F.silu(match["x"])
