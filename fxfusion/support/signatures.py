"""Reads the signatures of users' functions without evaluating their annotations."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated when they are read, and may use a name that only a type checker imports.
    _UNEVALUATED: dict[str, Any] = {"annotation_format": Format.STRING}
else:
    _UNEVALUATED: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Use this in place of ``inspect.signature``. An annotation is either an object or its source text."""
    return inspect.signature(function, **_UNEVALUATED)


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Those of a function, as source text if they cannot be evaluated."""
    try:
        return function.__annotations__
    except NameError:
        return {name: declared.annotation for name, declared in signature_of(function).parameters.items()}
