"""Puts functions in the place of one module's methods, and takes them away from copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn


def wrap(module: nn.Module, part: Any, others: Mapping[str, Callable[..., Any]]) -> None:
    """The class stays what it is. Being a method, the function learns when a copy of the module calls it."""

    @functools.wraps(type(module).forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self is not part.module:
            return type(self).forward(self, *args, **kwargs)
        return part(args, kwargs)

    forward.fxfusion_part = part  # type: ignore[attr-defined]
    functions: dict[str, Any] = {"forward": forward, "__getstate__": __getstate__, **others}
    for name, function in functions.items():
        function.fxfusion_name = name
        vars(module)[name] = MethodType(function, module)


def __getstate__(module: nn.Module) -> Any:
    """Copies and pickles are plain models."""
    state = type(module).__getstate__(module)
    return {k: v for k, v in state.items() if not is_own(k, v)} if isinstance(state, dict) else state


def is_own(name: str, held: Any) -> bool:
    return type(held) is MethodType and getattr(held.__func__, "fxfusion_name", None) == name


def unwrap(model: nn.Module) -> None:
    for module in model.modules():
        for name in [name for name, held in vars(module).items() if is_own(name, held)]:
            del vars(module)[name]


def part_of(module: Any) -> Any:
    forward = vars(module).get("forward") if isinstance(module, nn.Module) else None
    part = forward.__func__.fxfusion_part if is_own("forward", forward) else None  # type: ignore[union-attr]
    return part if part is not None and part.module is module else None
