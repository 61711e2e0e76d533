"""Whether two real tensors share memory. Saved modules refer to ``check_apart`` by its name."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion.errors import InputError
from fxfusion.support.torch_internals import is_fake, storage_id


class OverlapError(InputError):
    """It is raised before the call has had any effect."""


def may_overlap(one: Any, other: Any) -> bool:
    if is_fake(one) or one.is_meta:
        return storage_id(one) == storage_id(other)
    (start, end), (other_start, other_end) = _span(one), _span(other)
    return one.device == other.device and start < other_end and other_start < end


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    if not tensor.numel():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.element_size()


def check_apart(written: torch.Tensor, other: torch.Tensor, names: str) -> None:
    if may_overlap(written, other):
        raise OverlapError(
            f"The inputs {names} share memory, which they did not in the examples, and a pass has moved a write to "
            "one past a use of the other. Pass a clone, or optimise the model again on such inputs."
        )
