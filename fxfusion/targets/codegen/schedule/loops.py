"""Makes loops. Each is a function of some rows, whose innermost loop the compiler vectorises.

A concatenation or a padding is no branch in that loop: the loop is cut where the answer changes, and each piece gets
a body of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfusion.targets.codegen.ir.expressions import Expression, Op, Variable, Whole, literal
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
    split_off,
)
from fxfusion.targets.codegen.ir.tensors import resized
from fxfusion.targets.codegen.schedule.body import Body, Divided, Undecided
from fxfusion.targets.codegen.schedule.lazy import Lazy

UNROLLED = 7  # innermost axes of at most this many elements are written out
FEW_ROWS = 4  # with fewer, threads share the innermost axis too
Write = Callable[[Body, Size], None]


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
    **given: Any,
) -> list[Statement]:
    """The loop over ``j`` in ``range(extent)``, or between ``ends``, in as many pieces as ``write`` needs."""

    def leaf(assumed: dict[Size, bool], j: Size) -> Body:
        body = make(loop.operands, assumed, loop=loop, **given)
        write(body, j)
        loop.calls |= body.calls
        loop.reads_counters |= body.reads_counters or bool(assumed)
        in_every_row = not loop.is_ragged and all(_is_within_row(size) for size in assumed)
        for buffer, offset in body.accesses:
            pitch, rest = loop.by_row(offset)
            pitch = pitch if in_every_row and _is_within_row(rest) else None
            loop.pitches[buffer] = pitch if loop.pitches.get(buffer, pitch) == pitch else None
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
            return [IfBelow(start, stop, [*body.outer, For("j", start, stop, body.inner, totals)])]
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


def _is_within_row(size: Size) -> bool:
    return all(each in ("j", "k") or not each.is_index for each in atoms_in(size))


def _nest(extents: list[Size], extent: Size, chunk: int) -> tuple[Loop, Size, Any]:
    """A loop over these rows, where its innermost axis starts, and that axis' ends."""
    if example(math.prod(extents)) >= FEW_ROWS or example(extent) < 2 * chunk:
        return Loop(extents, extent), 0, None
    loop = Loop([*extents, ceil_div(extent, chunk)], chunk, is_ragged=True)
    start = loop.counters[-1] * chunk
    return loop, start, (0, least(chunk, extent - start))


def storing(x: Lazy, buffer: Buffer, order: Sequence[int]) -> Loop:
    """Writes x densely, with its axes in this order."""
    strides = dense_strides(x.shape, order)
    factors = [(axis, x.shape[axis], 1) for axis in order if x.shape[axis] != 1]  # axis, extent and step
    while True:
        place = len(factors) - 1
        while (
            place > 0 and type(tail := math.prod(f[1] for f in factors[place:])) is int and tail <= UNROLLED
        ):
            place -= 1
        try:
            return _storing(x, buffer, strides, factors, place)
        except Divided as error:
            axis, extent, step = factors[place]
            factors[place : place + 1] = (
                (axis, extent // error.divisor, step * error.divisor),
                (axis, error.divisor, step),
            )


def _storing(x: Lazy, buffer: Buffer, strides: Index, factors: list[Any], place: int) -> Loop:
    extents = [extent for _, extent, _ in factors] or [1]
    place = max(place, 0)
    loop, start, ends = _nest(extents[:place], extents[place], 4096)

    def write(body: Body, j: Size) -> None:
        for tail in itertools.product(*map(range, extents[place + 1 :])):
            index = [0] * x.ndim
            for (axis, _, step), i in zip(factors, (*loop.counters[:place], start + j, *tail)):
                index[axis] += i * step
            value = x.at(body, index)
            body.inner.append(Assign(body.element(Address(buffer, dot(index, strides))), value))

    loop.statements = innermost(loop, write, loop.work, ends=ends, divisible=None if ends else extents[place])
    loop.work, loop.written = loop.work * math.prod(extents[place + 1 :]) * (1 + x.cost // 8), buffer
    return loop


def reducing(x: Lazy, axis: int, how: Reduction, buffer: Buffer) -> Loop:
    """Writes the reduction of x along one axis, densely in x's order."""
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
    loop = Loop([x.shape[each] for each in kept], x.shape[axis], written=buffer)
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
