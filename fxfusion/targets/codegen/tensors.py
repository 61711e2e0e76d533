"""A tensor as a rule for each of its elements. Nothing is computed until a loop or a kernel needs it in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxfusion.targets.codegen.scalars import Address, Body, Scalar, Undecided
from fxfusion.targets.codegen.sizes import (
    Index,
    Size,
    atoms_in,
    counter,
    dense_strides,
    dot,
    example,
    split_off,
    unravel,
)

Rule = Callable[[Body, Index], Scalar]
DIVIDING_DEPTH = 10  # each quotient or bound in an index multiplies the length of the text inside it


@dataclass(eq=False)
class Tensor:
    shape: list[Size]
    dtype: torch.dtype
    rule: Rule
    order: Sequence[int]  # the axes in the order that is cheapest to walk, outermost first
    cost: int = 0  # of one element, in simple operations beyond a load
    depth: int = 0  # of rules that call rules
    branches: int = 1  # how many loops it takes
    age: int = 0  # the last step that it reads
    call: Any = None  # the graph's node
    constant: Any = None  # the Constant that it is
    parts: list[Any] = field(
        default_factory=list
    )  # the operands of a product, or the axis and pieces of a cat

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    def at(self, body: Body, index: Index) -> Scalar:
        key = self, *(index := [0 if size == 1 else i for size, i in zip(self.shape, index)])
        if key not in body.known:
            body.known[key] = self.rule(body, index)
            body.calls.update({self.call: None} if self.depth and self.call else {})
        return body.known[key]

    def become(self, other: Tensor) -> Tensor:
        """From now on everything that reads this tensor reads the other, which is equal to it."""
        vars(self).update(vars(other), call=self.call)
        return self

    def located(self) -> tuple[Address, list[Size]] | None:
        """The first element and the strides, if the tensor is a view of memory."""
        index = [counter(f"i{axis}", size) for axis, size in enumerate(self.shape)]
        try:
            element = self.at(Body(), index)
        except Undecided:
            return None
        if element.formula != "load":
            return None
        (buffer, rest), strides = element.operands[0], []
        for i in index:
            stride, rest = split_off(rest, i)
            strides.append(stride)
        is_plain = not any(each.is_index for size in (rest, *strides) for each in atoms_in(size))
        return (Address(buffer, rest), strides) if is_plain else None


def in_memory(address: Address, shape: Index, strides: Index, age: int = 0) -> Tensor:
    def load(body: Body, index: Index) -> Scalar:
        return body.load(Address(address.buffer, address.offset + dot(index, strides)))

    order = sorted(range(len(shape)), key=lambda axis: -example(strides[axis]) or -math.inf)
    return Tensor(list(shape), address.buffer.dtype, load, order, age=age)


def derived(
    sources: Sequence[Tensor], shape: Index, rule: Rule, cost: int = 0, dtype: Any = None, order: Any = None
) -> Tensor:
    return Tensor(
        list(shape),
        dtype or sources[0].dtype,
        rule,
        range(len(shape)) if order is None else order,
        cost=cost + sum(source.cost for source in sources),
        depth=1 + max((source.depth for source in sources), default=0),
        branches=math.prod(source.branches for source in sources),
        age=max((source.age for source in sources), default=0),
    )


def moved(x: Tensor, shape: Index, source: Callable[[Index], Index], order: Any = None) -> Tensor:
    """Each element is the one of x at ``source(index)``."""
    order = x.order if order is None and len(shape) == x.ndim else order
    result = derived([x], shape, lambda body, index: x.at(body, source(index)), order=order)
    probe = source([counter(f"i{axis}", size) for axis, size in enumerate(shape)])
    if any(each.is_index and each[0] != "i" for size in probe for each in atoms_in(size)):
        result.depth += DIVIDING_DEPTH
    return result


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    back = [list(axes).index(axis) for axis in range(x.ndim)]
    order = [back[axis] for axis in x.order]
    return moved(x, [x.shape[axis] for axis in axes], lambda index: [index[axis] for axis in back], order)


def transposed(x: Tensor) -> Tensor:
    return permuted(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def expanded(x: Tensor, shape: Index) -> Tensor:
    added = len(shape) - x.ndim
    order = [*range(added), *(axis + added for axis in x.order)]
    return x if x.shape == list(shape) else moved(x, shape, lambda index: index[added:], order)


def shifted(x: Tensor, axis: int, size: Size, source: Callable[[Size], Size]) -> Tensor:
    shape = [*x.shape[:axis], size, *x.shape[axis + 1 :]]
    return moved(x, shape, lambda index: [*index[:axis], source(index[axis]), *index[axis + 1 :]])


def reshaped(x: Tensor, shape: Index) -> Tensor:
    if x.shape == list(shape):
        return x
    groups = _matching_groups(x.shape, shape)

    def source(index: Index) -> Index:
        found = [0] * x.ndim
        for old, new in groups:
            flat = dot([index[axis] for axis in new], dense_strides([shape[axis] for axis in new]))
            for axis, i in zip(old, unravel(flat, [x.shape[axis] for axis in old])):
                found[axis] = i
        return found

    by_order = sorted(groups, key=lambda group: max(map(list(x.order).index, group[0]), default=0))
    order = [axis for _, new in by_order for axis in new]
    return moved(x, shape, source, [*(axis for axis in range(len(shape)) if axis not in order), *order])


def _matching_groups(old: Index, new: Index) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    ends = {math.prod(new[: axis + 1]): place + 1 for place, axis in enumerate(news)}
    cuts = [(place + 1, ends.get(math.prod(old[: axis + 1]))) for place, axis in enumerate(olds[:-1])]
    bounds = [(0, 0), *((i, j) for i, j in cuts if j is not None), (len(olds), len(news))]
    return [(olds[i0:i1], news[j0:j1]) for (i0, j0), (i1, j1) in itertools.pairwise(bounds)]


def concatenated(pieces: Sequence[Tensor], axis: int, size: Size | None = None) -> Tensor:
    starts = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]

    def rule(body: Body, index: Index) -> Scalar:
        low, high = 0, len(pieces)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if body.is_below(index[axis], starts[middle]) else (middle, high)
        return pieces[low].at(body, [*index[:axis], index[axis] - starts[low], *index[axis + 1 :]])

    lead = max(pieces, key=lambda piece: (piece.age, example(piece.numel)))
    shape = [*lead.shape[:axis], starts[-1] if size is None else size, *lead.shape[axis + 1 :]]
    result = derived(pieces, shape, rule, order=lead.order)
    result.cost = 2 + max(piece.cost for piece in pieces)
    result.branches, result.parts = sum(piece.branches for piece in pieces), [axis, *pieces]
    return result


def filled(shape: Index, number: Any, dtype: torch.dtype) -> Tensor:
    return derived([], shape, lambda body, index: body.number(number, dtype), dtype=dtype)


def padded(x: Tensor, axis: int, before: Size, after: Size, number: Any = 0) -> Tensor:
    """A negative width cuts."""
    size = x.shape[axis]

    def rule(body: Body, index: Index) -> Scalar:
        i = index[axis] - before
        if body.is_below(i, 0) or not body.is_below(i, size):
            return body.number(number, x.dtype)
        return x.at(body, [*index[:axis], i, *index[axis + 1 :]])

    if before == after == 0:
        return x
    result = derived(
        [x], [*x.shape[:axis], before + size + after, *x.shape[axis + 1 :]], rule, 1, order=x.order
    )
    result.branches += 2
    return result
