"""Where numbers lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxfusion.targets.codegen.ir.sizes import Size


@dataclass(eq=False)
class Buffer:
    """Memory that a region reads or writes. If it is none of the call's tensors and no constant, it is workspace."""

    dtype: torch.dtype
    size: Size = 0
    place: int | None = None  # among the inputs and outputs
    data: torch.Tensor | None = None


class Address(NamedTuple):
    buffer: Buffer
    offset: Size = 0


def held_at(data: torch.Tensor) -> Address:
    return Address(Buffer(data.dtype, data=data))
