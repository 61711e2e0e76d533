"""Calls that give their operand back."""

from functools import partial
from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    one_of,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.axes import order_of
from fxfusion.builtin.calls import is_typed
from fxfusion.ir.constants import plain
from fxfusion.ir.observers import zero_sign_is_observed

_FILLS = {0: ("zeros", "zeros_like", "new_zeros"), 1: ("ones", "ones_like", "new_ones")}


@REG_FUSION_PASS(name="builtin.RemoveNoOps")
class RemoveNoOps(PatternFusionPass):
    """x + 0, x - 0, x * 1, x / 1, x ** 1, dropout in eval mode, and views, pads, casts and copies that change
    nothing are x.

    The result has the shape, dtype and device of x. A copy stays if it or x is written to, or if the caller
    would get memory that something else holds. An added zero stays unless every later op is known not to tell
    -0.0 from 0.0.
    """

    cleans_up = True

    @pattern
    def idle(self, x: Value, number: Any) -> Any:
        zero, one = only_if(number, partial(_is_all, 0)), only_if(number, partial(_is_all, 1))
        idle = one_of(
            only_if(call(["add", "sub"], x, zero), _may_lose_the_sign_of_zero),
            call(["mul", "pow"], x, one),
            call("div", x, one, rounding_mode=None),
            call("cat", [x]),
            only_if(call(ops.DROPOUT, x), lambda y: y["train"] is False or _is_all(0, y["p"])),
            only_if(call(["pad", "constant_pad_nd"], x), lambda y: all(_is_all(0, n) for n in y["pad"])),
            only_if(call(ops.TRANSPOSE, x), lambda y: y.is_tensor and order_of(y) == list(range(y.ndim))),
            only_if(call(ops.RESHAPE | ops.REPEAT | {"slice", "to", "clone"}, x), _keeps_type_and_format),
        )
        return only_if(idle, is_typed)

    def meet_requirements(self, match: Match) -> Any:
        same = _same_type(match["x"], match.outputs[0])
        return same or Reject("the other operand changes the result's shape or dtype")

    def replacement(self, match: Match) -> Any:
        return match["x"]


def _is_all(number: int, operand: Any) -> bool:
    if not isinstance(operand, Value):
        return type(operand) in (int, float) and operand == number
    if operand.op in _FILLS[number]:
        return not operand.is_written
    known = plain(operand.constant)  # a read-only tensor is slow
    if known is None or known.numel() == 0:
        return False
    # The first element rules out nearly every real weight without reading the rest.
    return bool(known[(0,) * known.ndim] == number and (known == number).all())


def _may_lose_the_sign_of_zero(y: Value) -> Any:
    has_sign = y.dtype.is_floating_point or y.dtype.is_complex
    return not (has_sign and zero_sign_is_observed(y)) or Reject(
        "a later op tells -0.0 from 0.0, or may do so"
    )


def _keeps_type_and_format(y: Value) -> bool:
    return _same_type(y["input"], y) and y.arguments.get("memory_format") is None


def _same_type(x: Value, y: Value) -> bool:
    # The shapes come last, as dynamic ones are slow to read.
    return (x.ndim, x.dtype) == (y.ndim, y.dtype) and same_shape(x.shape, y.shape) and x.device == y.device
