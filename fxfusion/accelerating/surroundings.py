"""What a ``forward`` uses beyond the objects that it can reach: libraries' globals, the environment, files, the clock.

One eager run is followed call by call, with Python's profiling hook. What it reads is watched from then on. What can
be neither watched nor repeated by a graph stops the run before it has happened.
"""

from __future__ import annotations

import cProfile
import logging
import os
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import nn

from fxfusion.accelerating.adapter.output_hooks import OUTPUT_CAPTURING
from fxfusion.accelerating.nests import KeepsState, Unfit
from fxfusion.accelerating.watching import Watch
from fxfusion.support.object_parts import Parts, Variable, is_made_whole, kind_of, parts_of
from fxfusion.support.reach import Reach, home_of, is_library, names_in

_FILES, _CLOCK, _RANDOM = "uses a file or the system", "reads the clock", "draws random numbers outside torch"
# What the functions and methods in C do, by their module, or by their module and name.
_EFFECTS = {
    **dict.fromkeys(("posix", "nt", "io", "_io", "_socket", "select", "mmap", "sqlite3"), _FILES),
    **dict.fromkeys(("builtins.input", "numpy.fromfile", "torch.from_file"), _FILES),
    **dict.fromkeys(("time", "datetime.now", "datetime.utcnow", "datetime.today"), _CLOCK),
    **dict.fromkeys(("posix.fspath", "posix.getpid", "nt.fspath", "nt.getpid")),
    **dict.fromkeys(("_random", "posix.urandom", "nt.urandom"), _RANDOM),
    "builtins.print": "prints",
}
# Imports and warnings happen once in eager mode too. Under our own dispatch modes run ops, which a graph runs too.
_NOT_FOLLOWED = ("importlib", "_frozen_importlib", "warnings", "_py_warnings", "fxfusion")
# Also in eager mode, these hand the model's functions to Dynamo, whose use of files and clocks is not the model's.
_COMPILING = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")
_ENVIRONMENT: Any = type(os.environ)
_NUMPY_DRAWS = {id(each) for each in vars(np.random).values() if callable(each)}
_ABSENT = object()
Probe = tuple[Callable[..., Any], tuple[Any, ...]]


class _Stop(BaseException):
    """No handler in the model may catch it."""


