"""Ops that only move elements. Each changes how an index is computed, and costs no pass over memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fxfusion.targets.codegen.forms.pointwise import apply, check_fits, converted
from fxfusion.targets.codegen.forms.table import ANY, INTEGERS, Call, fixed, form, require
from fxfusion.targets.codegen.ir.expressions import A, B, C, D, Op
from fxfusion.targets.codegen.ir.sizes import Index, Size, least, most, never_negative
from fxfusion.targets.codegen.ir.tensors import (
    Counting,
    Joined,
    LookedUp,
    Tensor,
    expanded,
    moved,
    padded,
    permuted,
    reread,
    reshaped,
    resized,
    shifted,
)


def axis_of(x: Tensor, dim: Any) -> int:
    require(type(dim) is int and x.ndim, "it has no such axis")
    return dim % x.ndim


@form("reshape flatten unflatten squeeze unsqueeze reshape_as", ANY)
def _reshape(call: Call, input: Tensor, **_: Any) -> Tensor:
    call.equate([input.numel], [math.prod(call.shape)])
    return reshaped(input, call.shape)


@form("contiguous clone detach", ANY)
def _same(call: Call, input: Tensor) -> Tensor:
    return input


@form("expand expand_as broadcast_to", ANY)
def _expand(call: Call, input: Tensor, **_: Any) -> Tensor:
    return expanded(input, call.shape)


@form("broadcast_tensors", ANY)
def _broadcast(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    require(all(each.dtype == call.dtype for each in tensors), "its operands differ in dtype")
    return [expanded(each, shape) for each, shape in zip(tensors, call.shape)]


@form("permute", ANY)
def _permute(call: Call, input: Tensor, dims: Sequence[int]) -> Tensor:
    return permuted(input, [axis_of(input, dim) for dim in dims])


@form("transpose t mT", ANY)
def _transpose(call: Call, input: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    swapped = {axis_of(input, dim0): axis_of(input, dim1), axis_of(input, dim1): axis_of(input, dim0)}
    return permuted(input, [swapped.get(axis, axis) for axis in range(input.ndim)])


@form("numpy_T", ANY)
def _reversed(call: Call, input: Tensor) -> Tensor:
    return permuted(input, range(input.ndim)[::-1])


@form("unfold", ANY)
def _unfold(call: Call, input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = axis_of(input, dimension)
    call.need(input.shape[axis] + 1 - size - (call.shape[axis] - 1) * step)
    return moved(reread(input), call.shape, lambda i: resized(i[:-1], axis, i[axis] * step + i[-1]))


@form("movedim", ANY)
def _movedim(call: Call, input: Tensor, source: Any, destination: Any) -> Tensor:
    numbered = torch.empty([*range(2, input.ndim + 2)], device="meta").movedim(source, destination)
    return permuted(input, [size - 2 for size in numbered.shape])


def _from_start(place: Size, size: Size) -> Size:
    require(never_negative(place) or never_negative(-place - 1), "an index may count from either end")
    return place if never_negative(place) else place + size


@form("slice narrow", ANY)
def _slice(
    call: Call, input: Tensor, dim: int, start: Size, end: Any = None, step: Size = 1, length: Any = None
) -> Tensor:
    require(not isinstance(start, Tensor), "its start is a tensor")
    axis = axis_of(input, dim)
    first = most(_from_start(start, input.shape[axis]), 0)
    call.need(input.shape[axis] - first - (call.shape[axis] - 1) * step)  # torch assumes sizes above 1
    return shifted(input, axis, call.shape[axis], lambda i: first + i * step)


@form("select", ANY)
def _select(call: Call, input: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(input, dim)
    place = _from_start(index, input.shape[axis])
    call.need(place + 1, input.shape[axis] - place)
    return reshaped(shifted(input, axis, 1, lambda _: place), call.shape)


@form("split chunk unbind", ANY)
def _split(call: Call, input: Tensor, dim: int, split_size: Any = None, chunks: Any = None) -> list[Tensor]:
    axis = axis_of(input, dim)
    sizes = [shape[axis] if len(shape) == input.ndim else 1 for shape in call.shape]
    call.equate([sum(sizes)], [input.shape[axis]])
    input = reread(input)
    return [
        reshaped(shifted(input, axis, size, lambda i, start=start: start + i), shape)  # type: ignore[misc]
        for start, size, shape in zip(itertools.accumulate(sizes, initial=0), sizes, call.shape)
    ]


@form("cat", ANY)
def _cat(call: Call, tensors: Sequence[Tensor], dim: int, is_stack: bool = False) -> Tensor:
    pieces = [each if each.dtype == call.dtype else apply(call, A, each) for each in tensors]
    return Joined(call.shape, call.dtype, pieces, dim % len(call.shape), is_stack)


@form("slice_scatter", ANY)
def _slice_scatter(
    call: Call, input: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: Size
) -> Tensor:
    axis = axis_of(input, dim)
    size, count = input.shape[axis], src.shape[axis]
    first, src = most(_from_start(start or 0, size), 0), converted(call, src)
    call.need(size - first - (count - 1) * step)
    call.equate(resized(src.shape, axis, size), input.shape)
    if step != 1:
        fixed(step)
        spread = shifted(src, axis, size, lambda i: least(most(i - first, 0) // step, count - 1))
        place = Counting([size, *[1] * (input.ndim - axis - 1)], torch.int64, lambda index: index[0] - first)
        is_written = (A >= 0) & (A < B) & Op.EQUAL(Op.FLOOR_DIVIDE(A, step) * step, A)
        kinds = [torch.int64, torch.int64, call.dtype, call.dtype]
        return apply(call, Op.SELECT(is_written, C, D), place, count * step, spread, input, within=kinds)
    before = shifted(input, axis, first, lambda i: i)
    after = shifted(input, axis, size - first - count, lambda i: i + first + count)
    return _cat(call, [each for each in (before, src, after) if each.shape[axis] != 0], axis)


@form("select_scatter", ANY)
def _select_scatter(call: Call, input: Tensor, src: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(input, dim)
    call.need(_from_start(index, input.shape[axis]) + 1)
    return _slice_scatter(call, input, reshaped(src, resized(input.shape, axis, 1)), axis, index, None, 1)


@form("copy", ANY)
def _copy(call: Call, input: Tensor, src: Any) -> Tensor:
    return expanded(converted(call, src), input.shape) if isinstance(src, Tensor) else _fill(call, input, src)


@form("fill", ANY)
def _fill(call: Call, input: Tensor, value: Any) -> Tensor:
    return expanded(apply(call, A, value), input.shape)


@form("stack", ANY)
def _stack(call: Call, tensors: Sequence[Tensor], dim: int) -> Tensor:
    shape = resized(call.shape, dim % len(call.shape), 1)
    return _cat(call, [reshaped(each, shape) for each in tensors], dim, is_stack=True)


@form("pad constant_pad_nd", ANY)
def _pad(call: Call, input: Tensor, pad: Index, mode: str = "constant", value: Any = None) -> Tensor:
    require(mode in ("constant", "replicate", "reflect"), f"its mode is {mode}")
    check_fits(value or 0, call.dtype)
    for axis, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2]):
        last = input.shape[axis] - 1

        def source(i: Size, before: Size = before, last: Size = last) -> Size:
            inside = least(most(i - before, 0), last)
            return inside if mode == "replicate" else 2 * inside - (i - before)

        if mode == "constant":
            input = padded(input, axis, before, after, 0 if value is None else value)
        else:
            require(never_negative(before) and never_negative(after), "it cuts as well")
            call.need(*(last + 1 - width for width in (before, after) if mode == "reflect"))
            input = shifted(input, axis, call.shape[axis], source)
    return input


@form("flip", ANY)
def _flip(call: Call, input: Tensor, dims: Sequence[int]) -> Tensor:
    axes, shape = {axis_of(input, dim) for dim in dims}, input.shape
    return moved(
        input, shape, lambda index: [shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)]
    )


@form("roll", ANY)
def _roll(call: Call, input: Tensor, shifts: Index, dims: Sequence[int]) -> Tensor:
    require(dims, "it rolls the flattened tensor")
    for shift, dim in zip(shifts, dims):
        size = input.shape[axis := axis_of(input, dim)]
        input = shifted(input, axis, size, lambda i, by=shift, n=size: i - by - (i - by) // n * n)  # type: ignore[misc]
    return input


@form("repeat", ANY)
def _repeat(call: Call, input: Tensor, repeats: Index) -> Tensor:
    sizes = [1] * (len(repeats) - input.ndim) + input.shape
    single = reshaped(reread(input), [each for size in sizes for each in (1, size)])
    return reshaped(expanded(single, [each for pair in zip(repeats, sizes) for each in pair]), call.shape)


@form("repeat_interleave", ANY)
def _repeat_interleave(call: Call, input: Tensor, repeats: Any, dim: Any, output_size: Any) -> Tensor:
    fixed(repeats)
    return shifted(reread(input), axis_of(input, dim), call.shape[dim], lambda i: i // repeats)


@form("glu")
def _glu(call: Call, input: Tensor, dim: int) -> Tensor:
    half = call.shape[dim]
    return apply(call, Op.GATED(A, B), _slice(call, input, dim, 0), _slice(call, input, dim, half))


def _looked_up(call: Call, x: Tensor, indices: dict[int, Tensor], places: Any, wraps: bool = False) -> Tensor:
    require(all(each.dtype in INTEGERS for each in indices.values()), "an index is a mask")
    return LookedUp(call.shape, x.dtype, x, indices, places, wraps)


@form("embedding", ANY)
def _embedding(call: Call, weight: Tensor, indices: Tensor, **_: Any) -> Tensor:
    return _looked_up(call, weight, {0: indices}, lambda index: (index[:-1], [0, index[-1]]))


@form("index_select", ANY)
def _index_select(call: Call, input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = axis_of(input, dim)
    return _looked_up(call, input, {axis: index}, lambda i: ([i[axis]], i))


@form("gather", ANY)
def _gather(call: Call, input: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    require(index.ndim == input.ndim, "its index has another rank")
    sizes = enumerate(zip(input.shape, index.shape))
    call.need(*(a + 1 - b for axis, (a, b) in sizes if axis != dim % input.ndim))
    return _looked_up(call, input, {axis_of(input, dim): index}, lambda i: (list(i), i))


@form("index", ANY)
def _index(call: Call, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    rank = max(each.ndim for each in given.values())
    start = min(given) if max(given) - min(given) == len(given) - 1 else 0  # apart, their axes come first

    def places(index: list[Size]) -> tuple[Index, Index]:
        others = iter(index[:start] + index[start + rank :])
        return index[start : start + rank], [
            0 if axis in given else next(others) for axis in range(input.ndim)
        ]

    return _looked_up(call, input, given, places, wraps=True)
