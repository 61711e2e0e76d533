"""Finds every object that a model can reach."""

from __future__ import annotations

import dis
import functools
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fxfusion.support.object_parts import NOTHING, TABLES, Parts, Variable, is_made_whole, kind_of, parts_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
# How far each op's argument is shifted to give the position of a name.
_ON_GLOBALS = {dis.opmap["LOAD_GLOBAL"]: 1, dis.opmap["STORE_GLOBAL"]: 0, dis.opmap["DELETE_GLOBAL"]: 0}


def is_library(namespace: dict[str, Any]) -> bool:
    """True for the globals of Python's own modules, of installed packages and of fxfusion."""
    package = str(namespace.get("__name__")).partition(".")[0]
    file = namespace.get("__file__")
    if package in ("torch", "fxfusion"):
        return True
    return str(file).startswith(_INSTALLED) if file else package in sys.stdlib_module_names


def home_of(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _globals_in(code: CodeType) -> Iterator[str]:
    """``dis.get_instructions`` would take twenty times as long."""
    high = 0
    for op, low in zip(code.co_code[::2], code.co_code[1::2]):
        if op in _ON_GLOBALS:
            yield code.co_names[(high | low) >> _ON_GLOBALS[op]]
        high = (high | low) << 8 if op == dis.EXTENDED_ARG else 0


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that code uses, and every word that it may use as the name of an attribute."""
    used = {*_globals_in(code)}
    words = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    used |= words if "globals" in used else set()
    return frozenset(used.union(*(i[0] for i in inner))), frozenset(words.union(*(i[1] for i in inner)))


class Reach:
    """Follows attributes, items, closures and references. All tables go by ``id``.

    With ``through_code`` it also follows the globals and class attributes that the user's own code names.
    """

    def __init__(self, root: Any, through_code: bool) -> None:
        self.objects: dict[int, Any] = {}
        self.parts: dict[int, Parts] = {}  # of those that can be taken apart, as they were found
        self.holders: dict[int, list[int]] = defaultdict(list)
        self._pending = [root]
        self._scopes: set[int] = set()
        self._variables: set[tuple[int, str]] = set()
        self.words: set[str] = set()  # all that the user's own code may use as the name of an attribute
        self._unnamed: dict[str, list[Any]] = defaultdict(list)  # scopes, by a name that no code has used yet
        objects, pending = self.objects, self._pending
        while pending:
            if (key := id(item := pending.pop())) in objects:
                continue
            objects[key] = item
            if type(item) in TABLES and not item:
                self.parts[key] = NOTHING
                continue
            if kind_of(type(item)) is not None:
                self._take_apart(item)
            if through_code:
                self._follow_code(item)

    def is_as_found(self) -> bool:
        found = [(self.objects[key], parts) for key, parts in self.parts.items()]
        return all(is_made_whole(item) or self._parts_of(item).is_same(parts) for item, parts in found)

    def _take_apart(self, item: Any) -> None:
        key, holders = id(item), self.holders
        parts = self.parts[key] = self._parts_of(item)
        found = [part for part in parts.all() if type(part) not in ATOMS]
        self._pending += found
        for part in map(id, found):
            holders[part].append(key)

    def _parts_of(self, item: Any) -> Parts:
        return parts_of(item)

    def _follow_code(self, item: Any) -> None:
        cls = type(item)
        if cls is FunctionType:
            if not is_library(item.__globals__):
                used, words = names_in(item.__code__)
                for name in used:
                    self._variable(item.__globals__, name)
                self.words |= words
                for word in words:
                    for scope in self._unnamed.pop(word, ()):
                        self._variable(scope, word)
        elif cls is ModuleType:
            if not is_library(vars(item)):
                for name in list(vars(item)):
                    self._once_named(vars(item), name)
        elif issubclass(cls, type) or id(item) in self.parts:
            self._open_class(item if issubclass(cls, type) else cls)

    def _open_class(self, cls: type) -> None:
        if id(cls) in self._scopes:
            return
        self._scopes.add(id(cls))
        installed = [base for base in cls.__mro__ if is_library(home_of(base))]
        for base in cls.__mro__:
            for name in () if base in installed else list(vars(base)):
                # Python calls special methods, and a library those that it lets a subclass override.
                if name.startswith("__") or any(name in vars(other) for other in installed):
                    if name != "__init__" and callable(vars(base)[name]):
                        self._variable(base, name)
                else:
                    self._once_named(base, name)

    def _once_named(self, scope: Any, name: str) -> None:
        if name in self.words:
            self._variable(scope, name)
        else:
            self._unnamed[name].append(scope)

    def _variable(self, scope: Any, name: str) -> None:
        if (id(scope), name) not in self._variables:
            self._variables.add((id(scope), name))
            self._pending.append(Variable(scope, name))
