"""The decorators that register passes, and the table that they fill."""

from __future__ import annotations

import difflib
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fxfusion.errors import ConfigError, did_you_mean
from fxfusion.ir.traits import op_types as resolve_ops
from fxfusion.pipeline.passes import CustomPassStage, DecomposePass, FusionBasePass
from fxfusion.support.signatures import signature_of

BUILTIN_PREFIX = "builtin."
P = TypeVar("P", bound=type)
Names = str | Iterable[str]


@dataclass(frozen=True)
class PassInfo:
    name: str
    cls: type[FusionBasePass]
    stage: CustomPassStage
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    default: bool = True
    tolerance: Any = None
    file: Path | None = None  # where the class is defined; None for a notebook
    steps: int = 0

    @property
    def is_lossy(self) -> bool:
        return bool(self.tolerance or self.steps)

    @property
    def builtin(self) -> bool:
        return self.name.startswith(BUILTIN_PREFIX)


_passes: dict[str, PassInfo] = {}
_lock = threading.Lock()


def registered_passes() -> dict[str, PassInfo]:
    """A copy of the registry, by name."""
    with _lock:
        return dict(_passes)


def replace_passes(doomed: Callable[[PassInfo], bool], by: Iterable[PassInfo] = ()) -> list[PassInfo]:
    """Takes the doomed passes out of the registry and gives them, and puts others in."""
    with _lock:
        removed = [_passes.pop(name) for name, info in list(_passes.items()) if doomed(info)]
        _passes.update({info.name: info for info in by})
    return removed


def lookup(wanted: Any, known: dict[str, PassInfo]) -> PassInfo:
    """Finds a pass by its name or its class."""
    if isinstance(wanted, str):
        if wanted not in known:
            raise ConfigError(f"There is no pass named {wanted!r}.{did_you_mean(wanted, known)}")
        return known[wanted]
    if not isinstance(wanted, type):
        raise ConfigError(f"A pass is given by its class or its name, not as {wanted!r}")
    if "pass_info" not in vars(wanted):
        raise ConfigError(
            f"{wanted.__name__} is not a registered pass: "
            "decorate it with @REG_FUSION_PASS or @REG_DECOMPOSE_PASS"
        )
    return vars(wanted)["pass_info"]


def REG_FUSION_PASS(
    stage: CustomPassStage = CustomPassStage.AFTER_INFER_SHAPE,
    *,
    name: str | None = None,
    after: Names = (),
    before: Names = (),
    default: bool = True,
    tolerance: float | None = None,
    steps: int = 0,
) -> Callable[[P], P]:
    """Registers a PatternFusionPass or a FusionBasePass.

    ``after`` and ``before`` order it among the passes of its stage. With ``default=False`` it runs only when
    asked for. ``tolerance`` is the error, relative to the largest value, that the checks allow a lossy pass:
    ``math.inf`` for one that changes values on purpose. ``steps`` is how far its whole numbers may be off.
    """
    if isinstance(stage, type):
        return REG_FUSION_PASS()(stage)  # used without parentheses

    def register(cls: P) -> P:
        if isinstance(cls, type) and issubclass(cls, DecomposePass):
            raise ConfigError(
                f"{cls.__name__} is a DecomposePass: register it with @REG_DECOMPOSE_PASS([op names])"
            )
        _register(cls, stage, name, after, before, default, tolerance, steps)
        return cls

    return register


def REG_DECOMPOSE_PASS(
    op_types: Any,
    stage: CustomPassStage = CustomPassStage.AFTER_INFER_SHAPE,
    *,
    name: str | None = None,
    after: Names = (),
    before: Names = (),
    default: bool = True,
    tolerance: float | None = None,
    steps: int = 0,
) -> Callable[[P], P]:
    """Registers a DecomposePass for these ops, given by name or as ops. Otherwise as REG_FUSION_PASS."""
    ops: Sequence[Any] = (
        tuple(op_types) if isinstance(op_types, (list, tuple, set, frozenset)) else (op_types,)
    )
    if not ops or isinstance(op_types, type):
        raise ConfigError(
            'REG_DECOMPOSE_PASS needs the ops to decompose, as in @REG_DECOMPOSE_PASS(["conv2d"])'
        )
    resolve_ops(ops)

    def register(cls: P) -> P:
        if not (isinstance(cls, type) and issubclass(cls, DecomposePass)):
            raise ConfigError(f"@REG_DECOMPOSE_PASS takes a subclass of DecomposePass, which {cls!r} is not")
        _register(cls, stage, name, after, before, default, tolerance, steps)
        cls.op_types = ops
        return cls

    return register


