"""Makes inputs of other sizes and with other values from a module's examples."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from fxfusion.capturing.inputs import nest
from fxfusion.capturing.interface import Interface
from fxfusion.diagnostics.observation import Call
from fxfusion.diagnostics.random_values import RandomValues, fills, merged
from fxfusion.errors import InputError
from fxfusion.ir.constants import has_data
from fxfusion.ir.desc import parse_size
from fxfusion.shapes.layouts import axis_order
from fxfusion.shapes.symbols import solve_linear


def as_call(interface: Interface, flat: Sequence[Any], keywords: Collection[str] = ()) -> Call:
    """The arguments that have these leaves. Those named in ``keywords`` are passed by name."""
    named = nest(interface.arguments, list(flat))
    bound = interface.signature.bind_partial()
    bound.arguments = {name: item for name, item in named.items() if name not in keywords}  # type: ignore[assignment]
    return bound.args, bound.kwargs | {name: named[name] for name in keywords if name in named}


def other_sizes(interface: Interface, flat: Sequence[Any]) -> Iterator[tuple[str, list[Any]]]:
    """For each dynamic size in turn: the leaves with it made 1, a little different and much larger."""
    shapes = [[parse_size(str(size)) for size in getattr(check, "shape", ())] for check in interface.checks]
    examples = {}
    for shape, item in zip(shapes, flat):
        for axis, size in enumerate(shape):
            if linear := solve_linear(size):
                symbol, scale, offset = linear
                examples[symbol] = (item.shape[axis] - offset) // scale
    for symbol, example in examples.items():
        for value in sorted({1, max(example - 1, 1), example + 1, 2 * example} - {example, 0}):
            sizes = examples | {symbol: value}
            resized = [
                _resize(item, [int(size.subs(sizes)) for size in shape]) if shape else item
                for shape, item in zip(shapes, flat)
            ]
            try:
                interface.check(resized)
            except InputError:
                continue  # outside the declared range
            yield f"{symbol} = {value}", resized


def _resize(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Repeats or drops slices, so that indices stay in range and masks stay masks."""
    if list(tensor.shape) == shape:
        return tensor
    resized = torch.empty_permuted(shape, axis_order(tensor), dtype=tensor.dtype, device=tensor.device)
    if not tensor.numel():
        return resized.zero_()
    for axis, (old, new) in enumerate(zip(tensor.shape, shape)):
        tensor = tensor.detach().index_select(axis, torch.arange(new, device=tensor.device) % old)
    return resized.copy_(tensor)


def may_be_indices(item: Any) -> bool:
    """True for whole numbers other than 0 and 1."""
    return has_data(item) and not item.is_complex() and _is_whole(item) and not _is_flags(item)


def holds_real_numbers(item: Any) -> bool:
    """False for floating-point masks and indices too."""
    return has_data(item) and item.is_floating_point() and not (_is_whole(item) and item.any())


class FreshValues(RandomValues):
    """Values for a model's inputs. Only the example tells what the model takes, so each stays of its kind."""

    @torch.no_grad()
    def near(self, example: Any) -> Any:
        """Within the example's range. Gives ``example`` itself where it cannot be varied."""
        if not has_data(example) or example.numel() < 2:
            return example
        if example.is_complex() or not example.any():
            return self.like(example, 1.0, False)
        if _is_flags(example):
            return self.flags(example)
        if not example.is_floating_point():
            return self._shuffled(example)
        hidden = fills(example)
        if (hidden | (example == 0)).all():  # a mask that is added
            return torch.zeros_like(example).masked_fill_(self.flags(hidden), example.min())
        if _is_whole(example):
            return self._shuffled(example)
        kept = hidden | ~example.double().isfinite()
        low, high = example[~kept].double().aminmax() if not kept.all() else (0.0, 0.0)
        return merged(example, kept, low + (high - low) * torch.special.ndtr(self.normal(example)))

    @torch.no_grad()
    def wide(self, example: Any) -> Any:
        """Real numbers of either sign, and larger than the example's. All else stays."""
        if not holds_real_numbers(example) or not example.ndim:
            return example
        kept = fills(example) | ~example.double().isfinite()
        scale = 2 * example.double().masked_fill(kept, 0).square().mean().sqrt().item() or 2.0
        return merged(example, kept, self.normal(example) * scale)

    def _shuffled(self, indices: torch.Tensor) -> torch.Tensor:
        """Sorted ones, such as offsets and positions, stay. On a GPU a wrong one would end the process."""
        if not indices.is_cpu or (indices.double().diff() >= 0).all():
            return indices
        return torch.empty_like(indices).copy_(indices.gather(-1, self.normal(indices).argsort(-1)))


def _is_whole(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.double().equal(tensor.double().round())


def _is_flags(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())
