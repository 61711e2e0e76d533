"""Makes inputs of other sizes for a module that was built with dynamic shapes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from fxfusion.capturing.inputs import nest
from fxfusion.ir.desc import parse_size
from fxfusion.shapes.layouts import axis_order
from fxfusion.shapes.symbols import solve_linear
from fxfusion.support.errors import InputError


def at_other_sizes(module: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """For each dynamic size in turn: the examples with it made 1, a little different and much larger."""
    interface = module.interface
    bound = interface.signature.bind(*args, **kwargs)
    given = set(bound.arguments)
    bound.apply_defaults()
    flat = interface.flatten(list(bound.arguments.values()))
    shapes = [[parse_size(str(size)) for size in getattr(check, "shape", ())] for check in interface.checks]
    examples = {}
    for shape, item in zip(shapes, flat):
        for axis, size in enumerate(shape):
            if linear := solve_linear(size):
                symbol, scale, offset = linear
                examples[symbol] = (item.shape[axis] - offset) // scale
    for symbol, example in examples.items():
        for value in sorted({1, max(example - 1, 1), example + 1, 2 * example} - {example}):
            sizes = examples | {symbol: value}
            resized = [
                _resize(item, [int(size.subs(sizes)) for size in shape]) if shape else item
                for shape, item in zip(shapes, flat)
            ]
            try:
                interface.check(resized)
            except InputError:
                continue  # outside the declared range
            named = nest(interface.arguments, resized)
            bound.arguments = {name: named[name] for name in named if name in given}
            yield f"inputs with {symbol} = {value}", (bound.args, bound.kwargs)


def _resize(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Repeats or drops slices, so that indices stay in range and masks stay masks."""
    if list(tensor.shape) == shape:
        return tensor
    resized = torch.empty_permuted(shape, axis_order(tensor), dtype=tensor.dtype, device=tensor.device)
    for axis, (old, new) in enumerate(zip(tensor.shape, shape)):
        tensor = tensor.detach().index_select(axis, torch.arange(new, device=tensor.device) % old)
    return resized.copy_(tensor)
