"""The key under which Inductor caches what a list of passes has made."""

from __future__ import annotations

import dis
import functools
import hashlib
import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from torch._inductor.custom_graph_pass import get_hash_for_files

from fxfusion.pipeline.registry import PassInfo
from fxfusion.support.signatures import annotations_of

logger = logging.getLogger("fxfusion")

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# Their code is known by its name and their version. All other code is read.
_LIBRARIES = ("fxfusion", "torch", "numpy", "sympy")
_OP_MODULES = ("torch._ops", "torch._library.custom_ops")
_BOOKKEEPING = ("pass_info", "_abc_impl")
# Code that uses one of these depends on something that it does not name.
_OPAQUE_BUILTINS = {"eval", "exec", "globals", "open", "__import__"}
_OPAQUE_NAMES = {"environ", "getenv", "import_module", "read_text", "read_bytes", "load", "loadtxt"}
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "getmembers"}


class _Undescribable(Exception):
    pass


def fingerprint(passes: Sequence[PassInfo], options: Mapping[str, Any]) -> str | None:
    """None, which turns the cache off, if the passes depend on anything that cannot be described."""
    described = [(i.name, i.stage.name, i.tolerance, i.cls) for i in passes]
    try:
        parts = repr([_versions(), *_Describer().whole((described, sorted(options.items(), key=repr)))])
    except Exception as error:  # a user's object may refuse in any way
        logger.info("Inductor's cache is off, because the passes cannot be described: %r", error)
        return None
    return hashlib.sha256(parts.encode()).hexdigest()


@functools.cache
def _versions() -> tuple[Any, ...]:
    own = get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py")))))
    return own, sys.version, *(getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES[1:])


def _is_library(name: Any) -> bool:
    package = str(name).partition(".")[0]
    if package in _LIBRARIES:
        return True
    file = getattr(sys.modules.get(package), "__file__", None)  # a user's file may be called `code.py`
    return package in sys.stdlib_module_names and (file is None or file.startswith(sys.base_prefix))


