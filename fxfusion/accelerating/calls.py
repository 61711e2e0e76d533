"""One call to a part, as the flat tensors that a graph takes and the form that it assumes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from fxfusion.accelerating import caches
from fxfusion.accelerating.nests import OPAQUE, Nest, Unfit

MASK = "attention_mask"


class Call(Nest):
    """``generates`` says that the module is a decoder of transformers, for which no mask means a mask of ones."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], generates: bool) -> None:
        super().__init__()
        self.caches: list[tuple[Any, caches.Store]] = []
        # generate() drops a mask of ones. With the mask put back, padded batches need no graphs of their own.
        mask = _mask_of_ones(kwargs) if generates and not args and kwargs.get(MASK) is None else None
        self.mask_is_added = mask is not None
        given = kwargs if mask is None else {**kwargs, MASK: mask}
        if generates and given.get(MASK) is not None:
            given = {MASK: None, **given}  # in one place, wherever it stood
        self.take((args, given))
        self.key = tuple(self.form)

    def _take_other(self, item: Any) -> None:
        if caches.is_cache(item):
            store = caches.store_of(item)
            self._note(item)
            self.form += OPAQUE, store.form
            self.caches.append((item, store))
        else:
            super()._take_other(item)

    @cached_property
    def inputs(self) -> list[torch.Tensor]:
        return [*self.tensors, *(x for _, store in self.caches for x in store.tensors())]

    @property
    def past_lengths(self) -> list[int]:
        return [length for _, store in self.caches for length in store.lengths]

    def check_tensors(self) -> None:
        if not self.tensors or any(x.is_meta or not x.numel() for x in self.tensors):
            raise Unfit("it takes no tensor, or one without contents")


class Result(Nest):
    """A cache that the model has made is an object like any other."""

    def may_copy(self, item: Any) -> bool:
        return caches.is_cache_part(item)


def _mask_of_ones(kwargs: dict[str, Any]) -> torch.Tensor | None:
    ids = kwargs.get("input_ids")
    cache = next(filter(caches.is_cache, kwargs.values()), None)
    if cache is None or type(ids) is not torch.Tensor or ids.ndim != 2:
        return None
    caches.store_of(cache)  # another kind may count its length in a tensor
    return torch.ones(
        ids.shape[0], cache.get_seq_length() + ids.shape[1], dtype=torch.long, device=ids.device
    )
