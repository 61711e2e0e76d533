"""Reads, writes and remakes the Python objects through which a model can reach its parts."""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque, set)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_DESCRIPTORS = (staticmethod, classmethod, property)
# These are made from their items, which cannot change afterwards.
_MADE_WHOLE = (
    tuple, frozenset, types.FunctionType, functools.partial, weakref.ref, *weakref.ProxyTypes, *_METHODS,
    *_DESCRIPTORS,
)  # fmt: skip
_WHOLE_KINDS = frozenset(_MADE_WHOLE)
_RECORDS = (argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap)
_TORCH_RECORDS = ("torch.nn.", "torch.distributions.", "torch.ao.")
# It keeps classes alive, and each GraphModule has its own. Every trace pays for each subclass of Module that lives.
_per_class: Callable[[Callable[[type], Any]], Callable[[type], Any]] = functools.lru_cache(maxsize=128)


@dataclass(eq=False)
class Variable:
    """A global variable or a class attribute. Code names it, so it cannot be copied."""

    scope: Any  # a dict of globals, or a class
    name: str

    @property
    def namespace(self) -> Any:
        return self.scope if isinstance(self.scope, dict) else vars(self.scope)


class Parts(NamedTuple):
    attributes: dict[str, Any]
    items: list[Any]  # of a dict, each key and then its value

    def all(self) -> list[Any]:
        return [*self.attributes.values(), *self.items]

    def map(self, function: Callable[[Any], Any]) -> Parts:
        if self is NOTHING:
            return self
        return Parts({k: function(v) for k, v in self.attributes.items()}, [*map(function, self.items)])

    def is_same(self, other: Parts) -> bool:
        return (
            self.attributes.keys() == other.attributes.keys()
            and len(self.items) == len(other.items)
            and all(map(operator.is_, self.attributes.values(), map(other.attributes.get, self.attributes)))
            and all(map(operator.is_, self.items, other.items))
        )


NOTHING = Parts({}, [])
TABLES = frozenset({dict, collections.OrderedDict, set})  # a module has a dozen, and most are empty


@_per_class
def kind_of(cls: type) -> Any:
    """The built-in class that says how to take an instance apart, or None if it stays closed."""
    if cls is Variable:
        return cls
    if issubclass(cls, (torch.Tensor, torch.Size, torch.jit.ScriptModule, enum.Enum, type)):
        return None
    package = str(cls.__module__).partition(".")[0]
    if package == "fxfusion" and not issubclass(cls, nn.Module) and cls is not _StrongReference:
        return None
    for base in (*CONTAINERS, *_MADE_WHOLE, types.CellType, types.SimpleNamespace):
        if issubclass(cls, base):
            return base
    if any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in cls.__mro__[:-1]):
        return None  # its state is in C
    # Loggers, threads, graphs, optimisers and the like are machinery, and no part of a model.
    machinery = package == "torch" or package in sys.stdlib_module_names
    is_record = issubclass(cls, (nn.Module, *_RECORDS)) or str(cls.__module__).startswith(_TORCH_RECORDS)
    return object if is_record or not machinery else None


def is_made_whole(item: Any) -> bool:
    return kind_of(type(item)) in _WHOLE_KINDS


@_per_class
def _slots(cls: type) -> dict[str, Any]:
    if cls is types.FunctionType:
        return {name: vars(cls)[name] for name in ("__defaults__", "__kwdefaults__")}
    if cls is types.CellType:
        return {"cell_contents": vars(cls)["cell_contents"]}
    declared = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    slots = {k: v for names in declared for k, v in names.items() if type(v) is types.MemberDescriptorType}
    if issubclass(cls, collections.defaultdict):
        slots["default_factory"] = vars(collections.defaultdict)["default_factory"]
    return slots


def _instance_dict(item: Any) -> dict[str, Any]:
    has_one = type(item).__dictoffset__ and not isinstance(item, (weakref.ref, *_DESCRIPTORS))
    return object.__getattribute__(item, "__dict__") if has_one else {}


