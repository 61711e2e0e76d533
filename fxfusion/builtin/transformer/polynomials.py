"""Reads elementwise arithmetic as a polynomial, so that one identity covers every way to bracket it."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from fxfusion import Value, same_shape
from fxfusion.builtin.transformer.operands import is_call, number

# The coefficient for each pair of powers of two variables.
Polynomial = dict[tuple[int, int], float]

ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow")
MAX_DEPTH = 7  # keeps the work for each candidate bounded
_CONSTANT = (0, 0)


class Expansion:
    """Multiplies values out in terms of ``first`` and ``second``, and keeps the calls in ``nodes``."""

    def __init__(self, first: Value, second: Value | None = None) -> None:
        self.first = first
        self.second = second
        self.nodes: list[Value] = []

    def of(self, value: Any, depth: int = MAX_DEPTH) -> Polynomial | None:
        """None if the value depends on anything else, or changes the variables' shape or dtype."""
        if value is self.first or value is self.second:
            return {(1, 0) if value is self.first else (0, 1): 1.0}
        if (known := number(value)) is not None:
            return {_CONSTANT: known}
        if not depth or not is_call(value, *ARITHMETIC):
            return None
        if value.dtype != self.first.dtype or not same_shape(value.shape, self.first.shape):
            return None
        given = value.arguments
        if (left := self.of(given["input"], depth - 1)) is None:
            return None
        if (right := self.of(given.get("other", given.get("exponent", -1)), depth - 1)) is None:
            return None
        self.nodes.append(value)
        return _combine(value.op, given, left, right)


def _combine(op: str, given: dict[str, Any], left: Polynomial, right: Polynomial) -> Polynomial | None:
    if op in ("mul", "neg"):
        return _product(left, right)
    if op in ("add", "sub"):
        if (alpha := number(given["alpha"])) is None:
            return None
        sign = alpha if op == "add" else -alpha
        total = {powers: left.get(powers, 0) + sign * right.get(powers, 0) for powers in left | right}
        return {powers: coefficient for powers, coefficient in total.items() if coefficient}
    if right.keys() != {_CONSTANT} or not (scalar := right[_CONSTANT]):
        return None
    if op == "div":
        return _product(left, {_CONSTANT: 1 / scalar}) if given["rounding_mode"] is None else None
    if scalar not in (2, 3) or len(left) > 1:
        return None
    square = _product(left, left)
    return square if scalar == 2 else _product(square, left)


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            product[i + k, j + m] += a * b
    return dict(product)


def same_terms(found: Polynomial | None, wanted: Polynomial) -> bool:
    return found is not None and found.keys() == wanted.keys()


def same_coefficients(found: Polynomial | None, wanted: Polynomial, rtol: float) -> bool:
    return found is not None and all(math.isclose(found[key], wanted[key], rel_tol=rtol) for key in wanted)
