"""Copies of modules that can be traced or run without touching the original."""

from __future__ import annotations

import copy
import functools
import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import nn

from fxfusion.errors import CaptureError
from fxfusion.support import object_parts
from fxfusion.support.forks import awaited_by_forks
from fxfusion.support.object_parts import (
    CONTAINERS,
    NOTHING,
    Parts,
    Variable,
    is_made_whole,
    kind_of,
    parts_of,
)
from fxfusion.support.reach import Reach, home_of, is_library

M = TypeVar("M", bound=nn.Module)
Convert = Callable[[torch.Tensor], Any]

# Export patches nn.Module for the whole process while it traces, and an isolated copy rebinds globals.
TRACING_LOCK = awaited_by_forks(threading.RLock())
# These hold state that cannot be taken apart.
_COPIED_WHOLE = (
    np.ndarray, bytearray, random.Random, np.random.Generator, np.random.RandomState, torch.Generator,
)  # fmt: skip
_CACHED_FUNCTION = type(functools.cache(len))


class Copy(Generic[M]):
    """Copies modules, what their attributes hold, and whatever else leads to these or to a converted tensor."""

    def __init__(self, module: M, convert: Convert, through_code: bool) -> None:
        self.reach = reach = Reach(module, through_code)
        self._twins: dict[int, Any] = {}
        objects = reach.objects
        for key, item in objects.items():
            if key not in reach.parts and (twin := _copy_closed(item, convert)) is not item:
                self._twins[key] = twin
        # Most objects are a module's empty tables, which are dealt with in bulk.
        self._empty = {key for key, parts in reach.parts.items() if parts is NOTHING}
        # A list or dict that only a hook holds is the caller's log. The tensors in it are no reason to copy it.
        self.copied = self._with_holders(self._owned(), ()) | self._with_holders(self._twins, CONTAINERS)
        self._twins.update({key: type(objects[key])() for key in self.copied & self._empty})
        self._filled = {
            key: parts.map(self.twin)
            for key, parts in reach.parts.items()
            # The copy of a proxy is the copy of its object.
            if parts is not NOTHING and key in self.copied and type(objects[key]) not in weakref.ProxyTypes
        }
        for key, parts in self._filled.items():
            twin = self.twin(objects[key])
            if parts.attributes:
                object_parts.set_attributes(twin, parts.attributes)
        for key, parts in self._filled.items():  # only now can keys be hashed
            if parts.items:
                object_parts.set_items(self._twins[key], parts.items)
        self.module: M = self.twin(module)
        self._shared = {key: parts for key, parts in reach.parts.items() if key not in self.copied}

    def _owned(self) -> set[int]:
        objects, parts = self.reach.objects, self.reach.parts
        filled = parts.keys() - self._empty
        pending = [key for key in filled if issubclass(type(objects[key]), nn.Module)]
        seen, held = set(pending), set[int]()
        while pending:
            held.update(keys := [*map(id, parts[pending.pop()].all())])
            for key in filled.intersection(keys):
                if key not in seen and not callable(objects[key]) and _can_copy(objects[key]):
                    seen.add(key)
                    pending.append(key)
        return {key for key in seen if not is_made_whole(objects[key])} | (held & self._empty)

    def _with_holders(self, keys: Iterable[int], stops: tuple[type, ...]) -> set[int]:
        found = set(keys)
        pending = list(found)
        while pending:
            for key in self.reach.holders.get(pending.pop(), ()):
                holder = self.reach.objects[key]
                if key not in found and not self._stops_at(key, stops) and _can_copy(holder):
                    found.add(key)
                    pending.append(key)
        return found

    def _stops_at(self, key: int, stops: tuple[type, ...]) -> bool:
        objects = self.reach.objects
        # The keywords of a partial and the defaults of a function are a part of it.
        return kind_of(type(objects[key])) in stops and not any(
            callable(objects[holder]) and is_made_whole(objects[holder]) for holder in self.reach.holders[key]
        )

    def twin(self, item: Any) -> Any:
        key = id(item)
        if key not in self.copied:
            return item
        if key not in self._twins:
            self._twins[key] = (
                object_parts.remade(item, [*map(self.twin, self.reach.parts[key].items)])
                if is_made_whole(item)
                else object_parts.blank_like(item)
            )
        return self._twins[key]

    def has_changed(self) -> bool:
        """True if an object on the copy's side no longer holds what it did when the copy was made."""
        made = [(self._twins[key], parts) for key, parts in self._filled.items()]
        shared = [(self.reach.objects[key], parts.map(self.twin)) for key, parts in self._shared.items()]
        has_filled_one = any(self._twins[key] for key in self.copied & self._empty)
        return has_filled_one or any(differs(item, parts) for item, parts in (*made, *shared))

    def redirect(self) -> None:
        """Points what could not be copied at the copy."""
        for key, parts in self._shared.items():
            put_parts(self.reach.objects[key], parts.map(self.twin))

    def restore(self) -> list[Any]:
        """Puts everything back as it was found. Gives the objects that had changed although they have a copy."""
        objects = self.reach.objects
        changed = [
            key
            for key, parts in self.reach.parts.items()
            if (parts is not NOTHING or objects[key]) and put_parts(objects[key], parts)
        ]
        return [objects[key] for key in changed if key in self.copied]


