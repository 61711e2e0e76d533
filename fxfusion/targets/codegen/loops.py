"""Writes the C of loops. Each is a function of some rows, whose innermost loop the compiler vectorises.

A concatenation or a padding is no branch in that loop: the loop is cut where the answer changes, and each piece gets
a body of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxfusion.support.errors import Refused
from fxfusion.targets.codegen.scalars import (
    C_TYPES,
    Address,
    Body,
    Buffer,
    Divided,
    Scalar,
    Undecided,
    literal,
)
from fxfusion.targets.codegen.sizes import (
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
    unravel,
)
from fxfusion.targets.codegen.tensors import Tensor

UNROLLED = 7  # innermost axes of at most this many elements are written out
FEW_ROWS = 4  # with fewer, threads share the innermost axis too
SIMD = "#pragma omp simd"
Write = Callable[[Body, Size], None]


class Reduction(NamedTuple):
    identity: Any
    formula: str  # of the total and one more element
    operator: str  # OpenMP's name for it


@dataclass
class Loop:
    extents: list[Size]  # the rows are all indices of this shape
    work: Size = 1  # elements in a row
    lines: list[str] = field(default_factory=list)
    operands: dict[Buffer, int] = field(default_factory=dict)
    # How far apart the rows lie in each buffer. None if a row also touches what is not its own.
    pitches: dict[Buffer, Size | None] = field(default_factory=dict)
    calls: dict[Any, None] = field(default_factory=dict)
    written: Buffer | None = None
    reads_counters: bool = False
    is_ragged: bool = False  # its last row is shorter

    def __post_init__(self) -> None:
        self.counters = [counter(f"i{place}", extent) for place, extent in enumerate(self.extents)]
        self.rows = math.prod(self.extents)

    def by_row(self, offset: Size) -> tuple[Size, Size]:
        """``(pitch, rest)`` with ``offset = pitch * row + rest``."""
        pitch = split_off(offset, self.counters[-1])[0] if self.counters else 0
        rest = offset - pitch * dot(self.counters, dense_strides(self.extents))
        return (0, offset) if any(each[0] == "i" for each in atoms_in(rest)) else (pitch, rest)

    def source(self, name: str, parameters: str = "") -> str:
        pointers = [
            f"{C_TYPES[each.dtype]} *p{place} = operands[{place}];" for each, place in self.operands.items()
        ]
        index = [
            f"const long i{place} = {i};"
            for place, i in enumerate(unravel(atom("r", is_index=True), self.extents))
        ]
        lines = [
            f"LOOP {name}(Frame *frame, void *const *operands, long r0, long r1{parameters}) {{",
            "const long *s = frame->sizes;",
            *pointers,
            "for (long r = r0; r < r1; r++) {",
            *(index if self.reads_counters or self.pitches else []),
            *self.lines,
            "}",
            "}",
        ]
        return "\n".join(lines)


@dataclass
class RowBody(Body):
    loop: Any = None

    def spell(self, offset: Size) -> str:
        pitch, rest = self.loop.by_row(offset)
        return str(atom("r") * pitch + rest)


def innermost(
    loop: Loop,
    write: Write,
    extent: Size,
    pragma: str = SIMD,
    ends: Any = None,
    make: Any = RowBody,
    **given: Any,
) -> list[str]:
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

    def per_element(assumed: dict[Size, bool], j: Size) -> list[str]:
        try:
            body = leaf(assumed, j)
        except Undecided as question:
            return _either(
                question.size, *(per_element(assumed | {question.size: a}, j) for a in (True, False))
            )
        return body.outer + body.inner

    def between(assumed: dict[Size, bool], start: Size, stop: Size) -> list[str]:
        if never_negative(start - stop):
            return []
        low, high = extreme(start, highest=False), extreme(stop, highest=True)
        j = counter(
            "j", extent if high is None else high, low if type(low) is int and low > 0 else 0, is_inner=True
        )
        header = f"for (long j = {start}; j < {stop}; j++) {{"
        try:
            body = leaf(assumed, j)
        except Undecided as question:
            size = question.size
        else:
            # What is hoisted may lie out of bounds in a row where this piece is empty.
            return [f"if ({start} < {stop}) {{", *body.outer, pragma, header, *body.inner, "}", "}"]
        below, above = assumed | {size: True}, assumed | {size: False}
        slope, rest = split_off(size, j)
        if type(slope) is not int or any(each.is_inner for each in atoms_in(rest)):
            return [header, *per_element(assumed, j), "}"]
        if slope == 0:
            return _either(size, between(below, start, stop), between(above, start, stop))
        cut = ceil_div(-rest, slope) if slope > 0 else rest // -slope + 1
        first, second = (below, above) if slope > 0 else (above, below)
        return between(first, start, least(stop, cut)) + between(second, most(start, cut), stop)

    return between({}, *(ends or (0, extent)))


def _is_within_row(size: Size) -> bool:
    return all(each in ("j", "k") or not each.is_index for each in atoms_in(size))


def _either(size: Size, below: list[str], above: list[str]) -> list[str]:
    return [f"if ({size} < 0) {{", *below, "} else {", *above, "}"]


def _nest(extents: list[Size], extent: Size, chunk: int) -> tuple[Loop, Size, Any]:
    """A loop over these rows, where its innermost axis starts, and that axis' ends."""
    if example(math.prod(extents)) >= FEW_ROWS or example(extent) < 2 * chunk:
        return Loop(extents, extent), 0, None
    loop = Loop([*extents, ceil_div(extent, chunk)], chunk, is_ragged=True)
    start = loop.counters[-1] * chunk
    return loop, start, (0, least(chunk, extent - start))


