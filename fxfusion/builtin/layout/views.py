"""Chains of reshapes and transposes in fewer calls."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Value,
    call,
    capture,
    may_outlive,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.axes import VIEWS, long_axes, order_of, permuted, reshaped
from fxfusion.builtin.calls import is_typed
from fxfusion.ir.desc import same_size


def _reshape(x: Value) -> Any:
    return only_if(call(VIEWS, x), _keeps_order)


def _permutation(x: Value) -> Any:
    return only_if(call(VIEWS, x), lambda view: order_of(view) is not None)


def _keeps_order(view: Value) -> bool:
    if view.op in ops.RESHAPE or (order := order_of(view)) is None:
        return view.op in ops.RESHAPE and is_typed(view)
    moved = [order[place] for place in long_axes(view.shape)]
    return moved == sorted(moved)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeReshapes")
class MergeReshapes(PatternFusionPass):
    """A reshape of a reshape is one reshape, or none if it gives the first shape back.

    view, flatten, unflatten, squeeze, unsqueeze and a transpose that only moves axes of size 1 count as
    reshapes. The inner one may copy, so unless the two cancel, it must have no other user.
    """

    recursive = True

    @pattern
    def twice(self, x: Value) -> Any:
        return _reshape(capture("inner", may_outlive(_reshape(x))))

    def meet_requirements(self, match: Match) -> Any:
        cancel = same_shape(match["x"].shape, match.outputs[0].shape)
        return cancel or match["inner"] in match.replaced or SKIP

    def replacement(self, match: Match) -> Any:
        return reshaped(match["x"], match.outputs[0].shape)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeTransposes")
class MergeTransposes(PatternFusionPass):
    """A permutation of a permutation is one permutation, or none if every axis returns to its place.

    permute, transpose, t, T, mT, movedim and a reshape that only moves axes of size 1 count as permutations.
    They are composed by axis and not by size.
    """

    recursive = True

    @pattern
    def twice(self, x: Value) -> Any:
        return _permutation(capture("inner", may_outlive(_permutation(x))))

    def replacement(self, match: Match) -> Any:
        first, second = order_of(match["inner"]), order_of(match.outputs[0])
        return permuted(match["x"], [first[axis] for axis in second])


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeMixedViews")
class MergeMixedViews(PatternFusionPass):
    """A transpose between two reshapes, or a reshape between two transposes, takes two calls and not three.

    The middle call must be able to change places with one of the others, which it can if the transpose keeps
    together the axes that the reshape joins or splits. The first two calls have no other user.
    """

    recursive = True

    @pattern
    def between_reshapes(self, x: Value) -> Any:
        return _reshape(capture("transpose", _permutation(_reshape(x))))

    @pattern
    def between_transposes(self, x: Value) -> Any:
        return _permutation(capture("reshape", _reshape(capture("first", _permutation(x)))))

    def meet_requirements(self, match: Match) -> Any:
        return bool(_shape_and_order(match)) or SKIP

    def replacement(self, match: Match) -> Any:
        shape, order = _shape_and_order(match)
        return reshaped(permuted(reshaped(match["x"], shape), order), match.outputs[0].shape)


def _shape_and_order(match: Match) -> Any:
    """For ``x.reshape(shape).permute(order).reshape(...)`` with one of the two reshapes idle, or None."""
    x, last = match["x"], match.outputs[0]
    if (middle := match.get("transpose")) is not None:
        order = order_of(middle)
        early = _transpose_first(x.shape, order, middle.shape)
        return _reshape_first(middle["input"].shape, order, last.shape) or (early and (x.shape, early))
    before, after = order_of(match["first"]), order_of(last)
    if moved := _reshape_first(x.shape, before, match["reshape"].shape):
        return moved[0], [moved[1][axis] for axis in after]
    early = _transpose_first(match["first"].shape, after, last.shape)
    return early and (x.shape, [before[axis] for axis in early])


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _reshape_first(
    shape: Sequence[Any], order: Sequence[int], target: Sequence[Any]
) -> tuple[list[Any], list[int]] | None:
    """The arguments for which ``x.reshape(...).permute(...)`` is ``x.permute(order).reshape(target)``."""
    if any(same_size(size, 0) for size in shape):
        return None
    long = long_axes(shape)
    read = [axis for axis in order if axis in long]
    counts = itertools.accumulate((shape[axis] for axis in read), operator.mul)
    edges = list(itertools.accumulate(target, operator.mul))
    # A block is a run of the operand's axes that holds just the elements of a run of the target's axes.
    blocks: list[tuple[int, list[int]]] = []
    joined: list[int] = []
    done = 0
    for axis, count in zip(read, counts):
        if joined and long.index(axis) != long.index(joined[-1]) + 1:
            return None
        joined.append(axis)
        ends = [place + 1 for place in range(done, len(target)) if same_size(edges[place], count)]
        if ends:
            blocks.append((joined[0], list(range(done, ends[-1]))))
            joined, done = [], ends[-1]
    if joined or done != len(target):
        return None
    places = [place for _, block in sorted(blocks) for place in block]
    return [target[place] for place in places], _inverse(places)


def _transpose_first(shape: Sequence[Any], order: Sequence[int], result: Sequence[Any]) -> list[int] | None:
    """The order for which ``x.permute(...).reshape(result)`` is ``x.reshape(...).permute(order)``."""
    undone = _reshape_first(result, _inverse(order), shape)
    return _inverse(undone[1]) if undone else None
