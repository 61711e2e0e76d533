"""The decorator that registers targets, and the table that it fills."""

from __future__ import annotations

import difflib
import importlib.util
import inspect
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fxfusion.errors import ConfigError, FxFusionError, did_you_mean, first_line
from fxfusion.pipeline.passes import PassContext
from fxfusion.pipeline.registry import PassInfo, file_of, lookup, registered_passes, same_definition
from fxfusion.pipeline.target import Target
from fxfusion.support.signatures import signature_of

T = TypeVar("T", bound=type)
_HOOKS = {"supports": ("node",), "compile": ("region", "inputs"), "finish": ("graph",), "choose": ("build",)}


@dataclass(frozen=True)
class TargetInfo:
    name: str
    cls: type[Target]
    passes: tuple[PassInfo, ...]
    file: Path | None  # where the class is defined; None for a notebook

    def __str__(self) -> str:
        return f"{self.cls.__name__} (the target {self.name!r})"

    @property
    def has_engine(self) -> bool:
        return _defines(self.cls, "compile")

    @property
    def chooses(self) -> bool:
        return _defines(self.cls, "choose")

    @property
    def missing_packages(self) -> list[str]:
        return [name for name in self.cls.packages if importlib.util.find_spec(name) is None]

    def create(self, context: PassContext) -> Target:
        try:
            target = self.cls.__new__(self.cls)
            target.name, target.context = self.name, context
            target.__init__()  # type: ignore[misc]
        except FxFusionError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{self} failed to start: {type(error).__name__}: {first_line(error)}"
            ) from error
        return target


_targets: dict[str, TargetInfo] = {}
_lock = threading.Lock()


def registered_targets() -> dict[str, TargetInfo]:
    """A copy of the registry, by name."""
    with _lock:
        return dict(_targets)


def replace_targets(doomed: Callable[[TargetInfo], bool], by: Iterable[TargetInfo] = ()) -> list[TargetInfo]:
    """Takes the doomed targets out of the registry and gives them, and puts others in."""
    with _lock:
        removed = [_targets.pop(name) for name, info in list(_targets.items()) if doomed(info)]
        _targets.update({info.name: info for info in by})
    return removed


def find_target(name: Any) -> TargetInfo:
    known = registered_targets()
    if not isinstance(name, str) or name not in known:
        raise ConfigError(
            f"The target must be one of {', '.join(known)}, not {name!r}.{did_you_mean(str(name), known)}"
        )
    return known[name]


def traits_of(context: PassContext) -> type[Target]:
    """The class of the run's target, for a pass that must know what its kernels are good at."""
    return find_target(context.target).cls


def with_fallbacks(name: Any) -> list[TargetInfo]:
    """A target, its fallback, that one's fallback, and so on."""
    chain, known = [find_target(name)], registered_targets()
    while (fallback := chain[-1].cls.fallback) is not None:
        if fallback not in known:
            raise ConfigError(
                f"The fallback of {chain[-1]} is {fallback!r}, which is not a target."
                + did_you_mean(fallback, known)
            )
        if fallback in (names := [info.name for info in chain]):
            raise ConfigError(f"The fallbacks of {chain[0]} are a cycle: {' -> '.join([*names, fallback])}")
        if known[fallback].chooses:
            raise ConfigError(
                f"The fallback of {chain[-1]} cannot be {fallback!r}, which chooses among whole results"
            )
        chain.append(known[fallback])
    return chain


def REG_TARGET(name: str) -> Callable[[T], T]:
    """Registers a subclass of Target under the name that ``target=`` and ``--target`` take."""
    if isinstance(name, type):
        raise ConfigError(f'{name.__name__} needs a name, as in @REG_TARGET("{name.__name__.lower()}")')

    def register(cls: T) -> T:
        if not (isinstance(cls, type) and issubclass(cls, Target)):
            raise ConfigError(f"@REG_TARGET takes a subclass of Target, which {cls!r} is not")
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.+-]*", name)):
            raise ConfigError(f"{cls.__name__} cannot be named {name!r}: use letters, digits and _ . + -")
        info = TargetInfo(name, cls, _passes_of(cls), file_of(cls))
        with _lock:
            other = _targets.get(name, info)
            if not same_definition(info, other):
                raise ConfigError(
                    f"{cls.__name__} cannot be the target {name!r}: that name is taken by the class "
                    f"{other.cls.__qualname__} of {other.file or other.cls.__module__}"
                )
            _check_settings(cls, name)
            _check_hooks(cls)
            _targets[name] = info
        return cls

    return register


def _defines(cls: type[Target], member: str) -> bool:
    return getattr(cls, member) is not getattr(Target, member)


def _passes_of(cls: type[Target]) -> tuple[PassInfo, ...]:
    if not isinstance(cls.passes, (list, tuple)):
        raise ConfigError(f"{cls.__name__}.passes must be a list of passes, not {cls.passes!r}")
    try:
        return tuple(lookup(item, registered_passes()) for item in cls.passes)
    except ConfigError as error:
        raise ConfigError(f"{cls.__name__}.passes: {error}") from None


def _check_settings(cls: type[Target], name: str) -> None:
    if not isinstance(cls.fallback, str | None):
        raise ConfigError(f"{cls.__name__}.fallback must be the name of a target, not {cls.fallback!r}")
    if cls.fallback == name:
        raise ConfigError(f"{cls.__name__} cannot be its own fallback, which would be a cycle")
    if not isinstance(cls.packages, (list, tuple)) or not all(
        isinstance(package, str) and package.isidentifier() for package in cls.packages
    ):
        raise ConfigError(
            f"{cls.__name__}.packages must be a list of top-level modules, not {cls.packages!r}"
        )
    if not isinstance(cls.precisions, (list, tuple)) or not all(type(each) is str for each in cls.precisions):
        raise ConfigError(f"{cls.__name__}.precisions must be a list of names, not {cls.precisions!r}")
    members = [member for member in vars(Target) if not member.startswith("_")]
    for member in members:
        if isinstance(getattr(Target, member), bool) and not isinstance(getattr(cls, member), bool):
            raise ConfigError(f"{cls.__name__}.{member} must be True or False")
    unset = [member for member in members if not _defines(cls, member)]
    for own in vars(cls):
        # A misspelt fallback would silently be the default.
        if own not in members and (meant := difflib.get_close_matches(own.lower(), unset, n=1, cutoff=0.9)):
            raise ConfigError(
                f"{cls.__name__} defines {own}, which is never read. Did you mean {meant[0]!r}?"
            )


def _check_hooks(cls: type[Target]) -> None:
    if _defines(cls, "supports") != _defines(cls, "compile"):
        raise ConfigError(
            f"{cls.__name__} must define both supports(self, node) and compile(self, region, inputs), or neither"
        )
    if not any(_defines(cls, member) for member in (*_HOOKS, "passes", "fallback")):
        raise ConfigError(f"{cls.__name__} lowers nothing: give it passes, or supports and compile")
    for hook, parameters in (_HOOKS | {"__init__": ()}).items():
        try:
            static = isinstance(inspect.getattr_static(cls, hook), (staticmethod, classmethod))
            signature_of(getattr(cls, hook)).bind(*parameters, *([] if static else ["self"]))
        except TypeError:
            raise ConfigError(
                f"{cls.__name__}.{hook} must be a method {hook}({', '.join(['self', *parameters])})"
            ) from None
