"""Notices when anything has changed that a module's ``forward`` may read."""

from __future__ import annotations

import array
import gc
import mmap
import operator
import queue
import random
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from fxfusion.accelerating.adapter.output_hooks import has_effects
from fxfusion.accelerating.snapshot import may_resize
from fxfusion.accelerating.wrapping import is_own
from fxfusion.runtime.weight_watch import WeightWatch, can_watch
from fxfusion.support.object_parts import (
    CONTAINERS,
    NOTHING,
    Parts,
    Variable,
    is_made_whole,
    kind_of,
    parts_of,
)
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
    queue.SimpleQueue, ContextVar, threading.local, torch.jit.ScriptModule, mmap.mmap,
)  # fmt: skip
_ABSENT = object()
_ARRAYS = (np.ndarray, bytearray, array.array, memoryview)


class Readable(Reach):
    """All that ``forward`` can reach. The module's own hooks run around it, and so are no part of that."""

    def __init__(self, module: nn.Module) -> None:
        self._root = module
        super().__init__(module, through_code=True)
        self.modules = [item for item in self.objects.values() if issubclass(type(item), nn.Module)]

    def _parts_of(self, item: Any) -> Parts:
        parts = parts_of(item)
        if not issubclass(type(item), nn.Module):
            return parts
        unread = _UNREAD.union(_HOOKS) if item is self._root else _UNREAD
        read = {
            k: v
            for k, v in parts.attributes.items()
            if k not in unread and not (type(v) is MethodType and is_own(k, v))
        }
        owner = next(cls for cls in type(item).__mro__ if "forward" in vars(cls))
        self._variable(owner, "forward")  # also where it is a library's, whose code is not followed
        return Parts(read, parts.items)

    def hooked(self) -> tuple[nn.Module, dict[int, Any]] | None:
        """A module inside that has hooks, which a graph would not call, and their table."""
        tables = (
            (each, vars(each).get(name)) for each in self.modules if each is not self._root for name in _HOOKS
        )
        return next(((each, table) for each, table in tables if table and has_effects(table)), None)

    def hidden_state(self) -> str | None:
        """Names something whose changes no watch would notice."""
        kinds = {type(item) for key, item in self.objects.items() if key not in self.parts}
        if hiding := next((cls for cls in kinds if issubclass(cls, _HIDING_STATE)), None):
            return hiding.__name__
        odd = (
            x for x in _tensors(self.objects.values()) if not (can_watch(x) or x.is_meta or _is_wrapper(x))
        )
        return next(("tensor that is not dense" for _ in odd), None)

    def own_tensors(self) -> Iterator[torch.Tensor]:
        """Those of the module and its layers, except buffers that may grow. Any other may be the caller's."""
        tables = (x for each in self._root.modules() for x in (each._parameters, each._buffers, vars(each)))
        tensors = _tensors(held for table in tables for held in table.values())
        return (x for x in tensors if isinstance(x, nn.Parameter)) if may_resize(self) else tensors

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
            return "object", id(item), _contents(item) if issubclass(type(item), _ARRAYS) else None

        def described(item: Any, parts: Parts) -> Any:
            code = item.__code__ if type(item) is FunctionType else None
            return type(item), code, *parts.attributes, *map(named, parts.all())

        objects = self.objects
        return tuple(
            type(objects[key]) if parts is NOTHING else described(objects[key], parts)
            for key, parts in self.parts.items()
        )


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _tensors(items: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among the items, and those inside them, such as the integers and scales of a quantised one."""
    for item in items:
        if issubclass(type(item), torch.Tensor):
            yield item
            if _is_wrapper(item):
                yield from _tensors(getattr(item, name) for name in item.__tensor_flatten__()[0])


def _contents(item: Any) -> Any:
    return (item.shape, item.dtype, item.tobytes()) if isinstance(item, np.ndarray) else bytes(item)


class Watch:
    """``holds`` runs before every call, so its loops are in C."""

    def __init__(self, readable: Reach, own_tensors: Iterable[torch.Tensor] = ()) -> None:
        self._readable = readable  # keeps the objects, and with them their ids
        self.tensors = [*_tensors(readable.objects.values())]
        dicts: list[Any] = [vars(x) for x in self.tensors if _is_wrapper(x)]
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
        # Variables are looked up only if their module or class has changed.
        scopes = (x if type(x) is dict else gc.get_referents(x)[0] for x, _, _ in self._variables)
        self._scopes = [*{id(scope): scope for scope in scopes}.values()]
        self._scope_versions: list[int] = []
        self._empty = [item for item in (*dicts, *self._sequences) if type(item) in CONTAINERS and not item]
        empty = {*map(id, self._empty)}
        self._dicts = [item for item in dicts if id(item) not in empty]
        self._sequences = [item for item in self._sequences if id(item) not in empty]
        self._items = [*chain.from_iterable(self._sequences)]
        self._dense = [*filter(can_watch, self.tensors)]
        self._weights = WeightWatch(self._dense, own_tensors)
        polls: list[tuple[Any, list[Any]]] = [
            (dict_version, self._dicts),
            (len, self._sequences),
            (_contents, [item for item in readable.objects.values() if issubclass(type(item), _ARRAYS)]),
        ]
        self._polls = [(read, items, [*map(read, items)]) for read, items in polls if items]
        self.weights = [*map(id, self.tensors)], self._weights.contents

    def holds(self) -> bool:
        for read, items, expected in self._polls:
            if (now := [*map(read, items)]) != expected:
                # What was set and put back has a new version too. Tracing any model of transformers does that.
                if read is not dict_version or not self._readable.is_as_found():
                    return False
                expected[:] = now
        if any(self._empty) or (self._dense and not self._weights.holds(self._dense)):
            return False
        if (versions := [*map(dict_version, self._scopes)]) != self._scope_versions:
            if any(scope.get(name, _ABSENT) is not held for scope, name, held in self._variables):
                return False
            self._scope_versions = versions
        for cell, held in self._cells:
            if cell.cell_contents is not held:
                return False
        for item, parts in self._others:
            if not parts_of(item).is_same(parts):
                return False
        return not self._items or all(map(operator.is_, chain.from_iterable(self._sequences), self._items))