def parts_of(item: Any) -> Parts:
    """Runs no code of the item's class."""
    if type(item) in TABLES and not item:
        return NOTHING
    kind = kind_of(type(item))
    if kind is Variable:
        return Parts({item.name: item.namespace[item.name]} if item.name in item.namespace else {}, [])
    attributes = dict(_instance_dict(item))
    for name, slot in _slots(type(item)).items():
        try:
            attributes[name] = slot.__get__(item)
        except (AttributeError, ValueError):  # it is empty
            continue
    return Parts(attributes, _items(item, kind))


def _items(item: Any, kind: Any) -> list[Any]:
    if issubclass(kind, dict):
        return [*itertools.chain.from_iterable(kind.items(item))]
    if kind in (*CONTAINERS, tuple, frozenset):
        return [*kind.__iter__(item)]
    if kind is types.FunctionType:
        return [*(item.__closure__ or ())]
    if kind is functools.partial:
        return [item.func, item.args, item.keywords]
    if kind in _METHODS:
        return [item.__self__, item.__func__ if isinstance(item, types.MethodType) else item.__name__]
    if kind in _DESCRIPTORS:
        return [item.fget, item.fset, item.fdel] if kind is property else [item.__func__]
    if kind is weakref.ref:
        return [item()]
    if kind in weakref.ProxyTypes:
        try:
            return [item.__repr__.__self__]
        except ReferenceError:
            return []
    return []


def set_attributes(item: Any, attributes: dict[str, Any]) -> None:
    if type(item) is Variable:
        is_class = isinstance(item.scope, type)
        if attributes:
            (type.__setattr__ if is_class else dict.__setitem__)(item.scope, item.name, attributes[item.name])
        elif item.name in item.namespace:
            (type.__delattr__ if is_class else dict.__delitem__)(item.scope, item.name)
        return
    slots, own = _slots(type(item)), _instance_dict(item)
    for name in own.keys() - attributes.keys():
        del own[name]
    own.update(
        {name: held for name, held in attributes.items() if name not in slots} if slots else attributes
    )
    for name, slot in slots.items():
        if name in attributes:
            slot.__set__(item, attributes[name])
        elif name in parts_of(item).attributes:
            slot.__delete__(item)


def set_items(item: Any, items: list[Any]) -> None:
    kind = kind_of(type(item))
    if kind not in CONTAINERS:
        return
    kind.clear(item)
    if issubclass(kind, dict):
        for key, held in zip(items[::2], items[1::2]):
            kind.__setitem__(item, key, held)
    else:
        (set.update if kind is set else kind.extend)(item, items)


def blank_like(item: Any) -> Any:
    """An empty object of the same class, for one that is not made whole."""
    kind = kind_of(type(item))
    blank = kind.__new__(type(item))
    if kind is collections.deque:
        kind.__init__(blank, (), item.maxlen)
    return blank


class _StrongReference(weakref.ref):  # type: ignore[type-arg]
    """Nothing else may hold the copy of what a weak reference points at."""

    target: Any


def remade(item: Any, items: list[Any]) -> Any:
    """An object like one that is made whole, with other items."""
    kind = kind_of(type(item))
    if kind in (tuple, frozenset):
        is_struct = hasattr(item, "n_fields")  # such as the result of torch.max
        return type(item)(items) if is_struct else kind.__new__(type(item), items)
    if kind is types.FunctionType:
        function = kind(item.__code__, item.__globals__, item.__name__, None, tuple(items))
        function.__qualname__, function.__module__ = item.__qualname__, item.__module__
        return function
    if kind is functools.partial:
        partial = kind.__new__(type(item), item.func)
        partial.__setstate__((items[0], items[1], items[2], None))
        return partial
    if kind in _METHODS:
        return kind(items[1], items[0]) if kind is types.MethodType else getattr(*items)
    if kind in _DESCRIPTORS:
        return kind(*items)
    if kind is weakref.ref:
        reference = _StrongReference(items[0])
        reference.target = items[0]
        return reference
    return items[0]  # a proxy
