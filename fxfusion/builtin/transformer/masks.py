"""Gathers all that is done to attention's scores into one scale and one mask.

The mask is what the same steps make of scores that are zero. But the model replaces a score by a fill, where the
fused kernel adds to it. That shows in these cases:

- A row is masked throughout by a finite number. The model loses its scores, so it gets a zero query.
- A row is -inf throughout. The model gives NaN and the kernel zeros, so that row of the mask becomes NaN.
- A key that no query sees is not finite. It becomes zero.
- Real scores can be as low as the fill. Each key is then given twice: as it is, and as zeros for the fill.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from fxfusion import Value
from fxfusion.builtin.transformer.operands import is_one, number
from fxfusion.errors import Refused

_WEAKEST_FILL = -9984.0  # -10,000, as bfloat16 holds it
_SURE_FILL = -1e7  # scores of this size have no digit left behind the point, so their softmax is noise
_DEEPEST_BIAS = -1000.0  # an addend that stays above this masks nothing
_OVERWHELMING = -1e30  # adding a score to this changes nothing, in any dtype that holds it
_SCORE_RANGE = 32.0  # scores are lost where the gap between numbers is this wide


def _known(operand: Any) -> float:
    if (known := number(operand)) is None:
        raise Refused("a fill or a coefficient of the scores is not a known number")
    return known


def _only_shrinks(factor: Any) -> bool:
    known = factor.constant if isinstance(factor, Value) else None
    return known is not None and bool((known.abs() <= 1).all())


def _filled_where(x: Any, condition: Any, number: float) -> Any:
    known = condition.constant
    return x if known is not None and not known.any() else x.masked_fill(condition, number)


@dataclass
class Terms:
    """``scale * (query @ key.mT) + bias``, with -inf wherever one of ``allowed`` is false."""

    query: Any
    scale: float
    bias: Any = None
    allowed: list[Any] = field(default_factory=list)
    # Each fill's condition, and whether that keeps the scores.
    filled: list[Any] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)  # the finite ones, as later scales leave them
    may_add_mask: bool = False
    precision: float = 0.0  # the coarsest that the bias has had

    def apply(self, step: Value, scores: Value | None, align: Callable[[Value], Any]) -> None:
        """Does what ``step`` does to ``scores``. ``align`` gives an operand the four axes of the fused op."""
        if self.bias is not None:
            self.bias = self.bias.to(step.dtype)
        given = step.arguments
        other = given.get("other" if given.get("input") is scores else "input")
        if step.op in ("mul", "div"):
            self._scale(other, step.op == "div", align)
        elif step.op in ("add", "sub"):
            self._add(other, _known(given["alpha"]) * (1 if step.op == "add" else -1), step.dtype, align)
        elif step.op == "baddbmm":
            self._scale(_known(given["alpha"]), False, align)
            if beta := _known(given["beta"]):  # otherwise the addend is never read, and may be uninitialised
                self._add(given["input"], beta, step.dtype, align)
        elif step.op == "masked_fill":
            self._fill(align(given["mask"]), False, _known(given["value"]), step.dtype)
        elif step.op == "where":
            self._fill(align(given["condition"]), given["input"] is scores, _known(other), step.dtype)
        if self.bias is not None:
            self.precision = max(self.precision, torch.finfo(step.dtype).eps)

    def _scale(self, operand: Any, divides: bool, align: Callable[[Value], Any]) -> None:
        known = number(operand)
        if (self.allowed or self.fills) and not (known is not None and known > 0):
            raise Refused("the masked scores are scaled by something that may not be positive")
        if known is not None:
            if known == 0 or not math.isfinite(known):
                raise Refused(f"the scores are scaled by {known}")
            factor = 1 / known if divides else known
            self.scale *= factor
            self.fills = [fill * factor for fill in self.fills]
        else:
            factor = align(operand) if isinstance(operand, Value) else operand
            if isinstance(factor, Value) and not is_one(factor.shape[-1]):
                raise Refused("the scale differs from key to key")
            factor = 1 / factor if divides else factor
            if self.query.dtype == torch.float16 and not _only_shrinks(factor):
                raise Refused("the scale would move to the queries, which could overflow torch.float16")
            self.query = (self.query * factor).to(self.query.dtype)
        if self.bias is not None and known != 1:
            self.bias = self.bias * factor

    def _add(self, operand: Any, times: float, dtype: torch.dtype, align: Callable[[Value], Any]) -> None:
        if not isinstance(operand, Value):
            if (shift := number(operand)) is not None and abs(shift * times) < -_DEEPEST_BIAS:
                return  # a softmax does not see a shift of all its scores
            raise Refused("a number is added that may swamp the scores")
        addend = align(operand).to(dtype)
        addend = addend if times == 1 else addend * times
        known = addend.constant
        self.may_add_mask |= known is None or bool((known < _DEEPEST_BIAS).any())
        self.bias = addend if self.bias is None else self.bias + addend

    def _fill(self, condition: Any, keeps: bool, fill: float, dtype: torch.dtype) -> None:
        """``keeps`` if the condition is true where the scores stay."""
        self.filled.append((condition, keeps))
        if fill == -math.inf and not self.fills:
            self.allowed.append(condition if keeps else ~condition)
            return
        if fill != -math.inf:
            self.fills.append(fill)
        self._merge_allowed(dtype)
        rest = self._bias_or_zero(condition, dtype)
        self.bias = torch.where(condition, rest, fill) if keeps else torch.where(condition, fill, rest)

    def _bias_or_zero(self, condition: Any, dtype: torch.dtype) -> Any:
        return torch.zeros_like(condition, dtype=dtype) if self.bias is None else self.bias

    def _merge_allowed(self, dtype: torch.dtype) -> None:
        if self.allowed:
            allowed = reduce(torch.logical_and, self.allowed)
            self.bias, self.allowed = torch.where(allowed, self._bias_or_zero(allowed, dtype), -math.inf), []

    def operands(
        self, keys: Any, values: Any, frozen: bool, shares_tokens: bool
    ) -> tuple[Any, Any, Any, Any]:
        """The query, keys, values and mask of the fused op."""
        if not all(fill <= _WEAKEST_FILL for fill in self.fills):
            raise Refused("the fill is not negative enough to be a mask")
        if self.filled and not shares_tokens:
            keys = _filled_where(keys, self._hidden().all(-2, keepdim=True).mT, 0)
        if self.bias is None:
            allowed = reduce(torch.logical_and, self.allowed) if self.allowed else None
            if allowed is None or (allowed.constant is not None and allowed.constant.any(-1).all()):
                return self.query, keys, values, allowed
        self._merge_allowed(self.query.dtype if self.bias is None else self.bias.dtype)
        sure = max(_SURE_FILL, torch.finfo(self.bias.dtype).min)
        if any(fill > sure for fill in self.fills) and not self.may_add_mask:
            return self._with_fills_apart(keys, values)
        query, mask = self._query_and_mask(frozen, shares_tokens)
        if self.may_add_mask or len(self.fills) < len(self.filled):
            mask = _filled_where(mask, mask.amax(-1, keepdim=True) == -math.inf, math.nan)
        return query, keys, values, mask

    def _hidden(self) -> Any:
        return reduce(
            torch.logical_or, [~condition if keeps else condition for condition, keeps in self.filled]
        )

    def _with_fills_apart(self, keys: Any, values: Any) -> tuple[Any, Any, Any, Any]:
        hidden, bias = self._hidden(), self.bias - self.bias.amax(-1, keepdim=True)
        halves = torch.where(hidden, -math.inf, bias), torch.where(hidden, bias, -math.inf)
        mask = torch.cat([half.expand(-1, -1, -1, keys.shape[-2]) for half in halves], -1).to(keys.dtype)
        query = _filled_where(self.query, hidden.all(-1, keepdim=True), 0)
        return query, torch.cat([keys, torch.zeros_like(keys)], -2), torch.cat([values, values], -2), mask

    def _query_and_mask(self, frozen: bool, shares_tokens: bool) -> tuple[Any, Any]:
        query, bias, weakest = self.query, self.bias, max(self.fills, default=-math.inf)
        # The kernel adds the mask in float32 or wider, and its backward pass needs a mask of moderate size.
        recast = bias.dtype != query.dtype or not frozen
        rounds_differently = self.may_add_mask and self.precision > torch.finfo(torch.float32).eps
        hides_queries = weakest > _OVERWHELMING or (self.fills and not shares_tokens)
        if not (recast or rounds_differently or hides_queries):
            return query, bias
        swamping = -_SCORE_RANGE / max(self.precision, torch.finfo(bias.dtype).eps)
        highest = bias.amax(-1, keepdim=True)
        lost = highest <= max(swamping, weakest / 2)
        if weakest > _OVERWHELMING and not self.may_add_mask:
            # Added to a high score, the fill might not hide it.
            bias = bias.masked_fill((bias <= weakest / 2) & ~lost, -math.inf)
        if lost.constant is not None and not lost.constant.any():
            return query, bias.to(query.dtype)
        if self.may_add_mask and not frozen:
            raise Refused("an added mask may cover a whole row, where the fused op has other gradients")
        if self.may_add_mask and weakest > swamping:
            raise Refused("an added mask may leave the filled scores as the highest of a row")
        return query.masked_fill(lost, 0), (bias - highest).to(query.dtype) if recast else bias
