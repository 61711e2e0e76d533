"""One call to a part, as the flat tensors that a graph takes and the form that it assumes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fxfusion.accelerating.adapter import caches
from fxfusion.accelerating.adapter.decoders import Decoder, Respelt
from fxfusion.accelerating.nests import OPAQUE, Nest, Unfit
from fxfusion.accelerating.surroundings import Reads
from fxfusion.support.signatures import signature_of


class Convention:
    """What is known of how one module is called."""

    def __init__(self, module: nn.Module) -> None:
        self._names = tuple(signature_of(module.forward).parameters)
        self._decoder = Decoder.of(module)

    def calls(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
        """The ways to take a call, from the one whose graph serves most others."""
        if self._decoder and not args and (respelt := self._decoder.respelt(kwargs)):
            yield Call(args, self._in_order(respelt.kwargs), respelt)
        yield Call(args, self._in_order(kwargs))

    def _in_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Only ``**kwargs`` can see the order of keywords."""
        return {name: None for name in self._names if name in kwargs} | kwargs if len(kwargs) > 1 else kwargs


class Call(Nest):
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], respelt: Respelt | None = None) -> None:
        super().__init__()
        self.caches: list[tuple[Any, caches.Store]] = []
        self.kwargs, self.respelt = kwargs, respelt
        self.lead = int(respelt is not None)  # of its caches' buffers
        self.take_arguments(args, kwargs)
        self.default_dtype = torch.get_default_dtype()
        self.key = (*self.form, self.lead, self.default_dtype)
        self.cache_forms = [store.form for _, store in self.caches]
        self.past_lengths = [length for _, store in self.caches for length in store.lengths]
        self._inputs = None if self.caches else self.tensors

    def _take_other(self, item: Any) -> None:
        if caches.is_cache(item):
            store = caches.store_of(item)
            self._note(item)
            self.form += OPAQUE, store.form.emptied if self.respelt else store.form
            self.caches.append((item, store))
        else:
            super()._take_other(item)

    @property
    def inputs(self) -> list[torch.Tensor]:
        """Only now are the caches read into their buffers."""
        if self._inputs is None:
            self._inputs = [*self.tensors, *(x for _, store in self.caches for x in store.tensors(self.lead))]
        return self._inputs

    @cached_property
    def reads(self) -> Reads:
        """Filled when eager runs on it, to check a new graph."""
        return Reads()

    @property
    def is_prompt(self) -> bool:
        return bool(self.caches) and not self.past_lengths

    @property
    def tensor_names(self) -> list[str]:
        """For a respelt call, whose tensors are all keywords."""
        return [next(name for name, item in self.kwargs.items() if item is x) for x in self.tensors]

    def check_tensors(self) -> None:
        if not self.tensors or any(x.is_meta or not x.numel() for x in self.tensors):
            raise Unfit("it takes no tensor, or one without contents")


class Result(Nest):
    """A cache that the model has made is an object like any other."""

    def may_copy(self, item: Any) -> bool:
        return caches.is_cache_part(item)
