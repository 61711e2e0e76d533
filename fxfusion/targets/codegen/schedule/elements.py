"""Schedules the tensors that loops compute."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Any

import torch

from fxfusion.targets.codegen.ir import tensors as ir
from fxfusion.targets.codegen.ir.expressions import A, B, Op, Scalar, cost_of, in_loops
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.reductions import SUM, Reduced, Reduction, Running
from fxfusion.targets.codegen.ir.sizes import Index, atoms_in, counter, dense_strides, equal_sizes, example
from fxfusion.targets.codegen.ir.tensors import Tensor, Use, pointwise, resized
from fxfusion.targets.codegen.schedule import loops
from fxfusion.targets.codegen.schedule.body import Body
from fxfusion.targets.codegen.schedule.lazy import Lazy, derived, loaded
from fxfusion.targets.codegen.schedule.scheduler import MAX_BRANCHES, Scheduler, schedules

DIVIDING_DEPTH = 10  # each quotient or bound in an index multiplies the length of the text inside it
LONG_ROW, TOTALS = 2048, 128
MANY_PIECES = 16
SHORT_SUM = 128  # float32 adds this many without losing digits that matter


@schedules(ir.InMemory)
def _in_memory(s: Scheduler, x: ir.InMemory) -> Lazy:
    return loaded(x.address, x.shape, x.strides)


@schedules(ir.Retyped)
def _retyped(s: Scheduler, y: ir.Retyped) -> Tensor:
    return y.x


@schedules(ir.Hinted)
def _hinted(s: Scheduler, hint: ir.Hinted) -> Tensor:
    if hint.use is Use.STORED_BY_ROWS:
        return _reduced_axis(s, s[hint.x], hint.ndim - 1, SUM, hint.dtype)
    (s.share if hint.use is Use.REREAD else s.store)(hint.x)
    return hint.x


@schedules(ir.Pointwise)
def _pointwise(s: Scheduler, y: ir.Pointwise) -> Lazy:
    """It is walked as its largest operand is. One that would be computed many times over is stored first."""
    rank, shape, tensors = y.ndim, y.shape, [each for each in y.operands if isinstance(each, Tensor)]
    sources = [s[each] for each in tensors]
    lead = max(sources, key=lambda each: (example(each.numel), each.ndim, each.age), default=None)
    order = [*range(rank - lead.ndim), *(axis + rank - lead.ndim for axis in lead.order)] if lead else []
    inner = next((axis - rank for axis in reversed(order) if shape[axis] != 1), None)
    for each in tensors:
        s.needs += equal_sizes(
            [b if a == 1 else a for a, b in zip(each.shape[::-1], shape[::-1])], shape[::-1]
        )
        is_hoisted = inner is None or each.ndim < -inner or each.shape[inner] == 1
        if s[each].cost > 1 and not is_hoisted and 2 * example(each.numel) <= example(y.numel):
            s.store(each)
    operands = [s[each] if isinstance(each, Tensor) else each for each in y.operands]
    kinds = [  # what is in 16 bits already needs no rounding
        in_loops(kind) if isinstance(each, Tensor) and each.dtype == kind else kind
        for each, kind in zip(y.operands, y.kinds)
    ]

    def element(body: Body, index: Index, operand: Any, kind: torch.dtype) -> Scalar:
        if not isinstance(operand, Lazy):
            return body.number(operand, kind)
        return body.cast(operand.at(body, index[rank - operand.ndim :]), kind)

    def rule(body: Body, index: Index) -> Scalar:
        values = (element(body, index, *each) for each in zip(operands, kinds))
        return body.let(in_loops(y.dtype), y.formula, *values)

    return derived(y, sources, rule, cost_of(y.formula) + max(0, len(tensors) - 1), order)


@schedules(ir.Moved)
def _moved(s: Scheduler, y: ir.Moved) -> Lazy:
    x = s[y.x]
    result = derived(y, [x], lambda body, index: x.at(body, y.source(index)), order=y.order(x.order))
    probe = y.source([counter(f"i{axis}", size) for axis, size in enumerate(y.shape)])
    if any(each.is_index and each[0] != "i" for size in probe for each in atoms_in(size)):
        result.depth += DIVIDING_DEPTH
    return result


@schedules(ir.Joined)
def _joined(s: Scheduler, y: ir.Joined) -> Lazy | Tensor:
    lead = max((s[each] for each in y.pieces), key=lambda piece: (piece.age, example(piece.numel)))
    s.needs += equal_sizes(resized(lead.shape, y.axis, y.shape[y.axis]), y.shape)
    order = range(y.ndim) if y.is_stack else lead.order
    if y.is_stack and y.axis == 0 and len(y.pieces) > MANY_PIECES:
        return _piece_by_piece(s, y)
    return _joined_in_place(s, y, order) or _chosen(s, y, order)


def _piece_by_piece(s: Scheduler, y: ir.Joined) -> Tensor:
    """The pieces of a long stack are mostly alike, one from each layer, and then their loops are compiled once."""
    buffer, strides, s.fresh = Buffer(y.dtype, y.numel), dense_strides(y.shape), None
    s.in_pieces.add(buffer)
    for place, piece in enumerate(y.pieces):
        s.needs += equal_sizes(piece.shape[1:], y.shape[1:])
        loop = loops.storing(s[piece], Address(buffer), strides, range(y.ndim))
        loop.start = place * strides[0]
        s.run(loop, own=True)
    return s.written(Address(buffer), y.shape, strides)


def _starts(y: ir.Joined) -> Index:
    return [0, *itertools.accumulate(piece.shape[y.axis] for piece in y.pieces)]


def _chosen(s: Scheduler, y: ir.Joined, order: ir.Order) -> Lazy:
    """Each element asks which piece it lies in."""
    pieces, axis, starts = [s[each] for each in y.pieces], y.axis, _starts(y)

    def rule(body: Body, index: Index) -> Scalar:
        low, high = 0, len(pieces)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if body.is_below(index[axis], starts[middle]) else (middle, high)
        return pieces[low].at(body, resized(index, axis, index[axis] - starts[low]))

    result = derived(y, pieces, rule, order=order)
    result.cost = 2 + max(piece.cost for piece in pieces)
    result.branches = sum(piece.branches for piece in pieces)
    return result


def _joined_in_place(s: Scheduler, y: ir.Joined, order: ir.Order) -> Tensor | None:
    """Each piece is written where it belongs, if kernels can do most of that or one loop would have too many parts."""
    starts, counts = _starts(y), Counter(y.pieces)
    results = [s.redirectable(each, y.axis, order) if counts[each] == 1 else None for each in y.pieces]
    direct = sum(example(each.numel) for each, result in zip(y.pieces, results) if result)
    if 2 * direct <= example(y.numel) and sum(s[each].branches for each in y.pieces) <= MAX_BRANCHES:
        return None
    strides, s.fresh = dense_strides(y.shape, order), None
    buffer = Buffer(in_loops(y.dtype) if direct else y.dtype, y.numel)
    s.in_pieces.add(buffer)
    ends = [*map(bool, results[1:]), True]
    first, branches = 0, 0  # of the pieces that wait for a loop
    for place, (each, result) in enumerate(zip(y.pieces, results)):
        if result:
            result.data, result.stride = Address(buffer, starts[place] * strides[y.axis]), y.shape[y.axis]
            s[each].become(loaded(result.data, each.shape, strides, s[each].age, order))
        elif (branches := branches + s[each].branches) >= MAX_BRANCHES or ends[place]:
            shape = resized(y.shape, y.axis, starts[place + 1] - starts[first])
            run = _chosen(s, ir.Joined(shape, y.dtype, y.pieces[first : place + 1], y.axis), order)
            s.run(
                loops.storing(run, Address(buffer, starts[first] * strides[y.axis]), strides, order), own=True
            )
        else:
            continue
        first, branches = place + 1, 0
    return s.written(Address(buffer), y.shape, strides, order)


@schedules(ir.Padded)
def _padded(s: Scheduler, y: ir.Padded) -> Lazy:
    x = s[y.x]

    def rule(body: Body, index: Index) -> Scalar:
        i = index[y.axis] - y.before
        if body.is_below(i, 0) or not body.is_below(i, x.shape[y.axis]):
            return body.number(y.number, y.dtype)
        return x.at(body, resized(index, y.axis, i))

    result = derived(y, [x], rule, 1, x.order)
    result.branches += 2
    return result


@schedules(ir.Filled)
def _filled(s: Scheduler, y: ir.Filled) -> Lazy:
    return derived(y, [], lambda body, index: body.number(y.number, y.dtype))


@schedules(ir.Counting)
def _counting(s: Scheduler, y: ir.Counting) -> Lazy:
    return derived(y, [], lambda body, index: body.number(y.number(index), y.dtype), 1)


@schedules(ir.LookedUp)
def _looked_up(s: Scheduler, y: ir.LookedUp) -> Lazy:
    """The indices are stored at once, so that each is checked even if nothing reads its element."""
    formula = Op.CHECKED_INDEX(Op.SELECT(A < 0, A + B, A) if y.wraps else A, B)
    safe = {
        axis: s[s.copied(pointwise(formula, each, y.x.shape[axis], dtype=torch.int64), range(each.ndim))]
        for axis, each in y.indices.items()
    }
    if (x := s[y.x]).branches > 1:
        s.store(y.x)

    def rule(body: Body, index: Index) -> Scalar:
        where, source = y.places(list(index))
        for axis, each in safe.items():
            source[axis] = body.as_index(each.at(body, where[len(where) - each.ndim :]), x.shape[axis])
        return x.at(body, source)

    return derived(y, [x, *safe.values()], rule, 1, x.order if y.keeps_order else None)


@schedules(Reduced)
def _reduced(s: Scheduler, y: Reduced) -> Tensor:
    """One axis at a time, innermost first. Short ones are taken together."""
    s.absorb(x := y.x)
    while any(x.shape[axis] != 1 for axis in y.axes):
        lazy = loops.flattened(s[x], y.axes, lambda extent, _: example(extent) < loops.SHORT_LOOP)
        axis = next(axis for axis in reversed(lazy.order) if axis in y.axes and lazy.shape[axis] != 1)
        if folded := _folded(s, x, lazy, axis, y):
            x = folded
            continue
        is_long = type(lazy.shape[axis]) is not int or lazy.shape[axis] > SHORT_SUM
        is_wide = y.how is SUM and y.dtype.is_floating_point and is_long
        x = _reduced_axis(s, lazy, axis, y.how, torch.float64 if is_wide else y.dtype)
    return x if x.dtype == y.dtype else pointwise(A, x, dtype=y.dtype)


def _folded(s: Scheduler, x: Tensor, lazy: Lazy, axis: int, y: Reduced) -> Tensor | None:
    """A long row as a much shorter one, of totals that do not wait for each other and need no float64."""
    size, is_innermost = x.shape[axis], [each for each in lazy.order if x.shape[each] != 1][-1] == axis
    if lazy is not s[x] or not is_innermost or type(size) is not int or size < LONG_ROW or size % TOTALS:
        return None
    turns = max(n for n in range(1, SHORT_SUM + 1) if size // TOTALS % n == 0)
    if turns < 8:
        return None
    parts = ir.reshaped(x, [*x.shape[:axis], size // turns // TOTALS, turns, TOTALS, *x.shape[axis + 1 :]])
    totals = _reduced_axis(s, s[parts], axis + 1, y.how, y.dtype)
    return ir.reshaped(totals, resized(x.shape, axis, size // turns))


def _reduced_axis(s: Scheduler, x: Lazy, axis: int, how: Reduction, dtype: torch.dtype) -> Tensor:
    shape = resized(x.shape, axis, 1)
    buffer = Buffer(dtype, math.prod(shape))
    s.run(loops.reducing(x, axis, how, buffer), own=True)
    return s.written(Address(buffer), shape, dense_strides(shape, x.order), x.order)


@schedules(Running)
def _running(s: Scheduler, y: Running) -> Tensor:
    buffer = Buffer(y.dtype, y.numel)
    s.run(loops.scanning(s[y.x], y.axis, y.how, buffer), own=True)
    order = sorted(range(y.ndim), key=lambda each: each == y.axis)
    return s.written(Address(buffer), y.shape, dense_strides(y.shape, order))
