"""The op by which a graph of torch.compile calls a region. Dynamo cannot trace the call itself."""

from __future__ import annotations

import secrets
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fxfusion.errors import InputError

_regions: WeakValueDictionary[int, Any] = WeakValueDictionary()


def handle_of(region: Any) -> int:
    """It is random, so that a graph which outlives its process finds no other region."""
    _regions[handle := secrets.randbits(62)] = region
    return handle


def _region(handle: int) -> Any:
    if (region := _regions.get(handle)) is None:
        raise InputError(
            'This graph calls a module of target="codegen" that is gone. To export a model, use target="portable".'
        )
    return region


@torch.library.custom_op("fxfusion::call_region", mutates_args=())
def call_region(handle: int, inputs: list[Tensor]) -> list[Tensor]:
    return _region(handle).forward(*inputs)  # type: ignore[no-any-return]


@call_region.register_fake
def _(handle: int, inputs: list[Tensor]) -> list[Tensor]:
    return _region(handle).fake_results(inputs)  # type: ignore[no-any-return]
