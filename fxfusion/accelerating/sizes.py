"""Chooses the sizes that a graph leaves open, from the calls that its part has had."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fxfusion.accelerating.calls import Call

Axis = tuple[int, int]  # an input, and one of its axes
Shapes = Sequence[Sequence[int]]


class Choice(NamedTuple):
    dynamic: frozenset[Axis]
    batch: tuple[Axis, ...] = ()  # those among them that are taken to be one size


def choices(call: Call, earlier: Sequence[Shapes]) -> list[Choice]:
    """From the boldest, which export may refuse, to the most careful."""
    shapes = [x.shape for x in call.inputs]
    growing = frozenset(cache_lengths(call) + [(index, 3) for index in _buffers(call)])
    varied = growing | {
        (index, axis)
        for other in earlier
        for index, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if other[index][axis] != size
    }
    batch, lengths = _guess(call, [shapes, *earlier])
    wanted = [Choice(varied.union(batch, lengths), batch), Choice(varied.union(lengths)), Choice(varied)]
    return list(dict.fromkeys(wanted if growing else [*wanted, Choice(frozenset())]))


def _buffers(call: Call) -> list[int]:
    return [index for index in range(len(call.tensors), len(call.inputs)) if call.inputs[index].ndim > 1]


def cache_lengths(call: Call) -> list[Axis]:
    return [
        (index, 0) for index in range(len(call.tensors), len(call.inputs)) if call.inputs[index].ndim == 1
    ]


def _guess(call: Call, seen: Sequence[Shapes]) -> tuple[tuple[Axis, ...], list[Axis]]:
    """Rows of whole numbers are tokens, whose count and length are sure to vary. Waiting for that costs builds."""
    tensors = call.tensors
    rows = [i for i, x in enumerate(tensors) if x.ndim == 2 and not (x.is_floating_point() or x.is_complex())]
    if not rows:
        return (), []
    leading = [(i, 0) for i, x in enumerate(tensors) if x.ndim > 1] + [(i, 1) for i in _buffers(call)]
    batch = tuple((i, axis) for i, axis in leading if all(s[i][axis] == s[rows[0]][0] for s in seen))
    sizes = {tensors[i].shape[1] for i in rows} - ({1} if call.past_lengths else set())
    lengths = [
        (i, axis)
        for i, x in enumerate(tensors)
        if (axis := min(x.ndim - 1, 1)) >= 0 and x.ndim <= 3 and x.shape[axis] in sizes
    ]
    if call.caches:  # what an encoder gave
        lengths += [
            (i, 1) for i, x in enumerate(tensors) if x.ndim == 3 and x.is_floating_point() and x.shape[1] > 1
        ]
    return batch, lengths
