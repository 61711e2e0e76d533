"""Tensors that loops compute, as rules for their elements. None ever changes, and none says what is stored."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxfusion.ir.literals import leaves
from fxfusion.targets.codegen.ir.expressions import ROUNDINGS, A, Expression
from fxfusion.targets.codegen.ir.memory import Address, held_at
from fxfusion.targets.codegen.ir.sizes import Index, Size, dense_strides, dot, unravel

Order = Sequence[int]  # the axes from outermost to innermost
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: list[Size]
    dtype: torch.dtype
    # Tensors are scheduled as they were made.
    serial: int = field(default_factory=_serials.__next__, init=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def constant(self) -> torch.Tensor | None:
        return None

    @property
    def sources(self) -> list[Tensor]:
        return [each for each in leaves([*vars(self).values()][3:]) if isinstance(each, Tensor)]


@dataclass(frozen=True, eq=False)
class InMemory(Tensor):
    address: Address
    strides: Index

    @property
    def constant(self) -> torch.Tensor | None:
        return self.address.buffer.data


@dataclass(frozen=True, eq=False)
class Pointwise(Tensor):
    """A formula of tensors and numbers, which are broadcast, and each converted to its kind."""

    formula: Expression
    operands: Sequence[Any]
    kinds: Sequence[torch.dtype]


@dataclass(frozen=True, eq=False)
class Retyped(Tensor):
    """The numbers of x, which both dtypes hold exactly. Its constant keeps the dtype of x."""

    x: Tensor

    @property
    def constant(self) -> torch.Tensor | None:
        return self.x.constant


@dataclass(frozen=True, eq=False)
class Moved(Tensor):
    """Each element is the one of x at ``source(index)``."""

    x: Tensor
    source: Callable[[Index], Index]
    order: Callable[[Order], Order]  # in which it is cheapest to walk, given that of x


@dataclass(frozen=True, eq=False)
class Joined(Tensor):
    pieces: Sequence[Tensor]
    axis: int
    is_stack: bool = False


@dataclass(frozen=True, eq=False)
class Padded(Tensor):
    """x, from ``before`` on along the axis, and ``number`` around it."""

    x: Tensor
    axis: int
    before: Size
    number: Any


@dataclass(frozen=True, eq=False)
class Filled(Tensor):
    number: Any


@dataclass(frozen=True, eq=False)
class Counting(Tensor):
    number: Callable[[Index], Size]


@dataclass(frozen=True, eq=False)
class LookedUp(Tensor):
    """``places(index)`` gives the index into the index tensors, and that into x, but for the axes that they give."""

    x: Tensor
    indices: Mapping[int, Tensor]
    places: Callable[[list[Size]], tuple[Index, list[Size]]]
    wraps: bool = False  # a negative index counts from the end
    keeps_order: bool = False  # it has the axes of x, and is best walked as x is


class Use(enum.Enum):
    REREAD = enum.auto()  # more than once, so it is stored unless it is cheap
    STORED = enum.auto()
    STORED_BY_ROWS = enum.auto()  # by the loop over the rows, of which it has one number each


@dataclass(frozen=True, eq=False)
class Hinted(Tensor):
    """x itself, and how a form is going to use it."""

    x: Tensor
    use: Use


def hinted(x: Tensor, use: Use) -> Tensor:
    return Hinted(x.shape, x.dtype, x, use)


def reread(x: Tensor) -> Tensor:
    return hinted(x, Use.REREAD)


def dense(address: Address, shape: Index) -> InMemory:
    return InMemory(list(shape), address.buffer.dtype, address, dense_strides(shape))


def constant(data: torch.Tensor) -> InMemory:
    return InMemory(list(data.shape), data.dtype, held_at(data), data.stride())


def pointwise(formula: Expression, *operands: Any, dtype: torch.dtype, within: Any = None) -> Pointwise:
    """The operands are converted to ``within``, which may list a dtype for each, or else to ``dtype``."""
    shapes = [each.shape for each in operands if isinstance(each, Tensor)]
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    shape = [next((size for size in sizes if size != 1), 1) for sizes in columns][::-1]
    kinds = within if isinstance(within, list) else [within or dtype] * len(operands)
    return Pointwise(shape, dtype, formula, operands, kinds)


def widened(x: Tensor) -> Tensor:
    return Retyped(x.shape, torch.float32, x) if x.dtype in ROUNDINGS else x


def as_given(x: Tensor) -> Tensor:
    """Undoes ``widened``."""
    return x.x if isinstance(x, Retyped) else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in (x.dtype, as_given(x).dtype):
        return x if dtype == x.dtype else as_given(x)
    return widened(x) if x.dtype in ROUNDINGS and dtype == torch.float32 else pointwise(A, x, dtype=dtype)


def moved(x: Tensor, shape: Index, source: Callable[[Index], Index], order: Any = None) -> Tensor:
    kept = (lambda old: old) if len(shape) == x.ndim else lambda old: range(len(shape))
    return Moved(list(shape), x.dtype, x, source, order or kept)


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    back = [list(axes).index(axis) for axis in range(x.ndim)]
    shape = [x.shape[axis] for axis in axes]
    return moved(
        x, shape, lambda index: [index[axis] for axis in back], lambda old: [back[axis] for axis in old]
    )


def transposed(x: Tensor) -> Tensor:
    return permuted(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def expanded(x: Tensor, shape: Index) -> Tensor:
    if x.shape == list(shape):
        return x
    added = len(shape) - x.ndim
    return moved(
        x, shape, lambda index: index[added:], lambda old: [*range(added), *(a + added for a in old)]
    )


def resized(shape: Index, axis: int, size: Size) -> list[Size]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def shifted(x: Tensor, axis: int, size: Size, source: Callable[[Size], Size]) -> Tensor:
    return moved(x, resized(x.shape, axis, size), lambda index: resized(index, axis, source(index[axis])))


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

    def order(old: Order) -> Order:
        by_order = sorted(groups, key=lambda group: max(map(list(old).index, group[0]), default=0))
        longer = [axis for _, new in by_order for axis in new]
        return [*(axis for axis in range(len(shape)) if axis not in longer), *longer]

    return moved(x, shape, source, order)


def _matching_groups(old: Index, new: Index) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    ends = {math.prod(new[: axis + 1]): place + 1 for place, axis in enumerate(news)}
    cuts = [(place + 1, ends.get(math.prod(old[: axis + 1]))) for place, axis in enumerate(olds[:-1])]
    bounds = [(0, 0), *((i, j) for i, j in cuts if j is not None), (len(olds), len(news))]
    return [(olds[i0:i1], news[j0:j1]) for (i0, j0), (i1, j1) in itertools.pairwise(bounds)]


def padded(x: Tensor, axis: int, before: Size, after: Size, number: Any = 0) -> Tensor:
    """A negative width cuts."""
    if before == after == 0:
        return x
    return Padded(resized(x.shape, axis, before + x.shape[axis] + after), x.dtype, x, axis, before, number)