class Reads:
    """The variables that a run may have read, and the questions whose answers it went by."""

    def __init__(self) -> None:
        self.variables: dict[tuple[int, str], Variable] = {}
        self.probes: set[Probe] = set()
        self.words: set[str] = set()  # that the code may use as names of attributes
        self._codes: set[CodeType] = set()
        self._harmless: dict[tuple[int, Any, str], type] = {}  # functions in C, with their owners' classes
        self._unrun: set[CodeType] = set()
        self._found: list[tuple[str, Any, Parts]] = []  # variables and their objects, as the run found them
        self._unfollowed: FrameType | None = None
        self._names_numpy_draw = False

    @contextmanager
    def following(self, reachable: Iterable[Any]) -> Iterator[None]:
        """Notes what this thread does in the block, which runs a model that can reach those objects."""
        profiler: Any = sys.getprofile()
        if not (profiler is None or callable(profiler) or isinstance(profiler, cProfile.Profile)):
            raise KeepsState("a profiler was watching")
        draws = np.random.get_state()
        try:
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                self._unfollowed, self._harmless = None, {}
                profiler.enable() if isinstance(profiler, cProfile.Profile) else sys.setprofile(profiler)
        except _Stop as stop:
            raise (Unfit if str(stop) == _RANDOM else KeepsState)(f"it {stop}") from None
        # NumPy's draws make no call that the hook sees. If no code here names them, they are another thread's.
        if self._names_numpy_draw and not all(map(np.array_equal, np.random.get_state(), draws)):
            np.random.set_state(draws)
            raise Unfit(f"it {_RANDOM}")
        for name, item, parts in self._found:
            if not parts_of(item).is_same(parts):
                raise KeepsState(f"it changes {name}, a library's global, each time it is called")
        # Code may name any of these classes' attributes through ``self``.
        for cls in {*map(type, reachable)}:
            self._follow(cls, self.words, set())

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._unfollowed is not None:
            if event == "return" and frame is self._unfollowed:
                self._unfollowed = None
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call":
            owner = function.__self__
            cls = owner if issubclass(type(owner), type) else type(owner)
            if (key := (id(cls), function.__module__, function.__name__)) not in self._harmless:
                if effect := _effect_of(function):
                    raise _Stop(effect)
                self._harmless[key] = cls

    def _on_call(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if code in self._codes:
            return
        if _package(scope) in _NOT_FOLLOWED:
            # An accelerated model that this one calls hands the call on to its own code.
            if code.co_name == "__torch_dispatch__" or _package(scope) != "fxfusion":
                self._unfollowed = frame
        elif str(scope.get("__name__")).startswith(_COMPILING):
            self._unfollowed = frame
            for held in frame.f_locals.values():
                self._note_function(held)
        elif code is _ENVIRONMENT.__getitem__.__code__:
            self.probes.add((os.getenv, (frame.f_locals[code.co_varnames[1]],)))
        elif code is _ENVIRONMENT.__iter__.__code__:
            raise _Stop("reads all environment variables")
        elif code is logging.Logger.isEnabledFor.__code__:
            logger, level = map(frame.f_locals.get, code.co_varnames[:2])
            self.probes.add((logging.Logger.isEnabledFor, (logger, level)))
        elif code is logging.Logger.findCaller.__code__:
            raise _Stop("writes to a log")
        else:
            self._codes.add(code)
            if _is_model_code(scope):
                self._note_code(code, scope)

    def _note_function(self, function: Any) -> None:
        """For one whose run cannot be followed: it, and those that it names."""
        function = function.__func__ if type(function) is MethodType else function
        if type(function) is not FunctionType or function.__code__ in self._unrun:
            return
        code, scope = function.__code__, function.__globals__
        self._unrun.add(code)
        if _is_model_code(scope):
            self._note_code(code, scope)
            used, words = names_in(code)
            named = [*map(scope.get, used)]
            modules = [vars(each) for each in named if type(each) is ModuleType]
            for held in (*named, *(each.get(word) for each in modules for word in words)):
                self._note_function(held)

    def _note_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        used, words = names_in(code)
        self.words |= words
        seen: set[int] = set()
        for name in used & scope.keys():
            if is_library(scope):  # the user's own globals are among what the model can reach
                self._note(scope, name)
            self._follow(scope[name], words, seen)
        for name in words & sys.modules.keys():  # it may import them
            self._follow(sys.modules[name], words, seen)

    def _follow(self, item: Any, words: Set[str], seen: set[int]) -> None:
        """Notes those attributes of a library's module or class that the words name, and theirs in turn."""
        if id(item) in seen:
            return
        seen.add(id(item))
        self._names_numpy_draw |= item is np.random or id(item) in _NUMPY_DRAWS
        if issubclass(type(item), ModuleType):
            scope = vars(item)
            for name in words & scope.keys() if _is_watched(scope) else ():
                if is_library(scope):
                    self._note(scope, name)
                self._follow(scope[name], words, seen)
            return
        bases = (item if issubclass(type(item), type) else type(item)).__mro__
        for depth, base in enumerate(bases):
            if base is not nn.Module and _is_watched(home := home_of(base)) and is_library(home):
                for name in words & vars(base).keys():
                    for cls in bases[: depth + 1]:  # one of which may come to hide it
                        self._note(cls, name)

    def _note(self, scope: Any, name: str) -> None:
        if (id(scope), name) in self.variables or name.startswith("__"):
            return
        variable = self.variables[id(scope), name] = Variable(scope, name)
        held = variable.namespace.get(name)
        changeable = (x for x in (variable, held) if kind_of(type(x)) is not None and not is_made_whole(x))
        self._found += [(name, x, parts_of(x)) for x in changeable]


class Surroundings:
    """Watches all that some runs have read."""

    def __init__(self, runs: Sequence[Reads]) -> None:
        self.runs = runs
        reach = Reach(tuple((ChainMap(*(run.variables for run in runs))).values()), through_code=False)
        self._watch = Watch(reach)
        probes: list[Probe] = [*{probe for run in runs for probe in run.probes}]
        for item in reach.objects.values():
            if type(item) is ContextVar:
                probes.append((_value, (item,)))
            elif issubclass(type(item), threading.local):
                probes.append((_attributes, (item,)))
        self._answers = [(ask, args, ask(*args)) for ask, args in probes]

    def holds(self) -> bool:
        return self._watch.holds() and all(ask(*args) == answer for ask, args, answer in self._answers)


class _Held:
    """Equal where the values are the same objects, which it keeps alive."""

    def __init__(self, **values: Any) -> None:
        self.parts = Parts(values, [])

    def __eq__(self, other: Any) -> bool:
        return self.parts.is_same(other.parts)


def _value(variable: ContextVar[Any]) -> _Held:
    return _Held(value=variable.get(_ABSENT))


def _attributes(local: threading.local) -> _Held:
    return _Held(**vars(local))


def _package(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _is_watched(scope: dict[str, Any]) -> bool:
    is_python = is_library(scope) and _package(scope) in sys.stdlib_module_names
    return not is_python and _package(scope) != "fxfusion" and scope.get("__name__") != OUTPUT_CAPTURING


def _is_model_code(scope: dict[str, Any]) -> bool:
    """Of torch's code only the layers are. The rest is machinery that a graph does without."""
    name = str(scope.get("__name__"))
    is_layer = name.startswith("torch.nn.") and name != nn.Module.__module__
    return _is_watched(scope) and (is_layer or _package(scope) != "torch")


def _effect_of(function: Any) -> str | None:
    owner = function.__self__
    if owner is None or type(owner) is ModuleType:
        homes = [str(function.__module__)]
    else:
        homes = [cls.__module__ for cls in (owner if issubclass(type(owner), type) else type(owner)).__mro__]
        homes += [str(function.__module__)]
    found = (_EFFECTS.get(f"{home}.{function.__name__}", _EFFECTS.get(home)) for home in homes)
    return next(filter(None, found), None)
