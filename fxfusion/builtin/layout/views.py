"""Chains of reshapes and transposes in fewer calls."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    ops,
    same_shape,
)
from fxfusion.builtin.layout.axes import (
    keeps_order,
    long_axes,
    order_of,
    permuted,
    reshaped,
    same_size,
)

_VIEWS = ops.RESHAPE | ops.TRANSPOSE


class _ChainPass(FusionBasePass):
    """Looks at each view of a view, from the front of the graph, so that a whole chain goes in one sweep."""

    recursive = True

    def shortcut(self, inner: Value, outer: Value) -> Callable[[], Any] | None:
        """What computes ``outer`` without ``inner``, if anything does."""
        raise NotImplementedError

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for outer in graph.find(*_VIEWS):
            if outer.erased or not outer.users or (inner := outer["input"]).op not in _VIEWS:
                continue
            if make := self.shortcut(inner, outer):
                nodes = [inner, outer] if len(inner.node.users) == 1 else [outer]
                rewriter.replace(SubgraphBoundary(nodes), lambda *inputs, make=make: make())


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeReshapes")
class MergeReshapes(_ChainPass):
    """A reshape of a reshape is one reshape, or none if it gives the first shape back.

    view, flatten, unflatten, squeeze, unsqueeze and a transpose that only moves axes of size 1 count as
    reshapes. The inner one may copy, so unless the two cancel, it must have no other user.
    """

    def shortcut(self, inner: Value, outer: Value) -> Callable[[], Any] | None:
        if not (keeps_order(outer) and keeps_order(inner)):
            return None
        if len(inner.node.users) > 1 and not same_shape(inner["input"].shape, outer.shape):
            return None
        return partial(reshaped, inner["input"], outer.shape)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeTransposes")
class MergeTransposes(_ChainPass):
    """A permutation of a permutation is one permutation, or none if every axis returns to its place.

    permute, transpose, t, T, mT, movedim and a reshape that only moves axes of size 1 count as permutations.
    They are composed by axis and not by size.
    """

    def shortcut(self, inner: Value, outer: Value) -> Callable[[], Any] | None:
        if (second := order_of(outer)) is None or (first := order_of(inner)) is None:
            return None
        return partial(permuted, inner["input"], [first[axis] for axis in second])


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeMixedViews")
class MergeMixedViews(_ChainPass):
    """A transpose between two reshapes, or a reshape between two transposes, takes two calls and not three.

    The middle call must be able to change places with one of the others, which it can if the transpose keeps
    together the axes that the reshape joins or splits. The first two calls have no other user.
    """

    def shortcut(self, inner: Value, outer: Value) -> Callable[[], Any] | None:
        first = inner["input"]
        if first.op not in _VIEWS or len(first.node.users) > 1 or len(inner.node.users) > 1:
            return None
        x = first["input"]
        if keeps_order(first) and keeps_order(outer) and (order := order_of(inner)):
            if moved := _reshape_first(first.shape, order, outer.shape):
                return partial(_reshape_and_permute, x, *moved)
            if early := _transpose_first(x.shape, order, inner.shape):
                return partial(_permute_and_reshape, x, early, outer.shape)
        if keeps_order(inner) and (before := order_of(first)) and (after := order_of(outer)):
            if moved := _reshape_first(x.shape, before, inner.shape):
                return partial(_reshape_and_permute, x, moved[0], [moved[1][axis] for axis in after])
            if early := _transpose_first(first.shape, after, outer.shape):
                return partial(_permute_and_reshape, x, [before[axis] for axis in early], outer.shape)
        return None


def _reshape_and_permute(x: Value, shape: Sequence[Any], order: Sequence[int]) -> Any:
    return permuted(reshaped(x, shape), order)


def _permute_and_reshape(x: Value, order: Sequence[int], shape: Sequence[Any]) -> Any:
    return reshaped(permuted(x, order), shape)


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
