"""Points the closures, partials and hooks of a deep copy at that copy. `deepcopy` leaves them as they are."""

from __future__ import annotations

from collections import defaultdict
from types import FunctionType
from typing import Any

from torch import nn

from fxfusion.support import object_parts
from fxfusion.support.object_parts import is_made_whole, kind_of, parts_of
from fxfusion.support.reach import ATOMS, is_library, names_in


class Repointing:
    """Remakes only what leads to an original, so a hook still writes to a list of the caller's.

    `memo` is the one that `deepcopy` filled while it made `root`.
    """

    def __init__(self, root: nn.Module, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._copies = {id(twin) for key, twin in memo.items() if id(twin) != key}
        self._objects: dict[int, Any] = {id(root): root}
        holders = defaultdict(list)
        originals, pending = [], [root]
        for item in pending:
            cls: type = type(item)
            if memo.get(id(item), item) is not item:
                originals.append(id(item))
            elif kind_of(cls) is not None:
                for part in (*parts_of(item).all(), *_globals_of(item).values()):
                    if type(part) not in ATOMS:
                        holders[id(part)].append(id(item))
                        if id(part) not in self._objects:
                            self._objects[id(part)] = part
                            pending.append(part)
        self._stale: set[int] = set()
        for key in originals:
            fresh = set(holders[key]) - self._stale
            self._stale |= fresh
            originals += [holder for holder in fresh if not self._is_own(holder)]
        self._twins: dict[int, Any] = {}

    def outside_modules(self) -> list[nn.Module]:
        """Those that were not copied although they hold a part that was. They need a deep copy too."""
        held = (self._objects[key] for key in self._stale if key not in self._copies)
        return [item for item in held if isinstance(item, nn.Module)]

    def apply(self) -> None:
        stale = [self._objects[key] for key in self._stale]
        filled = [(self._twin(item), parts_of(item).map(self._twin)) for item in stale]
        for item, (twin, parts) in zip(stale, filled):
            object_parts.set_attributes(twin, parts.attributes)
            for name, held in self._stale_globals(item).items():
                twin.__globals__[name] = self._twin(held)
        for twin, parts in filled:  # only now can keys be hashed
            object_parts.set_items(twin, parts.items)

    def _is_own(self, key: int) -> bool:
        """True for a part of the copy that can be changed where it is."""
        return key in self._copies and not is_made_whole(self._objects[key])

    def _stale_globals(self, item: Any) -> dict[str, Any]:
        return {
            name: held
            for name, held in _globals_of(item).items()
            if id(held) in self._stale or self._memo.get(id(held), held) is not held
        }

    def _twin(self, item: Any) -> Any:
        key = id(item)
        if key not in self._stale or self._is_own(key):
            return self._memo.get(key, item)
        if key not in self._twins:
            self._twins[key] = self._remade(item) if is_made_whole(item) else object_parts.blank_like(item)
        return self._twins[key]

    def _remade(self, item: Any) -> Any:
        twin = object_parts.remade(item, [*map(self._twin, parts_of(item).items)])
        if not self._stale_globals(item):
            return twin
        return FunctionType(twin.__code__, dict(twin.__globals__), twin.__name__, None, twin.__closure__)


def _globals_of(item: Any) -> dict[str, Any]:
    if type(item) is not FunctionType or is_library(item.__globals__):
        return {}
    used, _ = names_in(item.__code__)
    return {name: item.__globals__[name] for name in used if name in item.__globals__}
