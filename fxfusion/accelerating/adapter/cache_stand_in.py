"""The cache that a model is given while it is traced, which notes the new states and keeps none."""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch

from fxfusion.accelerating.adapter.caches import PROGRESS, CacheForm, Slot, Store, window_of
from fxfusion.accelerating.nests import Unfit
from fxfusion.support.object_parts import parts_of
from fxfusion.support.torch_internals import DisableTorchFunction


class Updates(NamedTuple):
    """What a graph gives for a cache: a stack of new states for each group of slots."""

    groups: tuple[tuple[Slot, ...], ...]
    shelves: tuple[int, ...]  # that the first groups are. The layers of the others were empty.

    def apply(self, cache: Any, store: Store, stacks: Iterator[torch.Tensor]) -> None:
        shelves = self.shelves if store.lengths else ()
        if shelves:
            store.write(shelves, [next(stacks) for _ in shelves])
            store.show(shelves)
        states = {
            slot: x for slots in self.groups[len(shelves) :] for slot, x in zip(slots, next(stacks).unbind())
        }
        for index in sorted({index for index, _ in states}):
            cache.update(states[index, 0], states[index, 1], index)


class _LengthOnly:
    """A layer that tells its length and not whether it has been used, so that a trace holds for an empty one too."""

    def __init__(self, layer: Any, length: Any) -> None:
        vars(self).update(layer=layer, cumulative_length=length)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self.layer)

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    def __getattr__(self, name: str) -> Any:
        if name in PROGRESS:
            raise Unfit(f"it reads the {name} of a layer of its cache")
        held = getattr(self.layer, name)
        return MethodType(held.__func__, self) if getattr(held, "__self__", None) is self.layer else held

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unfit("it changes its cache other than by update()")


class CacheStandIn:
    """With ``real``, the layers update themselves as they do outside, for the answer that a graph must give."""

    def __init__(self, form: CacheForm, lead: int, tensors: Iterator[torch.Tensor], real: bool) -> None:
        self._form, self._real = form, real
        self._new: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._with_lead: dict[Slot, torch.Tensor] = {}
        self.cache = cache = form.cls()
        vars(cache).update(form.settings, update=self._update)
        layers = [cls(window) if window else cls() for cls, window in form.layers]
        cache.layers = [*layers]
        for shelf in form.shelves:
            buffer, size = next(tensors), next(tensors).shape[0]
            if shelf.window is None:
                start, end, seen = lead, size, size - lead
            else:
                start, end, seen = size - 1, size + shelf.window - 2, next(tensors).shape[0]
            torch._check(end < buffer.shape[3])
            if may_be_empty := lead and shelf.window is None and not real:
                start = 0
            past = buffer.narrow(3, start, end - start)
            for position, (index, side) in enumerate(shelf.slots):
                layer = layers[index]
                if may_be_empty:
                    cache.layers[index], self._with_lead[index, side] = (
                        _LengthOnly(layer, seen),
                        past[position],
                    )
                    continue
                vars(layer).update(is_initialized=True, dtype=buffer.dtype, device=buffer.device)
                setattr(layer, "values" if side else "keys", past[position])
                if form.layers[index][1]:
                    layer.cumulative_length = seen
        self._left = {id(item): parts_of(item) for item in (cache, *layers)}

    def _update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        cache, new = self.cache, (key_states, value_states)
        if layer_idx in self._new or layer_idx < 0:
            raise Unfit("it updates a layer of its cache twice")
        while cache.layer_class_to_replicate and len(cache.layers) <= layer_idx:
            cache.layers.append(cache.layer_class_to_replicate())
            self._left[id(cache.layers[-1])] = parts_of(cache.layers[-1])
        layer = cache.layers[layer_idx]
        self._check(layer)
        if type(layer) is _LengthOnly:
            joined = (torch.cat([self._with_lead[layer_idx, side], x], -2) for side, x in enumerate(new))
            whole = tuple(x.narrow(2, 1, x.shape[2] - 1) for x in joined)
            vars(layer)["cumulative_length"] += key_states.shape[-2]
        else:
            whole = (
                type(cache).update(cache, *new, layer_idx, *args, **kwargs)
                if self._real
                else _grown(layer, new)
            )
            self._left[id(layer)] = parts_of(layer)
        self._new[layer_idx] = new
        self._versions += [(x, _version(x)) for x in (*new, *whole)]
        return whole

    def _check(self, item: Any) -> None:
        item = item.layer if type(item) is _LengthOnly else item
        if id(item) not in self._left or not parts_of(item).is_same(self._left[id(item)]):
            raise Unfit("it changes its cache other than by update()")

    def finish(self) -> tuple[Updates, list[torch.Tensor]]:
        for item in (self.cache, *self.cache.layers):
            self._check(item)
        if any(_version(x) != version for x, version in self._versions):
            raise Unfit("it writes to keys or values that it has cached")
        if len(self._new) == 1 and len(self.cache.layers) > 1:
            raise Unfit("it updates only one layer of the cache")
        shelves, shelved = [], set()
        for number, shelf in enumerate(self._form.shelves):
            layers = {index for index, _ in shelf.slots}
            shelved |= layers
            if layers <= self._new.keys():
                shelves.append(number)
            elif not layers.isdisjoint(self._new):
                raise Unfit("it updates only some layers of the cache")
        first: dict[Any, list[Slot]] = {}
        for index in sorted(self._new.keys() - shelved):
            for side, x in enumerate(self._new[index]):
                first.setdefault((x.dtype, x.device, int(x.shape[1]), int(x.shape[-1])), []).append(
                    (index, side)
                )
        groups = (*(self._form.shelves[number].slots for number in shelves), *map(tuple, first.values()))
        stacks = [torch.stack([self._new[index][side] for index, side in slots]) for slots in groups]
        return Updates(groups, tuple(shelves)), stacks


def _grown(layer: Any, new: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    past = layer.keys, layer.values
    whole = tuple(x.contiguous() if old is None else torch.cat([old, x], -2) for old, x in zip(past, new))
    layer.keys, layer.values, layer.is_initialized = *whole, True
    if window_of(layer):
        # Cutting to the window would tie the graph to one side of it, and few models look.
        layer.keys = layer.values = None
        layer.cumulative_length += new[0].shape[-2]
    return whole


def _version(tensor: torch.Tensor) -> int:
    with DisableTorchFunction():  # or a trace would take it for the model's question, and start again in full
        return tensor._version
