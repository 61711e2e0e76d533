"""Views, and ops that cut, join, repeat or pad."""

from __future__ import annotations

import sys
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfusion.ir.desc import same_size
from fxfusion.targets.onnxruntime.forms.table import ANY, NUMBERS, form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


@form("clone contiguous", ANY)
def _same(w: Writer, x: Operand) -> Any:
    return x


@form("view reshape flatten.using_ints unflatten.int unsqueeze view_as reshape_as", ANY, takes_sizes=True)
def _reshape(w: Writer, x: Operand, *how: Any) -> Any:
    return w.reshape(x, w.result.shape)


@form("squeeze squeeze.dim squeeze.dims", ANY)
def _squeeze(w: Writer, x: Operand, dims: Any = None) -> Any:
    axes = range(x.ndim) if dims is None or x.ndim == 0 else [dims] if isinstance(dims, int) else dims
    sizes = [x.shape[axis] for axis in axes]
    is_decided = all(isinstance(size, int) or statically_known_true(size != 1) for size in sizes)
    require(is_decided, "a dynamic size decides whether its axis goes")
    return w.reshape(x, w.result.shape)


@form("permute", ANY)
def _permute(w: Writer, x: Operand, dims: list[int]) -> Any:
    return w.permute(x, [axis % x.ndim for axis in dims])


@form("transpose.int mT", ANY)
def _transpose(w: Writer, x: Operand, first: int = -2, second: int = -1) -> Any:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return w.permute(x, order)


@form("t numpy_T", ANY)
def _reverse_axes(w: Writer, x: Operand) -> Any:
    return w.permute(x, range(x.ndim)[::-1])


@form("movedim.int", ANY)
def _movedim(w: Writer, x: Operand, source: int, destination: int) -> Any:
    order = list(range(x.ndim))
    if order:
        order.insert(destination % x.ndim, order.pop(source))
    return w.permute(x, order)


@form("expand expand_as broadcast_to", ANY, takes_sizes=True)
def _expand(w: Writer, x: Operand, *how: Any, implicit: bool = False) -> Any:
    before = [1] * (w.result.ndim - x.ndim) + list(x.shape)
    return w.Expand(x, [1 if same_size(old, new) else new for old, new in zip(before, w.result.shape)])


@form("repeat", ANY, takes_sizes=True)
def _repeat(w: Writer, x: Operand, repeats: list[Any]) -> Any:
    added = list(range(len(repeats) - x.ndim))
    return w.Tile(w.Unsqueeze(x, added) if added else x, repeats) if repeats else x


@form("slice.Tensor", ANY, takes_sizes=True)
def _slice(w: Writer, x: Operand, dim: int, start: Any, end: Any, step: Any) -> Any:
    return w.Slice(x, [0 if start is None else start], [sys.maxsize if end is None else end], [dim], [step])


@form("narrow", ANY, takes_sizes=True)
def _narrow(w: Writer, x: Operand, dim: int, start: Any, length: Any) -> Any:
    start = start + x.shape[dim] if statically_known_true(start < 0) else start
    require(statically_known_true(start >= 0), "a dynamic size decides from which end it counts")
    return _slice(w, x, dim, start, start + length, 1)


@form("select.int", ANY, takes_sizes=True)
def _select(w: Writer, x: Operand, dim: int, index: Any) -> Any:
    return w.Gather(x, index, axis=dim)


@form("unbind.int", ANY)
def _unbind(w: Writer, x: Operand, dim: int) -> Any:
    return [_select(w, x, dim, index) for index in range(len(w.result))]


@form("split.Tensor split_with_sizes chunk", ANY, takes_sizes=True)
def _split(w: Writer, x: Operand, how: Any, dim: int) -> Any:
    return w.Split(x, [piece.shape[dim] for piece in w.result], axis=dim, results=len(w.result))


@form("cat concat", ANY)
def _cat(w: Writer, pieces: list[Operand], dim: int) -> Any:
    return w.Concat(*map(w.cast, pieces), axis=dim % w.result.ndim)


@form("stack", ANY)
def _stack(w: Writer, pieces: list[Operand], dim: int) -> Any:
    return w.Concat(*(w.Unsqueeze(w.cast(piece), [dim]) for piece in pieces), axis=dim)


@form("flip", ANY)
def _flip(w: Writer, x: Operand, dims: list[int]) -> Any:
    count = len(dims)
    return w.Slice(x, [-1] * count, [-sys.maxsize] * count, dims, [-1] * count) if count and x.ndim else x


@form("roll", ANY)
def _roll(w: Writer, x: Operand, shifts: list[int], dims: list[int]) -> Any:
    require(dims and x.ndim, "it rolls the flattened tensor")
    result: Any = x
    for shift, dim in zip(shifts, dims):
        cut = -shift % x.shape[dim]
        result = w.Concat(_slice(w, result, dim, cut, None, 1), _slice(w, result, dim, 0, cut, 1), axis=dim)
    return result


@form("pad", NUMBERS, takes_sizes=True)
def _pad(w: Writer, x: Operand, pad: list[Any], mode: str, value: Any) -> Any:
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
    require(mode in modes, f"it pads in the mode {mode}")
    require(x.ndim and all(statically_known_true(size >= 0) for size in pad), "it may also crop")
    untouched = [0] * (x.ndim - len(pad) // 2)
    sizes = [*untouched, *pad[::2][::-1], *untouched, *pad[1::2][::-1]]
    return w.Pad(x, sizes, w.cast(value), mode=modes[mode])


@form("constant_pad_nd", NUMBERS, takes_sizes=True)
def _constant_pad(w: Writer, x: Operand, pad: list[Any], value: Any) -> Any:
    return _pad(w, x, pad, "constant", value)


@form("pixel_shuffle")
def _pixel_shuffle(w: Writer, x: Operand, factor: int) -> Any:
    require(x.ndim == 4, "it is not on a batch of images")
    return w.DepthToSpace(x, blocksize=factor, mode="CRD")
