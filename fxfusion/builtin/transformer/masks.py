"""Gathers all that is done to attention's scores into one scale and one mask.

The mask is what the same steps make of scores that are zero. That is exact except in a row that is masked
throughout by a finite number: there the model loses its scores, to the fill or to rounding, and the fused
kernel may not. Such rows get zero queries.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from fxfusion import Reject, Value
from fxfusion.builtin.transformer.operands import is_one, number
from fxfusion.builtin.transformer.scores import Step

WEAKEST_FILL = -9984.0  # -10,000, as bfloat16 holds it
_DEEPEST_BIAS = -1000.0  # an addend that stays above this masks nothing
_OVERWHELMING = -1e30  # adding a score to this changes nothing, in any dtype that holds it
_SCORE_RANGE = 32.0  # scores are lost where the gap between numbers is this wide


def _only_shrinks(factor: Any) -> bool:
    known = factor.constant if isinstance(factor, Value) else None
    return known is not None and bool((known.abs() <= 1).all())


@dataclass
class Terms:
    """``scale * (query @ key.mT) + bias``, with -inf wherever one of ``allowed`` is false."""

    query: Any
    scale: float
    bias: Any = None
    allowed: list[Any] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)  # the finite ones, as later scales leave them
    may_add_mask: bool = False
    precision: float = 0.0  # the coarsest that the bias has had

    def apply(self, step: Step, align: Callable[[Value], Any]) -> Reject | None:
        """``align`` gives one of the step's operands the four axes that the fused op works on."""
        dtype, problem = step.node.dtype, None
        if self.bias is not None:
            self.bias = self.bias.to(dtype)
        if step.kind in ("mul", "div"):
            problem = self._scale(step, align)
        elif step.kind == "add":
            problem = self._add(step, align)
        elif step.kind != "copy":
            self._fill(step, align(step.operand))
        if self.bias is not None:
            self.precision = max(self.precision, torch.finfo(dtype).eps)
        return problem

    def _scale(self, step: Step, align: Callable[[Value], Any]) -> Reject | None:
        known = number(step.operand)
        if (self.allowed or self.fills) and not (known is not None and known > 0):
            return Reject("the masked scores are scaled by something that may not be positive")
        if known is not None:
            if known == 0 or not math.isfinite(known):
                return Reject(f"the scores are scaled by {known}")
            factor = known if step.kind == "mul" else 1 / known
            self.scale *= factor
            self.fills = [fill * factor for fill in self.fills]
        else:
            factor = align(step.operand) if isinstance(step.operand, Value) else step.operand
            if isinstance(factor, Value) and not is_one(factor.shape[-1]):
                return Reject("the scale differs from key to key")
            factor = factor if step.kind == "mul" else 1 / factor
            if self.query.dtype == torch.float16 and not _only_shrinks(factor):
                return Reject("the scale would move to the queries, which could overflow torch.float16")
            self.query = (self.query * factor).to(self.query.dtype)
        if self.bias is not None and known != 1:
            self.bias = self.bias * factor
        return None

    def _add(self, step: Step, align: Callable[[Value], Any]) -> Reject | None:
        if not isinstance(step.operand, Value):
            shift = number(step.operand)
            is_small = shift is not None and abs(shift * step.amount) < -_DEEPEST_BIAS
            # A softmax does not see a shift of all its scores.
            return None if is_small else Reject("a number is added that may swamp the scores")
        addend = align(step.operand).to(step.node.dtype)
        addend = addend if step.amount == 1 else addend * step.amount
        known = addend.constant
        self.may_add_mask |= known is None or bool((known < _DEEPEST_BIAS).any())
        self.bias = addend if self.bias is None else self.bias + addend
        return None

    def _fill(self, step: Step, condition: Any) -> None:
        if step.amount == -math.inf and not self.fills:
            self.allowed.append(condition if step.kind == "keep" else ~condition)
            return
        if step.amount != -math.inf:
            self.fills.append(step.amount)
        self._merge_allowed(step.node.dtype)
        rest = self._bias_or_zero(step.node.dtype)
        choices = (rest, step.amount) if step.kind == "keep" else (step.amount, rest)
        self.bias = torch.where(condition, *choices)

    def _bias_or_zero(self, dtype: torch.dtype) -> Any:
        return torch.zeros((), dtype=dtype) if self.bias is None else self.bias

    def _merge_allowed(self, dtype: torch.dtype) -> None:
        if self.allowed:
            allowed = reduce(torch.logical_and, self.allowed)
            self.bias, self.allowed = torch.where(allowed, self._bias_or_zero(dtype), -math.inf), []

    def query_and_mask(self, frozen: bool) -> tuple[Any, Any] | Reject:
        if self.bias is None:
            return self.query, reduce(torch.logical_and, self.allowed) if self.allowed else None
        if not all(fill <= WEAKEST_FILL for fill in self.fills):
            return Reject("the fill is not negative enough to be a mask")
        self._merge_allowed(self.bias.dtype)
        query, bias, weakest = self.query, self.bias, max(self.fills, default=-math.inf)
        # The kernel adds the mask in float32 or wider, and its backward pass needs a mask of moderate size.
        recast = bias.dtype != query.dtype or not frozen
        rounds_differently = self.may_add_mask and self.precision > torch.finfo(torch.float32).eps
        if not (recast or rounds_differently or weakest > _OVERWHELMING):
            return query, bias
        swamping = -_SCORE_RANGE / self.precision
        highest = bias.amax(-1, keepdim=True)
        lost = highest <= max(swamping, weakest / 2)
        if weakest > _OVERWHELMING and not self.may_add_mask:
            # Added to a high score, the fill might not hide it.
            bias = bias.masked_fill((bias <= weakest / 2) & ~lost, -math.inf)
        if lost.constant is not None and not lost.constant.any():
            return query, bias.to(query.dtype)
        if self.may_add_mask and not frozen:
            return Reject("an added mask may cover a whole row, where the fused op has other gradients")
        if self.may_add_mask and weakest > swamping:
            return Reject("an added mask may leave the filled scores as the highest of a row")
        return query.masked_fill(lost, 0), (bias - highest).to(query.dtype) if recast else bias
