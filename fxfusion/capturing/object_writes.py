"""The writes that a traced call makes to Python objects, which export drops. The result makes them from its outputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from fxfusion.capturing.built import BuiltModule
from fxfusion.capturing.failures import USE_THE_BACKEND
from fxfusion.capturing.terms import Given, Store
from fxfusion.errors import CaptureError
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.support.module_copies import Copy, differs, put_parts
from fxfusion.support.object_parts import Parts, Variable, is_made_whole, parts_of
from fxfusion.support.reach import ATOMS, Reach
from fxfusion.support.torch_internals import pytree

MODULE_TABLES = frozenset(vars(nn.Module()))
_TAKEN = frozenset({*dir(BuiltModule), "interface", "packed", "meta", "report"})
_ABSENT = object()


def _places(item: Any, place: Given) -> Iterator[tuple[Any, Given]]:
    if type(item) not in ATOMS:
        yield item, place
    for path, part in pytree.tree_flatten_with_path(item, is_leaf=lambda x: x is not item)[0]:
        if path:
            (key,) = (getattr(path[0], name) for name in ("idx", "key", "name") if hasattr(path[0], name))
            step = isinstance(path[0], pytree.GetAttrKey), key
            yield from _places(part, Given(place.argument, (*place.steps, step)))


def entries_of(item: Any, parts: Parts | None = None) -> dict[Any, Any]:
    """The items of a dict, or the attributes of anything else."""
    parts = parts_of(item) if parts is None else parts
    return dict(zip(parts.items[::2], parts.items[1::2])) if isinstance(item, dict) else parts.attributes


def _tensors_in(item: Any, known: Any) -> list[torch.Tensor]:
    """Leaves out what is reached through the objects that were there before the call."""

    class Fresh(Reach):
        def _parts_of(self, item: Any) -> Parts:
            return Parts({}, []) if id(item) in known else parts_of(item)

    if type(item) in ATOMS:
        return []
    return [x for x in Fresh(item, through_code=False).objects.values() if isinstance(x, torch.Tensor)]


class ObjectWrites:
    """Is made just before the call of ``copy``. ``arguments`` has an item for each parameter of forward."""

    def __init__(self, copy: Copy[nn.Module], arguments: Sequence[Any]) -> None:
        self._name = type(copy.module).__name__
        found = [pair for index, item in enumerate(arguments) for pair in _places(item, Given(index))]
        self._given = {id(item): place for item, place in reversed(found)}
        originals = [copy.reach.objects[key] for key in copy.reach.parts]
        self._originals = {id(copy.twin(item)): item for item in originals}
        objects = [*map(copy.twin, originals), *(item for item, _ in found if not torch.is_tensor(item))]
        self._before = {
            id(item): (item, parts_of(item))
            for item in objects
            if not is_made_whole(item) and not isinstance(item, (torch.Tensor, *SYMBOLIC))
        }
        arrays = (copy.twin(item) for item in copy.reach.objects.values() if type(item) is np.ndarray)
        self._arrays = [(array, array.tobytes()) for array in arrays]
        self._paths: dict[int, tuple[str, ...]] = {}
        self._tables: set[int] = set()
        modules = [(tuple(filter(None, path.split("."))), part) for path, part in copy.module.named_modules()]
        for path, module in modules:
            for name, held in vars(module).items():
                if name in MODULE_TABLES:
                    self._tables.add(id(held))
                elif id(held) in self._before:
                    self._paths.setdefault(id(held), (*path, name))
        self._paths |= {id(module): path for path, module in modules}
        for item, _ in self._before.values():  # the owner of a method that stands for a model
            if isinstance(item, nn.Module) and item._modules is copy.module._modules:
                self._paths[id(item)] = ()
        self._modules = [module for _, module in modules]

    def undo(self) -> None:
        for item, parts in self._before.values():
            put_parts(item, parts)

    def buffers(self) -> list[Any]:
        """What the buffers that were there before the call hold now."""
        tables = (self._before.get(id(module._buffers)) for module in self._modules)
        return [table.get(key) for table, parts in filter(None, tables) for key in parts.items[::2]]

    def changes(self) -> list[tuple[Any, Any]]:
        """Each changed object, with its new or replaced entries: a dict by key or name, or a list."""
        found: list[tuple[Any, Any]] = []
        for item, before in self._before.values():
            if id(item) in self._tables or not differs(item, before):
                continue
            if isinstance(item, (list, deque, set)):
                old = {*map(id, before.items)}
                found.append((item, [x for x in parts_of(item).items if id(x) not in old]))
            else:
                was, now = entries_of(item, before), entries_of(item)
                found.append((item, {k: v for k, v in now.items() if was.get(k, _ABSENT) is not v}))
        return found

    def given_dicts(self) -> list[dict[Any, Any]]:
        return [item for item, _ in self._before.values() if isinstance(item, dict) and self.is_given(item)]

    def changed_arrays(self) -> bool:
        return any(array.tobytes() != before for array, before in self._arrays)

    def holders(self, item: Any) -> list[tuple[nn.Module, str]]:
        return [
            (module, name) for module in self._modules for name, held in vars(module).items() if held is item
        ]

    def original(self, item: Any) -> Any:
        return self._originals.get(id(item))

    def is_given(self, item: Any) -> bool:
        return id(item) in self._given

    def label(self, item: Any, key: Any) -> str:
        if isinstance(item, (nn.Module, Variable)) or id(item) not in self._paths:
            is_name = isinstance(key, str) and not isinstance(item, dict)
            name = key if is_name else f"a {type(item).__name__}"
            return "a variable of a closure" if name == "cell_contents" else name
        return key if isinstance(key, str) and not isinstance(item, dict) else self._paths[id(item)][-1]

    def holds(self, value: Any, is_wanted: Callable[[torch.Tensor], bool]) -> bool:
        return any(map(is_wanted, _tensors_in(value, self._before)))

    def stores(self, is_wanted: Callable[[torch.Tensor], bool], shares: bool) -> list[tuple[Store, Any]]:
        """Every write to an input, and the other writes of wanted tensors. With ``shares`` the model gets these too."""
        found = []
        for item, new in self.changes():
            is_sequence = isinstance(new, list)
            kind: Any = "sequence" if is_sequence else "keys" if isinstance(item, dict) else "attributes"
            if self.is_given(item):
                before, now = self._before[id(item)][1], parts_of(item)
                removed = () if is_sequence else (*(entries_of(item, before).keys() - entries_of(item)),)
                content = self.marked(now.items if is_sequence else new, tensors_too=True)
                if is_sequence or content or removed:
                    found.append((Store(kind, self._given[id(item)], removed), self._checked(item, content)))
            elif is_sequence:
                if self.holds(new, is_wanted):
                    raise self._refusal(item, None, "a graph cannot keep a list from call to call")
            elif wanted := {key: value for key, value in new.items() if self.holds(value, is_wanted)}:
                original, path = self.original(item), self._paths.get(id(item))
                if original is item:  # it is no part of the model, but the caller's own
                    store = Store(kind, None, live=item)
                elif path is None or (path or (*wanted,))[0] in _TAKEN:
                    store = Store(kind, None, live=original)
                    if not shares:
                        raise self._refusal(
                            item, next(iter(wanted)), "the optimised module has no such place"
                        )
                else:
                    store = Store(kind, path, live=original if shares else None)
                wanted = {self._key(key): value for key, value in wanted.items()}
                found.append((store, self._checked(item, self.marked(wanted))))
        return found

    def _key(self, key: Any) -> Any:
        """The caller looks for its own layer, or that layer's id, and not for the copy's."""
        if type(key) is tuple:
            return tuple(self._key(part) for part in key)
        if type(key) is int:
            return id(self._originals[key]) if key in self._originals else key
        return self._originals.get(id(key), key)

    def marked(self, tree: Any, tensors_too: bool = False) -> Any:
        """With a ``Given`` in place of each container among the inputs, so that the caller gets that very object."""

        def is_marked(item: Any) -> bool:
            return self.is_given(item) and (tensors_too or not isinstance(item, (torch.Tensor, *SYMBOLIC)))

        return pytree.tree_map(lambda x: self._given[id(x)] if is_marked(x) else x, tree, is_leaf=is_marked)

    def _checked(self, item: Any, content: Any) -> Any:
        for key, value in content.items() if isinstance(content, dict) else [(None, content)]:
            for leaf in pytree.tree_leaves(value):
                if type(leaf) not in ATOMS and not isinstance(leaf, (torch.Tensor, *SYMBOLIC)):
                    raise self._refusal(item, key, f"a graph cannot make a {type(leaf).__name__}")
        return content

    def _refusal(self, item: Any, key: Any, why: str) -> CaptureError:
        return CaptureError(
            f"{self._name} stores a result in {self.label(item, key)}, which would be lost: {why}. Return it from "
            f"forward, assign the tensor to an attribute of the module, or use {USE_THE_BACKEND}."
        )
