"""Makes loops. Each is a function of some rows, whose innermost loop the compiler vectorises.

A concatenation or a padding is no branch in that loop: the loop is cut where the answer changes, and each piece gets
a body of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxfusion.targets.codegen.ir.expressions import Expression, Op, Scalar, Variable, Whole, literal
from fxfusion.targets.codegen.ir.loops import Assign, Declare, For, IfBelow, Loop, Statement
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.reductions import Reduction
from fxfusion.targets.codegen.ir.sizes import (
    Index,
    Size,
    atom,
    atoms_in,
    ceil_div,
    counter,
    dense_strides,
    dot,
    example,
    extreme,
    least,
    most,
    never_negative,
    outermost,
    split_off,
    unravel,
)
from fxfusion.targets.codegen.ir.tensors import resized
from fxfusion.targets.codegen.schedule.body import Body, Divided, Undecided
from fxfusion.targets.codegen.schedule.lazy import Lazy

UNROLLED = 7  # innermost axes of at most this many elements are written out
LANES, SHORT_LOOP = 16, 256  # of the widest vector, and where a loop's ragged end matters
SCAN_COST = 8  # of an element that waits for the one before
FEW_ROWS = 4  # with fewer, threads share the innermost axis too
Write = Callable[[Body, Size], None]


class _Branching(Exception):
    """Elements that are written out each have branches of their own, and the number of bodies is their product."""


@dataclass
class RowBody(Body):
    loop: Any = None

    def spell(self, offset: Size) -> Size:
        pitch, rest = self.loop.by_row(offset)
        return atom("r") * pitch + rest


def innermost(
    loop: Loop,
    write: Write,
    extent: Size,
    totals: Sequence[tuple[Op, Variable]] | None = (),
    ends: Any = None,
    make: Any = RowBody,
    may_repeat: bool = False,
    **given: Any,
) -> list[Statement]:
    """The loop over ``j`` in ``range(extent)``, or between ``ends``, in as many pieces as ``write`` needs."""

    def leaf(assumed: dict[Size, bool], j: Size) -> Body:
        body = make(loop.operands, assumed, loop=loop, **given)
        write(body, j)
        loop.calls |= body.calls
        loop.reads_counters |= body.reads_counters or bool(assumed)
        for buffer, offset in body.accesses:
            loop.accesses.setdefault(buffer, {})[offset, outermost(*assumed)] = None
        return body

    def per_element(assumed: dict[Size, bool], j: Size) -> list[Statement]:
        try:
            body = leaf(assumed, j)
        except Undecided as question:
            answers = (per_element(assumed | {question.size: answer}, j) for answer in (True, False))
            return [IfBelow(question.size, 0, *answers)]
        return body.outer + body.inner

    def between(assumed: dict[Size, bool], start: Size, stop: Size) -> list[Statement]:
        if never_negative(start - stop):
            return []
        low, high = extreme(start, highest=False), extreme(stop, highest=True)
        j = counter(
            "j", extent if high is None else high, low if type(low) is int and low > 0 else 0, is_inner=True
        )
        try:
            body = leaf(assumed, j)
        except Undecided as question:
            size = question.size
        else:
            # What is hoisted may lie out of bounds in a row where this piece is empty.
            lanes = _lot(stop - start) if may_repeat else 0
            return [IfBelow(start, stop, [*body.outer, For("j", start, stop, body.inner, totals, lanes)])]
        below, above = assumed | {size: True}, assumed | {size: False}
        slope, rest = split_off(size, j)
        if type(slope) is not int or any(each.is_inner for each in atoms_in(rest)):
            return [For("j", start, stop, per_element(assumed, j))]
        if slope == 0:
            return [IfBelow(size, 0, between(below, start, stop), between(above, start, stop))]
        cut = ceil_div(-rest, slope) if slope > 0 else rest // -slope + 1
        first, second = (below, above) if slope > 0 else (above, below)
        return between(first, start, least(stop, cut)) + between(second, most(start, cut), stop)

    return between({}, *(ends or (0, extent)))


def _lot(turns: Size) -> int:
    """Compilers leave the end of a short loop to scalar code, which takes longer than all its vectors."""
    if type(turns) is not int or turns % LANES == 0 or not 4 < turns < SHORT_LOOP:
        return 0
    return min(LANES, 1 << turns.bit_length() - 1)


def flattened(x: Lazy, among: Container[int], is_short: Callable[[Size, Size], bool]) -> Lazy:
    """x with its innermost axes as one, for as long as that ``is_short`` beside the next. The others get size 1."""
    axes = [axis for axis in x.order if x.shape[axis] != 1]
    for outer in reversed(axes[:-1]):
        if not (outer in among and axes[-1] in among and is_short(x.shape[axes[-1]], x.shape[outer])):
            break
        if not _is_linear(longer := _merged(x, outer, axes[-1]), axes[-1], {}):
            break
        x = longer
    return x


def _merged(x: Lazy, outer: int, inner: int) -> Lazy:
    def rule(body: Body, index: Index) -> Scalar:
        first, second = unravel(index[inner], [x.shape[outer], x.shape[inner]])
        return x.at(body, resized(resized(index, outer, first), inner, second))

    shape = resized(resized(x.shape, outer, 1), inner, x.shape[outer] * x.shape[inner])
    return replace(x, shape=shape, rule=rule)


def _is_linear(x: Lazy, inner: int, assumed: dict[Size, bool]) -> bool:
    """True if nothing takes the index of this axis apart."""
    body, j = Body(assumed=assumed), counter("j", x.shape[inner], is_inner=True)
    try:
        x.at(body, resized([counter(f"i{axis}", size) for axis, size in enumerate(x.shape)], inner, j))
    except Undecided as question:
        if any(each.is_inner for each in atoms_in(question.size)):
            return False
        return all(_is_linear(x, inner, assumed | {question.size: answer}) for answer in (True, False))
    parts = (each for _, offset in body.accesses for each in atoms_in(offset))
    return not body.reads_counters and all(each == "j" or not each.is_inner for each in parts)


def _with_whole_vectors(x: Lazy, among: Container[int], rows: int) -> Lazy:
    """Flattened where its innermost loop would be short and ragged, as long as some of its ``rows`` are left."""

    def is_short(extent: Size, outer: Size) -> bool:
        is_ragged = type(extent) is int and extent < SHORT_LOOP and extent % LANES != 0
        return is_ragged and rows >= 2 * FEW_ROWS * extent * example(outer)

    return flattened(x, among, is_short)


def _nest(extents: list[Size], extent: Size, chunk: int) -> tuple[Loop, Size, Any]:
    """A loop over these rows, where its innermost axis starts, and that axis' ends."""
    if example(math.prod(extents)) >= FEW_ROWS or example(extent) < 2 * chunk:
        return Loop(extents, extent), 0, None
    loop = Loop([*extents, ceil_div(extent, chunk)], chunk, is_ragged=True)
    start = loop.counters[-1] * chunk
    return loop, start, (0, least(chunk, extent - start))


