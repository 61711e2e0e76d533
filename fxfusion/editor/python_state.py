"""Notices what a run of the model's code did to Python objects. A graph would not do it again."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from fxfusion.editor.proxies import OUT_OF_PLACE
from fxfusion.support import object_parts
from fxfusion.support.object_parts import Parts, is_made_whole, parts_of
from fxfusion.support.reach import ATOMS, Reach

_ABSENT = object()


class PythonState:
    """All that a module can reach, and the generators of Python and NumPy, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._reach = Reach(module, through_code=True)
        self._draws = random.getstate(), np.random.get_state()

    def change(self, but: str = "") -> str | None:
        """The first change since then, in words. `but` names an attribute that does not count."""
        python, numpy = self._have_drawn()
        if python or numpy:
            return f"it draws from {'Python' if python else 'NumPy'}'s random module"
        for key, before in self._changed():
            item = self._reach.objects[key]
            old, new = _table(item, before), _table(item, parts_of(item))
            for name in old | new:
                if name != but and not _is_alike(old.get(name, _ABSENT), new.get(name, _ABSENT), name):
                    return f"it assigns to {name!r}" if type(name) is str else f"it changes {self._name(key)}"
        return None

    def restore(self) -> None:
        """A copy of a model still reaches the caller's globals."""
        for key, before in self._changed():
            object_parts.set_attributes(self._reach.objects[key], before.attributes)
            object_parts.set_items(self._reach.objects[key], before.items)
        python, numpy = self._have_drawn()
        if python:
            random.setstate(self._draws[0])
        if numpy:
            np.random.set_state(self._draws[1])

    def _have_drawn(self) -> tuple[bool, bool]:
        python, numpy = self._draws
        return random.getstate() != python, not all(map(np.array_equal, np.random.get_state(), numpy))

    def _changed(self) -> list[tuple[int, Parts]]:
        objects = self._reach.objects
        return [
            (key, before)
            for key, before in self._reach.parts.items()
            if not is_made_whole(objects[key]) and not parts_of(objects[key]).is_same(before)
        ]

    def _name(self, key: int) -> str:
        item, holders = self._reach.objects[key], self._reach.holders[key]
        names = (
            name
            for holder in holders
            for name, held in self._reach.parts[holder].attributes.items()
            if held is item
        )
        return next(map(repr, names), f"a {type(item).__name__}")


def _table(item: Any, parts: Parts) -> dict[Any, Any]:
    pairs = zip(parts.items[::2], parts.items[1::2]) if isinstance(item, dict) else enumerate(parts.items)
    return parts.attributes | dict(pairs)


def _is_alike(old: Any, new: Any, name: Any) -> bool:
    """`self.count += 1` on a tensor is no change: the graph has that write."""
    if old is new or type(old) in ATOMS:
        return old is new or (type(old) is type(new) and old == new)
    if not (torch.is_tensor(old) and isinstance(new, fx.Proxy) and new.node.target in OUT_OF_PLACE):
        return False
    source: Any = new.node
    while source.target in OUT_OF_PLACE:
        source = source.args[0]
    return source.op == "get_attr" and source.target.rpartition(".")[2] == name
