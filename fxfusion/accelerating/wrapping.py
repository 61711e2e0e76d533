"""Puts a function in the place of one module's ``forward``, and takes it away from copies."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

import torch
from torch import nn

from fxfusion.accelerating.adapter.suppressed_tokens import _get_logits_processor

_OWN = ("forward", "__getstate__", "_get_logits_processor")


def wrap(module: nn.Module, part: Any) -> None:
    """The class stays what it is. Being a method, the function learns when a copy of the module calls it."""

    @functools.wraps(type(module).forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self is not part.module:
            return type(self).forward(self, *args, **kwargs)
        return part(args, kwargs)

    forward.fxfusion_part = part  # type: ignore[attr-defined]
    vars(module).update(forward=MethodType(forward, module), __getstate__=MethodType(__getstate__, module))
    if hasattr(type(module), "_get_logits_processor"):
        vars(module).setdefault("_get_logits_processor", MethodType(_get_logits_processor, module))


def __getstate__(module: nn.Module) -> Any:
    """Copies and pickles are plain models."""
    state = type(module).__getstate__(module)
    return {k: v for k, v in state.items() if not is_own(k, v)} if isinstance(state, dict) else state


def is_own(name: str, held: Any) -> bool:
    function = getattr(held, "__func__", None) if name in _OWN else None
    return function in (__getstate__, _get_logits_processor) or hasattr(function, "fxfusion_part")


def unwrap(model: nn.Module) -> None:
    for module in model.modules():
        for name in _OWN:
            if is_own(name, vars(module).get(name)):
                del vars(module)[name]


def part_of(module: Any) -> Any:
    forward = vars(module).get("forward") if isinstance(module, nn.Module) else None
    part = forward.__func__.fxfusion_part if is_own("forward", forward) else None  # type: ignore[union-attr]
    return part if part is not None and part.module is module else None