def _copy_closed(item: Any, convert: Convert) -> Any:
    if isinstance(item, torch.Tensor):
        return convert(item)
    if isinstance(item, torch.jit.ScriptModule):
        twin = copy.deepcopy(item)
        for name, tensor in (*item.named_parameters(), *item.named_buffers()):
            path, _, field = name.rpartition(".")
            setattr(functools.reduce(getattr, filter(None, path.split(".")), twin), field, convert(tensor))
        return twin
    return copy.deepcopy(item) if type(item) in _COPIED_WHOLE else item


def _can_copy(item: Any) -> bool:
    cls = type(item)
    if cls is Variable:
        return False
    if kind_of(cls) is not object or issubclass(cls, nn.Module):
        return True
    # A copy would free a resource twice, or fail a library's test for its one instance.
    home = home_of(cls)
    return not hasattr(cls, "__del__") and not (is_library(home) and any(x is item for x in home.values()))


def differs(item: Any, parts: Parts) -> bool:
    if type(item) in CONTAINERS and not item:
        return bool(parts.items)
    now = parts_of(item)
    if is_made_whole(item):
        return not now._replace(items=[]).is_same(parts._replace(items=[]))
    if kind_of(type(item)) is set:
        return {*map(id, now.items)} != {*map(id, parts.items)}
    return not now.is_same(parts)


def put_parts(item: Any, parts: Parts) -> bool:
    if has_changed := differs(item, parts):
        object_parts.set_attributes(item, parts.attributes)
        object_parts.set_items(item, parts.items)
    return has_changed


def structural_copy(module: M, convert: Convert) -> M:
    """A copy to keep, with its tensors mapped through ``convert``. Its hooks and closures point at the copy.

    Globals still point at the original, and a hook still writes to a list of the caller's.
    """
    return Copy(module, convert, through_code=False).module


@contextmanager
def isolated_copy(module: M, convert: Convert) -> Iterator[Copy[M]]:
    """A copy to run inside the block. Globals point at it meanwhile, and what it changes is put back."""
    with TRACING_LOCK:
        made = Copy(module, convert, through_code=True)
        cached = [item for item in made.reach.objects.values() if type(item) is _CACHED_FUNCTION]
        misses = [function.cache_info().misses for function in cached]
        try:
            made.redirect()
            yield made
        finally:
            touched = made.restore()
            for function, before in zip(cached, misses):
                if function.cache_info().misses != before:
                    function.cache_clear()  # it may hold a fake tensor now
    if touched:
        raise CaptureError(
            f"{type(module).__name__} changes one of its parts, of type {type(touched[0]).__name__}, through a "
            "reference that cannot be pointed at a copy. Reach that part through self, or use "
            "torch.compile(model, backend='fxfusion')."
        )


def named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and plain tensor attributes, under every name that they have."""
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, held in (*owner._parameters.items(), *owner._buffers.items(), *vars(owner).items()):
            if isinstance(held, torch.Tensor) and not held.is_mkldnn:  # packed weights are not state
                yield f"{path}.{name}" if path else name, held


def has_hooks(module: nn.Module) -> bool:
    return any(
        (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    )
