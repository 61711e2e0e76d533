"""Notices the backward code of a model's own, which torch.export drops without a word."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxfusion.support.errors import CaptureError


def _forwards(base: Any) -> dict[CodeType, str]:
    """The name of each subclass that is not torch's own, by the code of its ``forward``."""
    found: dict[CodeType, str] = {}
    for cls in base.__subclasses__():
        forward = inspect.unwrap(cls.forward)
        if inspect.isfunction(forward) and not (forward.__module__ or "").startswith("torch."):
            found[forward.__code__] = cls.__name__
        found = _forwards(cls) | found
    return found


class _FunctionFinder(TorchFunctionMode):
    """Collects the autograd.Functions from whose forward an op is called."""

    def __init__(self) -> None:
        self.forwards = _forwards(torch.autograd.Function)
        self.found: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = None if self.found or torch.is_grad_enabled() else inspect.currentframe()
        while frame:
            if frame.f_code in self.forwards:
                self.found.append(self.forwards[frame.f_code])
            frame = frame.f_back
        return func(*args, **(kwargs or {}))


def _refusal(what: str) -> CaptureError:
    return CaptureError(
        f"torch.export drops {what}, so gradients would be wrong. To train, use "
        "torch.compile(model, backend='fxfusion'). For inference, pass freeze=True."
    )


@contextmanager
def own_gradients(model: nn.Module, frozen: bool) -> Iterator[list[str]]:
    """Goes around an export, after which the list says what was dropped. Only a frozen model may lose any."""
    dropped = [
        f"the backward hook on {path or type(model).__name__}"
        for path, module in model.named_modules()
        if module._backward_hooks or module._backward_pre_hooks
    ]
    if dropped and not frozen:
        raise _refusal(dropped[0])
    with _FunctionFinder() as finder:
        yield dropped
    dropped += [f"the backward of the autograd.Function {name}" for name in finder.found]
    if dropped and not frozen:
        raise _refusal(dropped[0])
