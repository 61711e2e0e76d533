"""One call to a part, as the flat tensors that a graph takes and the form that it assumes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import nn

from fxfusion.accelerating import caches
from fxfusion.accelerating.masks import MASK, mask_of_ones
from fxfusion.accelerating.nests import OPAQUE, Nest, Unfit
from fxfusion.accelerating.surroundings import Reads
from fxfusion.support.signatures import signature_of


class Convention:
    """What is known of how one module is called."""

    def __init__(self, module: nn.Module) -> None:
        self.names = tuple(signature_of(module.forward).parameters)
        # For most decoders of transformers no mask means a mask of ones. Each graph checks that.
        self.adds_mask = (
            callable(getattr(type(module), "prepare_inputs_for_generation", None))
            and not getattr(getattr(module, "config", None), "is_encoder_decoder", True)
            and MASK in self.names
        )


class Call(Nest):
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], convention: Convention) -> None:
        super().__init__()
        self.caches: list[tuple[Any, caches.Store]] = []
        lacks_mask = convention.adds_mask and not args and kwargs.get(MASK) is None
        mask = mask_of_ones(kwargs) if lacks_mask else None
        self.kwargs, self.mask_is_added = kwargs, mask is not None
        given = kwargs if mask is None else {**kwargs, MASK: mask}
        if len(given) > 1:  # only **kwargs can see the order of keywords
            given = {name: None for name in convention.names if name in given} | given
        self.take_arguments(args, given)
        self.key = (*self.form, torch.get_default_dtype())
        self._inputs = None if self.caches else self.tensors

    def _take_other(self, item: Any) -> None:
        if caches.is_cache(item):
            store = caches.store_of(item)
            self._note(item)
            self.form += OPAQUE, store.form
            self.caches.append((item, store))
        else:
            super()._take_other(item)

    @property
    def inputs(self) -> list[torch.Tensor]:
        """Only now are the caches read into their buffers."""
        if self._inputs is None:
            self._inputs = [*self.tensors, *(x for _, store in self.caches for x in store.tensors())]
        return self._inputs

    @cached_property
    def reads(self) -> Reads:
        """Filled when eager runs on it, to check a new graph."""
        return Reads()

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
