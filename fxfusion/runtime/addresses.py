"""What must hold of a tensor before code outside torch reads its memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxfusion.errors import InputError

PLAIN = (torch.Tensor, torch.nn.Parameter)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides)]) if all(shape) else 0


def span(x: torch.Tensor) -> int:
    """Likewise, in bytes."""
    return x.nbytes if x.is_contiguous() else extent(x.shape, x.stride()) * x.itemsize


def address_of(x: torch.Tensor, itemsize: int, span: int) -> int:
    """0 unless the tensor has so many bytes there, aligned. A ZeroTensor has none, nor has a freed storage."""
    address, skipped = x.data_ptr(), x.storage_offset() * itemsize
    if address <= skipped or address % itemsize or skipped + span > x.untyped_storage().nbytes():
        return 0
    return address


def readable(x: torch.Tensor) -> torch.Tensor:
    """The tensor if its memory holds its values, or else a copy. A subclass or another device answers for itself."""
    if type(x) not in PLAIN or not x.is_cpu:
        return x
    if x.layout is not torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        raise InputError(
            f"This module was compiled for dense tensors, but one is {kind}. Make it dense first."
        )
    needed = span(x)
    if not needed or (address_of(x, x.itemsize, needed) and not x.is_neg() and not x.is_conj()):
        return x
    if (room := x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize) < needed:
        raise InputError(
            f"A tensor of the shape {list(x.shape)} needs {needed} bytes, but its storage has been resized and "
            f"holds {max(room, 0)}. Give it its memory back before the call."
        )
    return x.clone()