class _Describer:
    """Code is described as it was loaded, which serves for a notebook cell, and for a file edited since."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}  # holding each object keeps its id its own
        self._modules: list[tuple[ModuleType, set[str]]] = []  # the user's, with what is described of each
        self._names: set[str] = set()  # all that the code mentions

    def whole(self, item: Any) -> Iterator[Any]:
        """A module can be handed around, so whatever any of the code names in it counts."""
        yield from self._describe(item)
        while unread := self._unread_members():
            yield from self._describe(unread)

    def _unread_members(self) -> list[tuple[str, str, Any]]:
        found = []
        reflects = not self._names.isdisjoint(_REFLECTION)
        for module, read in self._modules:
            members = vars(module)
            wanted = {*self._names, "__getattr__", *(n for n in members if reflects and n[:2] != "__")}
            names = (members.keys() & wanted) - read
            found += [(module.__name__, name, members[name]) for name in sorted(names)]
            read |= names
        return found

    def _describe(self, item: Any) -> Iterator[Any]:
        if type(item) in _PLAIN:
            yield item
        elif type(item) in (tuple, frozenset):
            yield type(item).__name__, len(item)
            for each in item if isinstance(item, tuple) else sorted(item, key=repr):
                yield from self._describe(each)
        elif id(item) in self._seen:
            yield "again", self._seen[id(item)][0]
        else:
            self._seen[id(item)] = len(self._seen), item
            yield [type(item).__qualname__]
            yield from self._describe(self._parts(item))

    def _parts(self, item: Any) -> Any:
        if type(item) in (list, set):
            return tuple(item) if isinstance(item, list) else frozenset(item)
        if type(item) in (dict, MappingProxyType):
            return tuple(item.items())
        if type(item).__module__ in _OP_MODULES and callable(item):
            return str(item)
        if isinstance(item, ModuleType):
            self._modules += [] if _is_library(item.__name__) else [(item, set())]
            return item.__name__
        if isinstance(item, CodeType):
            counts = item.co_argcount, item.co_posonlyargcount, item.co_kwonlyargcount, item.co_flags
            return (
                item.co_code,
                item.co_exceptiontable,
                item.co_names,
                item.co_varnames,
                item.co_consts,
                counts,
            )
        if isinstance(item, FunctionType):
            return self._function_parts(item)
        if isinstance(item, type):
            return _class_parts(item)
        if isinstance(item, torch.Tensor) and type(item) in (torch.Tensor, torch.nn.Parameter):
            flat = item.detach().cpu().contiguous().flatten().view(torch.uint8)
            digest = hashlib.sha256(flat.numpy().tobytes()).hexdigest()
            return item.dtype, item.device, tuple(item.shape), item.stride(), digest
        return _object_parts(item)

    def _function_parts(self, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        # A library's decorator holds the user's function in its closure, under the user's name.
        held = tuple(cell.cell_contents for cell in function.__closure__ or ()), function.__defaults__
        if _is_library(scope.get("__name__")):
            is_made = "<locals>" in code.co_qualname
            return scope["__name__"], code.co_qualname, code.co_firstlineno, held if is_made else None
        steps = list(_instructions(code))
        names = {name for each in _codes(code) for name in each.co_names}
        builtins = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} - scope.keys()
        if opaque := (builtins & _OPAQUE_BUILTINS) | (names & _OPAQUE_NAMES):
            raise _Undescribable(f"{function.__qualname__} uses {min(opaque)}")
        self._names |= names
        used = {name: scope[name] for name in sorted(names & scope.keys())}
        annotations = {name: (str(kind), kind) for name, kind in annotations_of(function).items()}
        imported = tuple(_imported(steps, scope))
        own = function.__qualname__, function.__kwdefaults__, vars(function)
        return code, held, own, annotations, used, imported


def _class_parts(cls: type) -> Any:
    if _is_library(cls.__module__) and _is_importable(cls):
        return cls.__module__, cls.__qualname__
    own = {
        name: held
        for name, held in vars(cls).items()
        if name not in _BOOKKEEPING
        and (not name.startswith("__") or callable(held) or isinstance(held, (classmethod, property)))
    }
    return cls.__qualname__, type(cls), cls.__bases__, own


def _is_importable(cls: type) -> bool:
    """A class that `make_dataclass` or `ABCMeta` made for the user claims to be the library's."""
    is_compiled = not any(isinstance(held, (FunctionType, property)) for held in vars(cls).values())
    home = sys.modules.get(cls.__module__)
    return getattr(home, cls.__name__, None) is cls or (
        is_compiled and cls.__module__ not in ("abc", "types")
    )


def _object_parts(item: Any) -> Any:
    """Pickle's view of an object names its class and functions; here their code is described too."""
    if isinstance(item, MethodType):
        return item.__func__, item.__self__
    if isinstance(item, (staticmethod, classmethod)):
        return item.__func__
    if isinstance(item, property):
        return item.fget, item.fset
    if isinstance(item, (functools.cached_property, functools.partialmethod)):
        return item.func, getattr(item, "args", None), getattr(item, "keywords", None)
    if isinstance(item, logging.Logger):
        return item.name
    state = getattr(item, "__dict__", None)  # a __getstate__ may leave a part of it out
    reduced = item.__reduce_ex__(4)
    if not isinstance(reduced, str):
        return type(item), state, *(tuple(part) if isinstance(part, Iterator) else part for part in reduced)
    # It pickles as a bare name, as a cached function and a compiled one do.
    if hasattr(item, "__wrapped__"):
        return type(item), item.__wrapped__, state
    home = getattr(item, "__module__", None) or type(item).__module__
    if not _is_library(home):
        raise _Undescribable(f"the code of {home}.{reduced} cannot be read")
    return home, reduced


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes(each)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for each in _codes(code):
        yield from (step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG")


def _imported(steps: list[dis.Instruction], scope: Mapping[str, Any]) -> Iterator[ModuleType]:
    """The user's modules that a function imports when it runs. Each import follows its level and its names."""
    for level, wanted, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IMPORT_NAME":
            name = importlib.util.resolve_name("." * level.argval + step.argval, scope.get("__package__"))
            if _is_library(name):
                continue
            if name not in sys.modules or not all(hasattr(sys.modules[name], n) for n in wanted.argval or ()):
                raise _Undescribable(f"{name} is not imported yet")
            yield from (sys.modules[name], sys.modules[name.partition(".")[0]])
