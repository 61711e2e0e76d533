"""transformers' growing KV caches, kept so that a step neither copies the past nor has a tensor for each layer.

The caller's cache stays an ordinary one. Its keys and values become views of a few buffers with room to grow,
and it is read in again if anyone else has replaced them by more than a crop. Eager makes new
tensors at each step, so a step moves on to a new buffer if anyone has kept a view of the old one.

No size of a graph may be 0. So for one that takes prompts as well as steps, a buffer has a *lead*: one position ahead
of the states, which the graph joins to the new ones with the rest and then cuts off.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from fxfusion.accelerating.adapter import versions
from fxfusion.accelerating.nests import Unfit
from fxfusion.runtime.weight_watch import storage_users
from fxfusion.support.reach import ATOMS
from fxfusion.support.torch_internals import dict_version

MIN_ROOM = 64  # positions
CACHES = "transformers.cache_utils"
_SLIDING = "DynamicSlidingWindowLayer"
_LAYERS = ("DynamicLayer", _SLIDING, "DummyLayer")
_NO_SETTINGS = ("layers", "_is_user_defined")  # only generate() reads the second
# What a layer's update() changes. A graph assumes that its other attributes are those of a new layer.
PROGRESS = ("keys", "values", "is_initialized", "dtype", "device", "cumulative_length", "record_past")
_states = operator.attrgetter("keys", "values")
_STORES: weakref.WeakKeyDictionary[Any, Store] = weakref.WeakKeyDictionary()
Slot = tuple[int, int]  # a layer, and 0 for its keys or 1 for its values


def is_cache(item: Any) -> bool:
    """True for a cache of layers, and not for the pair of such that an encoder-decoder model has."""
    return isinstance(item, getattr(sys.modules.get(CACHES), "Cache", ())) and "layers" in vars(item)


def is_cache_part(item: Any) -> bool:
    return type(item).__module__ == CACHES


class Shelf(NamedTuple):
    """States of one shape, in a buffer of [slot, batch, head, position, channel]."""

    slots: tuple[Slot, ...]
    window: int | None  # set once a sliding window has dropped something


@dataclass(frozen=True)
class CacheForm:
    """All that a graph assumes of a cache."""

    cls: type
    settings: tuple[tuple[str, Any], ...]
    layers: tuple[tuple[type, int | None], ...]  # with the size of each one's sliding window
    shelves: tuple[Shelf, ...]
    kinds: tuple[tuple[torch.dtype, torch.device], ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.cls, self.settings, self.layers, self.shelves)))

    def __hash__(self) -> int:
        return self._hash  # type: ignore[attr-defined, no-any-return]

    @functools.cached_property
    def emptied(self) -> CacheForm:
        return replace(self, shelves=(), kinds=())


def store_of(cache: Any) -> Store:
    store = _STORES.get(cache)
    if store is None or not (store.holds(cache) or store.follows_crop(cache)):
        store = _STORES[cache] = Store(cache)
    return store


def reorder_in_place(cache: Any, sources: list[int]) -> bool:
    """Gives each row the states of its source. False if that is left to the cache."""
    store = _STORES.get(cache) if is_cache(cache) else None
    return store is not None and store.holds(cache) and store.reorder(sources)


class Store:
    """The buffers behind one cache. They are filled only when a graph asks for them."""

    def __init__(self, cache: Any) -> None:
        if not versions.knows_caches():
            raise Unfit(
                f"it takes a cache of transformers {versions.installed()}, which fxfusion does not know"
            )
        known = [getattr(sys.modules[CACHES], name, None) for name in _LAYERS]
        if type(cache) is not sys.modules[CACHES].DynamicCache or cache.offloading:
            raise Unfit(f"it takes a cache other than a DynamicCache in memory: {type(cache).__name__}")
        if not all(type(item) in ATOMS or isinstance(item, type) for _, item in _settings(cache)):
            raise Unfit("its cache has been given an object of another kind")
        self._layers = layers = list(cache.layers)
        groups: dict[Any, list[Slot]] = {}
        for index, layer in enumerate(layers):
            if type(layer) not in known or _layer_settings(layer) != _defaults(
                type(layer).__name__, window_of(layer)
            ):
                raise Unfit(f"its cache has a layer of type {type(layer).__name__}")
            for side, states in enumerate(_states(layer)):
                if states is None or not states.numel():
                    continue
                if type(states) is not torch.Tensor or states.ndim != 4 or states.requires_grad:
                    raise Unfit(
                        "its cache holds something other than plain keys and values without gradients"
                    )
                seen, length = layer.get_seq_length(), states.shape[2]
                window = None if seen == length else window_of(layer)
                if _records(layer) and seen >= layer.sliding_window:
                    raise Unfit("its cache keeps what a full window drops, to take drafts back")
                if length != (seen if window is None else window - 1):
                    raise Unfit("a layer of its cache is not as long as its window")
                groups.setdefault((states.shape, window, seen, states.dtype, states.device), []).append(
                    (index, side)
                )
        self.form = CacheForm(
            type(cache),
            _settings(cache),
            tuple((type(layer), window_of(layer)) for layer in layers),
            tuple(Shelf(tuple(slots), key[1]) for key, slots in groups.items()),
            tuple(key[3:] for key in groups),
        )
        self.lengths: list[int] = [key[0][2] for key in groups]  # where the states end, after the lead
        self._seen: list[int] = [key[2] for key in groups]
        self._sliding = [layer for layer in layers if window_of(layer)]
        self._buffers: list[torch.Tensor] = []
        self._lead = 0
        self._alike: dict[int, Any] = {}  # by shelf: up to which position each two rows are known to be equal
        self._note()

    @property
    def lacks_lead(self) -> bool:
        return bool(self._buffers) and not self._lead

    def _note(self) -> None:
        self._handed = [*chain.from_iterable(map(_states, self._layers))]
        self._versions = [*map(dict_version, map(vars, self._layers))]

    def holds(self, cache: Any) -> bool:
        return (
            cache.layers == self._layers
            and [*map(dict_version, map(vars, self._layers))] == self._versions
            and _settings(cache) == self.form.settings
            # A view is missing where a layer has a tensor of the caller's, or ``.data`` has been assigned.
            and all(self._other_views(number) >= 0 for number in range(len(self._buffers)))
        )

    def follows_crop(self, cache: Any) -> bool:
        """Takes back the last states, as the cache has done after a draft. False if it has changed otherwise."""
        form = self.form
        if not self._buffers or cache.layers != self._layers or _settings(cache) != form.settings:
            return False
        if len(self._buffers) != 1 or form.shelves[0].window:
            return False
        states = [_states(self._layers[index])[side] for index, side in form.shelves[0].slots]
        length = states[0].shape[-2] if type(states[0]) is torch.Tensor and states[0].ndim == 4 else 0
        if not 0 < length < self.lengths[0] or any(type(x) is not torch.Tensor for x in states):
            return False
        views = self._buffers[0].narrow(3, self._lead, length).unbind()
        if not all(map(torch.Tensor.is_set_to, states, views)) or Store(cache).form != form:
            return False
        del states, views
        self.lengths[0] = self._seen[0] = length
        self._alike.clear()
        self.show([0])  # which moves on if anyone has kept a view of what the next step overwrites
        return True

    def reorder(self, sources: list[int]) -> bool:
        """Beams share most of their past, so only what follows it is copied."""
        numbers = range(len(self._buffers))
        if not numbers or any(
            self._other_views(n) or self._buffers[n].shape[1] != len(sources) for n in numbers
        ):
            return False
        for number in numbers:
            buffer, end = self._buffers[number].data, self._lead + self.lengths[number]
            alike = self._alike.get(number, np.zeros((len(sources),) * 2, int))
            np.fill_diagonal(alike, end)
            moves = [
                (buffer[:, row, :, start:end], buffer[:, source, :, start:end].clone())
                for row, source in enumerate(sources)
                if (start := alike[row, source]) < end
            ]
            for place, states in moves:
                place.copy_(states)
            self._alike[number] = alike[np.ix_(sources, sources)]
        return True

    def steps_in_form(self) -> float:
        """How many more tokens it takes before a layer reaches its window."""
        open_shelves = (pair for pair in zip(self.form.shelves, self.lengths) if pair[0].window is None)
        left = (
            window - length
            for shelf, length in open_shelves
            for index, _ in shelf.slots
            if (window := self.form.layers[index][1])
        )
        return min(left, default=math.inf)

    def _other_views(self, number: int) -> int:
        return storage_users(self._buffers[number]) - 1 - len(self.form.shelves[number].slots)

    def tensors(self, lead: int) -> list[torch.Tensor]:
        """For each shelf its buffer, and a tensor whose size says where the states end.

        For a full window that size is one more than where they start, and another says how many were seen.
        """
        if not self._buffers or lead != self._lead:
            self._lead = lead
            self._move_in()
        found = []
        for shelf, buffer, length, seen in zip(self.form.shelves, self._buffers, self.lengths, self._seen):
            end = lead + length
            counts = (end,) if shelf.window is None else (end - shelf.window + 2, seen)
            found += [buffer, *(torch.zeros(n, dtype=torch.bool, device=buffer.device) for n in counts)]
        return found

    def _move_in(self) -> None:
        self._buffers = [self._filled(number, 0) for number in range(len(self.form.shelves))]
        slots = [slot for shelf in self.form.shelves for slot in shelf.slots]
        replaced = [weakref.ref(self._handed[2 * index + side]) for index, side in slots]
        self._hand_out(range(len(self._buffers)))
        for (index, side), reference in zip(slots, replaced):
            if (
                kept := reference()
            ) is not None:  # the caller may write to it, so it stays until a step replaces it
                setattr(self._layers[index], "values" if side else "keys", kept)
        self._note()

    def _filled(self, number: int, more: int) -> torch.Tensor:
        """A new buffer, so that whoever holds views of the old one keeps their values."""
        states = [self._handed[2 * index + side] for index, side in self.form.shelves[number].slots]
        batch, heads, length, width = states[0].shape
        self.lengths[number], lead = length, self._lead
        self._alike.pop(number, None)
        with torch.inference_mode(False):
            room = more + max(MIN_ROOM, length // 4)
            buffer = states[0].new_empty(len(states), batch, heads, lead + length + room, width)
        torch.stack(states, out=buffer.narrow(3, lead, length))
        buffer[..., :lead, :].zero_()
        buffer[..., lead + length :, :].zero_()
        return buffer

    def _hand_out(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            shelf, end = self.form.shelves[number], self._lead + self.lengths[number]
            start = self._lead if shelf.window is None else end - shelf.window + 1
            for (index, side), view in zip(shelf.slots, self._buffers[number][..., start:end, :].unbind()):
                setattr(self._layers[index], "values" if side else "keys", view)
        self._note()

    def write(self, numbers: Sequence[int], stacks: Sequence[torch.Tensor]) -> None:
        """Adds the new states of some shelves. The cache has them after ``show``."""
        for number, new in zip(numbers, stacks):
            count = new.shape[3]
            if self._lead + self.lengths[number] + count >= self._buffers[number].shape[3]:
                self._hand_out([number])
                self._buffers[number] = self._filled(number, count)
            # No view reaches so far, so the write need not count against those that autograd has saved.
            self._buffers[number].data.narrow(3, self._lead + self.lengths[number], count).copy_(new)
            self.lengths[number] += count
            self._seen[number] += count

    def show(self, numbers: Sequence[int]) -> None:
        for number in numbers if self._sliding else ():
            for index, _ in self.form.shelves[number].slots:
                if window_of(self._layers[index]):
                    self._layers[index].cumulative_length = self._seen[number]
        self._hand_out(numbers)
        for number in [number for number in numbers if self._other_views(number) > 0]:
            self._buffers[number] = self._filled(number, 0)
            self._hand_out([number])
        for layer in self._sliding:
            if (
                layer.keys is not None
                and layer.keys.ndim == 4
                and layer.keys.shape[2] >= layer.sliding_window
            ):
                # It has reached its window, and so belongs on another shelf. `holds` will say so.
                start = 0 if _records(layer) else 1 - layer.sliding_window
                layer.keys, layer.values = (x[:, :, start:] for x in _states(layer))


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if type(layer).__name__ == _SLIDING else None


def _records(layer: Any) -> bool:
    """Such a sliding layer differs from a plain one only once it is full."""
    return bool(getattr(layer, "record_past", False))


def _layer_settings(layer: Any) -> dict[str, Any]:
    return {k: torch.Tensor if torch.is_tensor(x) else x for k, x in vars(layer).items() if k not in PROGRESS}


@functools.cache
def _defaults(name: str, window: int | None) -> dict[str, Any]:
    cls = getattr(sys.modules[CACHES], name)
    return _layer_settings(cls(window) if window else cls())


def _settings(cache: Any) -> tuple[tuple[str, Any], ...]:
    return tuple(each for each in vars(cache).items() if each[0] not in _NO_SETTINGS)