def _names(given: Any) -> tuple[str, ...]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(
        item if isinstance(item, str) else lookup(item, {}).name for item in items if item is not None
    )


def _register(
    cls: Any,
    stage: Any,
    name: str | None,
    after: Names,
    before: Names,
    default: bool,
    tolerance: Any,
    steps: Any,
) -> None:
    if not (isinstance(cls, type) and issubclass(cls, FusionBasePass)):
        raise ConfigError(f"{cls!r} must be a subclass of PatternFusionPass, DecomposePass or FusionBasePass")
    if not isinstance(stage, CustomPassStage):
        stages = ", ".join(each.name for each in CustomPassStage)
        raise ConfigError(f"The stage of {cls.__name__} must be a CustomPassStage ({stages}), not {stage!r}")
    name = cls.__name__ if name is None else name
    if not isinstance(name, str) or not name or name.upper() == "ALL":
        raise ConfigError(f"{cls.__name__} cannot be named {name!r}")
    if name.startswith(BUILTIN_PREFIX) and not cls.__module__.startswith("fxfusion."):
        raise ConfigError(
            f"{cls.__name__} cannot be named {name!r}: names that start with {BUILTIN_PREFIX!r} are reserved"
        )
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and tolerance >= 0):
        raise ConfigError(f"The tolerance of {name} must be a number from 0 up, not {tolerance!r}")
    if type(steps) is not int or steps < 0:
        raise ConfigError(f"steps= of {name} must be a whole number from 0 up, not {steps!r}")
    _check_hooks(cls)
    if not isinstance(default, bool):
        raise ConfigError(f"default= of {name} must be True or False, not {default!r}")
    info = PassInfo(name, cls, stage, _names(after), _names(before), default, tolerance, file_of(cls), steps)
    with _lock:
        other = _passes.get(name, info)
        if not same_definition(info, other):
            where = f"in {other.file}" if other.file else f"of {other.cls.__module__}"
            raise ConfigError(
                f"The name {name!r} is taken by the class {other.cls.__qualname__} {where}; "
                "choose another with name="
            )
        _passes[name] = info
    cls.pass_info = info  # type: ignore[attr-defined]


def file_of(cls: type) -> Path | None:
    source = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(source).resolve() if source else None


def same_definition(a: Any, b: Any) -> bool:
    """True for a cell that ran again, and for a file that was both loaded and imported."""
    same_place = a.cls.__module__ == b.cls.__module__ or (a.file is not None and a.file == b.file)
    return same_place and a.cls.__qualname__ == b.cls.__qualname__


def _check_hooks(cls: type[FusionBasePass]) -> None:
    hooks = ("meet_requirements", "replacement") if hasattr(cls, "replacement") else ("run",)
    for attribute, held in vars(cls).items():
        # A misspelt meet_requirements would silently let every match through.
        if (
            callable(held)
            and attribute not in hooks
            and difflib.get_close_matches(
                attribute.lower().replace("_", ""), ["meetrequirements"], cutoff=0.9
            )
        ):
            raise ConfigError(
                f"{cls.__name__} defines {attribute}, which is never called. "
                "Did you mean 'meet_requirements'?"
            )
    cls.check_definition()
    for hook in hooks:
        try:
            static = isinstance(inspect.getattr_static(cls, hook), (staticmethod, classmethod))
            signature_of(getattr(cls, hook)).bind(*[None] * (1 if static else 2))
        except TypeError:
            raise ConfigError(f"{cls.__name__}.{hook} must take self and one argument") from None