def storing(x: Tensor, buffer: Buffer, order: Sequence[int]) -> Loop:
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


def _storing(x: Tensor, buffer: Buffer, strides: Index, factors: list[Any], place: int) -> Loop:
    extents = [extent for _, extent, _ in factors] or [1]
    place = max(place, 0)
    loop, start, ends = _nest(extents[:place], extents[place], 4096)

    def write(body: Body, j: Size) -> None:
        for tail in itertools.product(*map(range, extents[place + 1 :])):
            index = [0] * x.ndim
            for (axis, _, step), i in zip(factors, (*loop.counters[:place], start + j, *tail)):
                index[axis] += i * step
            value = x.at(body, index)
            body.inner.append(f"{body.element(Address(buffer, dot(index, strides)))} = {value.text};")

    loop.lines = innermost(loop, write, loop.work, ends=ends, divisible=None if ends else extents[place])
    loop.work, loop.written = loop.work * math.prod(extents[place + 1 :]) * (1 + x.cost // 8), buffer
    return loop


def reducing(x: Tensor, axis: int, how: Reduction, buffer: Buffer) -> Loop:
    """Writes the reduction of x along one axis, densely in x's order."""
    kept = [each for each in x.order if each != axis and x.shape[each] != 1]
    strides = dense_strides([1 if each == axis else size for each, size in enumerate(x.shape)], x.order)
    along_rows = not kept or list(x.order).index(axis) > list(x.order).index(kept[-1])
    identity, extents = literal(how.identity, buffer.dtype).text, [x.shape[each] for each in kept]
    loop, start, ends = (Loop(extents, 1), 0, None) if along_rows else _nest(extents[:-1], extents[-1], 64)

    def index_at(j: Size) -> list[Size]:
        given = {axis: j} if along_rows else {axis: counter("k", x.shape[axis]), kept[-1]: start + j}
        return [(dict(zip(kept, loop.counters)) | given).get(each, 0) for each in range(x.ndim)]

    def total(body: Body, j: Size) -> str:
        return body.element(
            Address(buffer, dot([0 if a == axis else i for a, i in enumerate(index_at(j))], strides))
        )

    def put(text: str) -> Write:
        return lambda body, j: body.inner.append(f"{total(body, j)} = {text};")

    def add(body: Body, j: Size) -> None:
        value = body.cast(x.at(body, index_at(j)), buffer.dtype).text
        if not along_rows:
            body.inner.append(f"{total(body, j)} = {how.formula.format(total(body, j), value)};")
        elif has_nan:  # OpenMP's maximum knows no NaN
            sign = ">" if how.operator == "max" else "<"
            body.inner.append(f"total = {value} {sign} total ? {value} : total, nan |= {value} != {value};")
        else:
            body.inner.append(f"total = {how.formula.format('total', value)};")

    has_nan = how.operator in ("max", "min") and buffer.dtype.is_floating_point
    if along_rows:
        pragma = f"{SIMD} reduction({how.operator} : total)" + " reduction(| : nan)" * has_nan
        loop.lines = [f"{C_TYPES[buffer.dtype]} total = {identity};", "int nan = 0;"]
        loop.lines += innermost(loop, add, x.shape[axis], pragma)
        loop.lines += innermost(loop, put("nan ? INF - INF : total" if has_nan else "total"), 1, "")
    else:
        loop.lines = innermost(loop, put(identity), loop.work, ends=ends)
        loop.lines += [
            f"for (long k = 0; k < {x.shape[axis]}; k++) {{",
            *innermost(loop, add, loop.work, ends=ends),
            "}",
        ]
    loop.work, loop.written = loop.work * x.shape[axis] * (1 + x.cost // 8), buffer
    return loop


def scanning(x: Tensor, axis: int, buffer: Buffer) -> Loop:
    """Writes the running sum of x, densely, with ``axis`` innermost."""
    kept = [each for each in range(x.ndim) if each != axis and x.shape[each] != 1]
    loop = Loop([x.shape[each] for each in kept], x.shape[axis], written=buffer)
    strides = dense_strides(x.shape, [*kept, axis])

    def write(body: Body, j: Size) -> None:
        index = [(dict(zip(kept, loop.counters)) | {axis: j}).get(each, 0) for each in range(x.ndim)]
        value = x.at(body, index).text
        body.inner.append(f"{body.element(Address(buffer, dot(index, strides)))} = total += {value};")

    loop.lines = [f"{'double' if x.dtype.is_floating_point else 'int64_t'} total = 0;"]
    loop.lines += innermost(loop, write, x.shape[axis], "")
    return loop


@dataclass
class EpilogueBody(RowBody):
    """Reads a kernel's own result from the block that the kernel hands over."""

    own: Any = (
        None  # the result's buffer, and for the offset of each element that a column may read, its text
    )

    def load(self, address: Address) -> Scalar:
        buffer, places = self.own
        if address.buffer is not buffer:
            return super().load(address)
        if address.offset not in places:
            raise Refused("it reads other elements of the result than its own")
        return self.let(torch.float32, "{}", Scalar(places[address.offset], torch.float32, True))


EPILOGUE_PARAMETERS = ", float *block, long stride, long j0, long j1"


def finishing(
    x: Tensor, result: Buffer, stride: Size, columns: Size, has_halves: bool
) -> tuple[Loop, Scalar]:
    """Turns a kernel's result into x, in place. Also gives the formula of one element. Raises Refused."""
    axes = [axis for axis in x.order if x.shape[axis] != 1]
    cuts = (cut for cut in range(len(axes) + 1) if math.prod(x.shape[axis] for axis in axes[cut:]) == columns)
    if (cut := next(cuts, None)) is None or x.branches > 1 or x.dtype != torch.float32:
        raise Refused("it does not keep the rows of the result")
    loop, formulas = Loop([x.shape[axis] for axis in axes[:cut]]), []
    first = dot(loop.counters, dense_strides(loop.extents)) * stride + atom("j")
    places = {first: "row[j - j0]"} | ({first + columns: f"row[j - j0 + {columns}]"} if has_halves else {})

    def write(body: Body, j: Size) -> None:
        index = dict(zip(axes, [*loop.counters, *unravel(j, [x.shape[axis] for axis in axes[cut:]])]))
        formulas.append(x.at(body, [index.get(axis, 0) for axis in range(x.ndim)]))
        body.inner.append(f"row[j - j0] = {formulas[-1].text};")

    ends = atom("j0", low=None), atom("j1", low=None)
    loop.lines = ["float *row = block + (r - r0) * stride;"]
    loop.lines += innermost(loop, write, columns, ends=ends, make=EpilogueBody, own=(result, places))
    return loop, formulas[0]