def storing(x: Lazy, start: Address, strides: Index, order: Sequence[int]) -> Loop:
    """Writes x with these strides, whose axes lie in this order. The rows of an output follow x's own order."""
    axes = [axis for axis in order if x.shape[axis] != 1]
    walk = order if start.buffer.place is None else sorted(x.order, key=lambda axis: [axis] == axes[-1:])
    walk, dense = [axis for axis in walk if axis in axes], dense_strides(x.shape, order)
    pairs = zip(axes[::-1], walk[::-1])
    alike = {
        a for a, _ in itertools.takewhile(lambda p: p[0] == p[1] and strides[p[0]] == dense[p[0]], pairs)
    }
    x = _with_whole_vectors(replace(x, order=order), alike, example(x.numel))
    factors = [(axis, x.shape[axis], 1) for axis in walk if x.shape[axis] != 1]  # axis, extent and step
    unrolled = UNROLLED
    while True:
        place = len(factors) - 1
        while (
            place > 0 and type(tail := math.prod(f[1] for f in factors[place:])) is int and tail <= unrolled
        ):
            place -= 1
        try:
            return _storing(x, start, strides, factors, place)
        except _Branching:
            unrolled = 0
        except Divided as error:
            axis, extent, step = factors[place]
            factors[place : place + 1] = (
                (axis, extent // error.divisor, step * error.divisor),
                (axis, error.divisor, step),
            )


def _storing(x: Lazy, target: Address, strides: Index, factors: list[Any], place: int) -> Loop:
    extents = [extent for _, extent, _ in factors] or [1]
    place, (buffer, offset) = max(place, 0), target
    loop, start, ends = _nest(extents[:place], extents[place], 4096)

    tries = itertools.count()

    def write(body: Body, j: Size) -> None:
        if extents[place + 1 :] and next(tries) > 8 * x.branches:
            raise _Branching
        for tail in itertools.product(*map(range, extents[place + 1 :])):
            index = [0] * x.ndim
            for (axis, _, step), i in zip(factors, (*loop.counters[:place], start + j, *tail)):
                index[axis] += i * step
            value = x.at(body, index)
            body.inner.append(Assign(body.element(Address(buffer, offset + dot(index, strides))), value))

    divisible = None if ends else extents[place]
    loop.statements = innermost(loop, write, loop.work, ends=ends, may_repeat=True, divisible=divisible)
    loop.work, loop.written = loop.work * math.prod(extents[place + 1 :]) * (1 + x.cost // 8), buffer
    return loop


def reducing(x: Lazy, axis: int, how: Reduction, buffer: Buffer) -> Loop:
    """Writes the reduction of x along one axis, densely in x's order."""
    x = _with_whole_vectors(x, {*range(x.ndim)} - {axis}, example(x.numel) // example(x.shape[axis]))
    kept = [each for each in x.order if each != axis and x.shape[each] != 1]
    strides = dense_strides(resized(x.shape, axis, 1), x.order)
    along_rows = not kept or list(x.order).index(axis) > list(x.order).index(kept[-1])
    identity, extents = literal(how.identity, buffer.dtype), [x.shape[each] for each in kept]
    loop, start, ends = (Loop(extents, 1), 0, None) if along_rows else _nest(extents[:-1], extents[-1], 64)

    def index_at(j: Size) -> list[Size]:
        given = {axis: j} if along_rows else {axis: counter("k", x.shape[axis]), kept[-1]: start + j}
        return [(dict(zip(kept, loop.counters)) | given).get(each, 0) for each in range(x.ndim)]

    def result(body: Body, j: Size) -> Expression:
        return body.element(Address(buffer, dot(resized(index_at(j), axis, 0), strides)))

    def put(value: Expression) -> Write:
        return lambda body, j: body.inner.append(Assign(result(body, j), value))

    def add(body: Body, j: Size) -> None:
        value = body.cast(x.at(body, index_at(j)), buffer.dtype)
        if not along_rows:
            body.inner.append(Assign(result(body, j), how.op(result(body, j), value)))
        elif beats:
            body.inner.append(Assign(total, Op.SELECT(beats(value, total), value, total)))
            body.inner.append(Assign(nan, nan | Op.UNEQUAL(value, value)))
        else:
            body.inner.append(Assign(total, how.op(total, value)))

    total, nan = Variable("total", buffer.dtype, identity), Variable("nan", torch.int32, Whole(0))
    beats = {Op.MAXIMUM: Op.ABOVE, Op.MINIMUM: Op.BELOW}.get(how.op)  # OpenMP's maximum knows no NaN
    if along_rows:
        totals = [(how.op, total), (Op.OR, nan)][: 1 + bool(beats)]
        loop.statements = [Declare(variable, is_constant=False) for _, variable in totals]
        loop.statements += innermost(loop, add, x.shape[axis], totals)
        loop.statements += innermost(loop, put(Op.SELECT(nan, math.nan, total) if beats else total), 1, None)
    else:
        loop.statements = innermost(loop, put(identity), loop.work, ends=ends)
        loop.statements.append(For("k", 0, x.shape[axis], innermost(loop, add, loop.work, ends=ends)))
    loop.work, loop.written = loop.work * x.shape[axis] * (1 + x.cost // 8), buffer
    return loop


def scanning(x: Lazy, axis: int, how: Reduction, buffer: Buffer) -> Loop:
    """Writes the running reduction of x, densely, with ``axis`` innermost."""
    kept = [each for each in range(x.ndim) if each != axis and x.shape[each] != 1]
    loop = Loop([x.shape[each] for each in kept], x.shape[axis] * SCAN_COST, written=buffer)
    strides = dense_strides(x.shape, [*kept, axis])

    def write(body: Body, j: Size) -> None:
        index = [(dict(zip(kept, loop.counters)) | {axis: j}).get(each, 0) for each in range(x.ndim)]
        value = x.at(body, index)
        body.inner += [
            Assign(total, how.op(total, value)),
            Assign(body.element(Address(buffer, dot(index, strides))), total),
        ]

    total = Variable(
        "total", torch.float64 if x.dtype.is_floating_point else torch.int64, Whole(how.identity)
    )
    loop.statements = [Declare(total, is_constant=False), *innermost(loop, write, x.shape[axis], None)]
    return loop
