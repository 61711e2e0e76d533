"""Chooses the sizes that a graph leaves open, from the calls that its part has had."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxfusion.accelerating.adapter import decoders
from fxfusion.accelerating.calls import Call

Axis = tuple[int, int]  # an input, and one of its axes
Shapes = Sequence[Sequence[int]]


class Choice(NamedTuple):
    dynamic: frozenset[Axis]
    batch: tuple[Axis, ...] = ()  # those among them that are taken to be one size


class Hints(NamedTuple):
    earlier: Sequence[Shapes]
    all_vary: bool
    only_steps: bool  # a graph for such a cache has refused the call, as where a model treats one token in its own way


def choices(call: Call, inputs: Sequence[torch.Tensor], hints: Hints) -> list[Choice]:
    """From the boldest, which export may refuse, to the most careful."""
    shapes, buffers, earlier = [x.shape for x in inputs], _buffers(call, inputs), hints.earlier
    growing = frozenset(cache_lengths(call, inputs) + [(index, 3) for index in buffers])
    if call.respelt:
        rows, lengths = decoders.open_axes(call.tensor_names, call.tensors, hints.only_steps)
        batch = (*rows, *((index, 1) for index in buffers))
        return [Choice(growing.union(batch, lengths), batch), Choice(growing.union(lengths))]
    varied = growing | {
        (index, axis)
        for other in earlier
        for index, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if other[index][axis] != size
    }
    batch, lengths = _guess(call, [shapes, *earlier])
    wanted = [Choice(varied.union(batch, lengths), batch), Choice(varied.union(lengths)), Choice(varied)]
    if hints.all_vary:
        wanted[:0] = _all_varying(call, varied.union(lengths), batch or _leading(call, [shapes, *earlier]))
    return list(dict.fromkeys(wanted if growing else [*wanted, Choice(frozenset())]))


def _all_varying(call: Call, known: frozenset[Axis], batch: tuple[Axis, ...]) -> list[Choice]:
    """Export fixes those that the model does not let vary. A size of 1 may broadcast, so only a batch of 1 is open."""
    longer = [(i, axis) for i, x in enumerate(call.tensors) for axis, size in enumerate(x.shape) if size > 1]
    return [Choice(known.union(longer, batch), batch), Choice(known.union(longer))]


def _leading(call: Call, seen: Sequence[Shapes], first: int | None = None) -> tuple[Axis, ...]:
    """The axes where a batch would be that have always been as long as that of one input."""
    found = [(i, 0) for i, x in enumerate(call.tensors) if x.ndim > 1]
    found += [(i, 1) for i in _buffers(call, call.inputs)]
    model = (first, 0) if first is not None else next(iter(found), (0, 0))
    return tuple((i, axis) for i, axis in found if all(s[i][axis] == s[model[0]][model[1]] for s in seen))


def _buffers(call: Call, inputs: Sequence[torch.Tensor]) -> list[int]:
    return [index for index in range(len(call.tensors), len(inputs)) if inputs[index].ndim > 1]


def cache_lengths(call: Call, inputs: Sequence[torch.Tensor]) -> list[Axis]:
    return [(index, 0) for index in range(len(call.tensors), len(inputs)) if inputs[index].ndim == 1]


def _guess(call: Call, seen: Sequence[Shapes]) -> tuple[tuple[Axis, ...], list[Axis]]:
    """Rows of whole numbers are tokens, whose count and length are sure to vary. Waiting for that costs builds."""
    tensors = call.tensors
    rows = [i for i, x in enumerate(tensors) if x.ndim == 2 and not (x.is_floating_point() or x.is_complex())]
    if not rows:
        return (), []
    batch = _leading(call, seen, rows[0])
    sizes = {tensors[i].shape[1] for i in rows} - ({1} if call.caches else set())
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
