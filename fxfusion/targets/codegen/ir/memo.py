"""Works out each operation on sizes once, since a model's layers ask for the same ones over and over.

Equal polynomials are not interchangeable: two counters of one name may have different bounds. So an operand is known
by which object it is. That finds the repeats, because the same operations on the same atoms give the same objects.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

MAX_RESULTS = 1 << 15
Function = TypeVar("Function", bound=Callable[..., Any])
_results: dict[tuple[Any, ...], Any] = {}
_UNKNOWN = object()


class Identified:
    """Never changes once it is made."""

    __slots__ = ("identity",)

    def __init__(self) -> None:
        self.identity = object()


def _key(item: Any) -> Any:
    if isinstance(item, Identified):
        return item.identity
    if isinstance(item, (list, tuple)):
        return tuple([x if type(x) is int else _key(x) for x in item])
    return type(item), item


def _kept(key: Any, result: Any) -> Any:
    if len(_results) >= MAX_RESULTS:
        _results.clear()
    _results[key] = result
    return result


def remembered(function: Function) -> Function:
    """For a pure function of sizes, lists of them and plain values. Each caller gets its own copy of a list."""

    @wraps(function)
    def recall(*args: Any, **kwargs: Any) -> Any:
        key = (function, _key(args), *kwargs, _key([*kwargs.values()])) if kwargs else (function, _key(args))
        if (result := _results.get(key, _UNKNOWN)) is _UNKNOWN:
            result = _kept(key, function(*args, **kwargs))
        return result.copy() if type(result) is list else result

    return recall  # type: ignore[return-value]


def remembered_operator(method: Function) -> Function:
    """The same for arithmetic, in a third of the time."""

    @wraps(method)
    def recall(self: Identified, other: Any) -> Any:
        key = method, self.identity, other if type(other) is int else _key(other)
        result = _results.get(key)
        return _kept(key, method(self, other)) if result is None else result

    return recall  # type: ignore[return-value]
