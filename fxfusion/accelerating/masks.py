"""Gives a decoder a mask of ones where it has none, if that means the same to it.

generate() drops a mask of ones. With the mask put back, padded batches need no graphs of their own.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from fxfusion.accelerating import caches
from fxfusion.support.comparison import difference
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import QuietMode, pytree, storage_id

MASK = "attention_mask"


def mask_of_ones(kwargs: dict[str, Any]) -> torch.Tensor | None:
    ids = kwargs.get("input_ids")
    cache = next(filter(caches.is_cache, kwargs.values()), None)
    if cache is None or type(ids) is not torch.Tensor or ids.ndim != 2:
        return None
    caches.store_of(cache)  # another kind may count its length in a tensor
    return torch.ones(
        ids.shape[0], cache.get_seq_length() + ids.shape[1], dtype=torch.long, device=ids.device
    )


def ones_mean_no_mask(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """A model that finds its padding itself may answer alike on this call, but it reads its inputs to do so."""
    reads, answer = _run(module, kwargs)
    reads_with_mask, answer_with_mask = _run(module, kwargs | {MASK: mask_of_ones(kwargs)})
    return reads == reads_with_mask and difference(answer, answer_with_mask) is None


def _run(module: nn.Module, kwargs: dict[str, Any]) -> tuple[list[Any], list[torch.Tensor]]:
    given = {name: x.clone() if torch.is_tensor(x) else copy.deepcopy(x) for name, x in kwargs.items()}
    inputs = {storage_id(x): name for name, x in given.items() if torch.is_tensor(x) and name != MASK}
    with torch.no_grad(), own_draws(), _Reading(inputs) as reading:
        answer = type(module).forward(module, **given)
    return reading.reads, [*filter(torch.is_tensor, pytree.tree_leaves(answer))]


class _Reading(QuietMode):
    """Notes each op that reads one of the inputs, or a copy of one."""

    def __init__(self, inputs: dict[int, str]) -> None:
        super().__init__()
        self._inputs, self._copies = inputs, []  # type: ignore[var-annotated]
        self.reads: list[tuple[Any, list[str]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
        if names := [self._inputs[key] for key in map(storage_id, given) if key in self._inputs]:
            self.reads.append((func, names))
            if torch.is_tensor(result) and not result.is_floating_point():
                self._copies.append(result)  # so that no other tensor takes its place
                self._inputs.setdefault(storage_id(result), names[0])
        return result
