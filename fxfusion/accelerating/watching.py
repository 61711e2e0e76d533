"""Notices when anything has changed that a module's ``forward`` may read."""

from __future__ import annotations

import operator
import queue
import random
import sys
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import chain
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from fxfusion.accelerating.weights import Counted, adopt, counters_of
from fxfusion.accelerating.wrapping import is_own
from fxfusion.ir.constants import has_data
from fxfusion.support.object_parts import CONTAINERS, Parts, Variable, is_made_whole, kind_of, parts_of
from fxfusion.support.reach import ATOMS, Reach
from fxfusion.support.torch_internals import dict_version

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# generate() reads this and forward does not. A traced module lacks it, so one that does read it stays eager.
NOT_FOR_FORWARD = "generation_config"
_UNREAD = frozenset(
    {name for name in vars(nn.Module()) if "hook" in name and name not in _HOOKS}
    | {"_non_persistent_buffers_set", "_flat_weights", "_flat_weight_refs", NOT_FOR_FORWARD}
)
# What these hold can change, and cannot be looked at.
_HIDING_STATE = (
    random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator, queue.Queue,
    queue.SimpleQueue, ContextVar, threading.local,
)  # fmt: skip
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"
_ABSENT = object()
_version = operator.attrgetter("_version")


class Readable(Reach):
    """All that ``forward`` can reach. The module's own hooks run around it, and so are no part of that."""

    def __init__(self, module: nn.Module) -> None:
        self._root = module
        super().__init__(module, through_code=True)
        self.modules = [item for item in self.objects.values() if issubclass(type(item), nn.Module)]
        self.tensors = [item for item in self.objects.values() if issubclass(type(item), torch.Tensor)]

    def _parts_of(self, item: Any) -> Parts:
        parts = parts_of(item)
        if not issubclass(type(item), nn.Module):
            return parts
        unread = _UNREAD.union(_HOOKS) if item is self._root else _UNREAD
        read = {k: v for k, v in parts.attributes.items() if k not in unread and not is_own(k, v)}
        owner = next(cls for cls in type(item).__mro__ if "forward" in vars(cls))
        self._variable(owner, "forward")  # also where it is a library's, whose code is not followed
        return Parts(read, parts.items)

    def hooked(self) -> tuple[nn.Module, dict[int, Any]] | None:
        """A module inside that has hooks, which a graph would not call, and their table."""
        tables = (
            (each, vars(each).get(name)) for each in self.modules if each is not self._root for name in _HOOKS
        )
        return next(((each, table) for each, table in tables if table and has_effects(table)), None)

    def hidden_state(self) -> type | None:
        kinds = {type(item) for key, item in self.objects.items() if key not in self.parts}
        return next((cls for cls in kinds if issubclass(cls, _HIDING_STATE)), None)

    def change_from(self, earlier: Readable) -> str:
        """Names something that differs, for a message."""
        for key, parts in self.parts.items():
            before = earlier.parts.get(key, parts).attributes
            for name in parts.attributes | before:
                if parts.attributes.get(name, _ABSENT) is not before.get(name, _ABSENT):
                    return "a variable of a closure" if name == "cell_contents" else name
        return "a list, a dict or a buffer"

    def structure(self) -> tuple[Any, ...]:
        """Equal where everything but the contents of tensors is. Holds while these objects live."""
        numbers = {key: number for number, key in enumerate(self.parts)}

        def named(item: Any) -> Any:
            if type(item) in ATOMS:
                return type(item), repr(item) if isinstance(item, (float, complex)) else item
            if id(item) in numbers:
                return numbers[id(item)]
            return "object", id(item), item.tobytes() if isinstance(item, (np.ndarray, np.generic)) else None

        return tuple(
            (
                type(item := self.objects[key]),
                item.__code__ if type(item) is FunctionType else None,
                *parts.attributes,
                *map(named, parts.all()),
            )
            for key, parts in self.parts.items()
        )


def has_effects(hooks: dict[int, Any]) -> bool:
    """transformers leaves hooks behind that do nothing but fill the outputs of a model around them."""
    return any(getattr(hook, "__module__", None) != _OUTPUT_CAPTURING for hook in [*hooks.values()])


def is_collecting_outputs() -> bool:
    """True while a transformers model that runs eagerly waits for what those hooks see."""
    collector = getattr(sys.modules.get(_OUTPUT_CAPTURING), "_active_collector", None)
    return collector is not None and bool(collector.get())


def _contents(tensor: torch.Tensor) -> Any:
    dense = tensor.detach().resolve_conj().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return dense.shape, dense.view(-1).view(torch.uint8).numpy().tobytes()


class Watch:
    """``holds`` runs before every call, so its loops are in C, and it looks at no parameter of the snapshot."""

    def __init__(self, readable: Readable) -> None:
        self._readable = readable  # keeps the objects, and with them their ids
        dicts: list[Any] = []
        self._sequences: list[Any] = []
        self._others: list[tuple[Any, Parts]] = []
        self._variables: list[tuple[Any, str, Any]] = []
        self._cells: list[tuple[Any, Any]] = []
        for key, parts in readable.parts.items():
            item = readable.objects[key]
            kind = kind_of(type(item))
            if kind is Variable:
                self._variables.append((item.namespace, item.name, parts.attributes.get(item.name, _ABSENT)))
            elif kind is CellType and parts.attributes:
                self._cells.append((item, item.cell_contents))
            elif not is_made_whole(item):
                if kind in CONTAINERS:
                    (dicts if issubclass(kind, dict) else self._sequences).append(item)
                if type(item) not in CONTAINERS:
                    own = object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else None
                    dicts += [] if own is None else [own]
                    if own is None or parts.attributes.keys() - own.keys():
                        self._others.append((item, parts_of(item)))
        self._empty = [item for item in (*dicts, *self._sequences) if type(item) in CONTAINERS and not item]
        empty = {*map(id, self._empty)}
        self._dicts = [item for item in dicts if id(item) not in empty]
        self._sequences = [item for item in self._sequences if id(item) not in empty]
        self._items = [*chain.from_iterable(self._sequences)]
        self._arrays = [item for item in readable.objects.values() if type(item) is np.ndarray]
        adopt(readable.modules)
        counters = chain.from_iterable(map(counters_of, readable.tensors))
        self._tensors = [*{id(x): x for x in counters}.values()]
        # Globals, and tensors that were made in inference mode, show a write only in their contents.
        self._uncounted = [x for x in readable.tensors if has_data(x) and not isinstance(x, Counted)]
        # torch refuses to swap the contents of a tensor that is weakly referenced.
        self._pins = [*map(weakref.ref, readable.tensors)]
        polls: list[tuple[Any, list[Any]]] = [
            (_version, self._tensors),
            (_contents, self._uncounted),
            (dict_version, self._dicts),
            (len, self._sequences),
            (np.ndarray.tobytes, self._arrays),
        ]
        readings = [(read, items, [*map(read, items)]) for read, items in polls]
        self._polls: list[Any] = [each for each in readings if each[1]]
        self.structure = readable.structure()
        self.weights = [*map(id, readable.tensors)], readings[0][2], readings[1][2]

    def holds(self) -> bool:
        for read, items, expected in self._polls:
            if [*map(read, items)] != expected:
                return False
        if any(self._empty):
            return False
        for namespace, name, held in self._variables:
            if namespace.get(name, _ABSENT) is not held:
                return False
        for cell, held in self._cells:
            if cell.cell_contents is not held:
                return False
        for item, parts in self._others:
            if not parts_of(item).is_same(parts):
                return False
        return not self._items or all(map(operator.is_, chain.from_iterable(self._sequences), self._items))
