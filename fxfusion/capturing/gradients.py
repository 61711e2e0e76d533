"""Notices the backward code of a model's own, which torch.export drops without a word."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxfusion.errors import CaptureError

# Export keeps the gradients of these, which are the machinery of ops and of tensor subclasses.
_KEPT = ("torch._", "torch.distributed.tensor", "torch.distributed._functional")


def _forwards(base: Any) -> dict[CodeType, str]:
    """The name of each subclass whose backward would be lost, by the code of its ``forward``."""
    found: dict[CodeType, str] = {}
    for cls in base.__subclasses__():
        forward = inspect.unwrap(cls.forward)
        if inspect.isfunction(forward) and not (forward.__module__ or "").startswith(_KEPT):
            found[forward.__code__] = cls.__name__
        found = _forwards(cls) | found
    return found


class OwnGradients(TorchFunctionMode):
    """Collects backward hooks, and autograd.Functions whose forward calls an op. A frozen model may lose them."""

    def __init__(self, model: nn.Module, frozen: bool) -> None:
        self._frozen, self._forwards = frozen, _forwards(torch.autograd.Function)
        self.dropped = [
            f"the backward hook on {path or type(model).__name__}"
            for path, module in model.named_modules()
            if module._backward_hooks or module._backward_pre_hooks
        ]
        self.check()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = None if self.dropped or torch.is_grad_enabled() else inspect.currentframe()
        while frame:
            if frame.f_code in self._forwards:
                self.dropped.append(f"the backward of the autograd.Function {self._forwards[frame.f_code]}")
            frame = frame.f_back
        return func(*args, **(kwargs or {}))

    def check(self) -> None:
        if self.dropped and not self._frozen:
            other = "use_reentrant=False or " * self.dropped[0].endswith(" CheckpointFunction")
            raise CaptureError(
                f"torch.export drops {self.dropped[0]}, so gradients would be wrong. To train, use {other}"
                "torch.compile(model, backend='fxfusion'). For inference, pass freeze=True."
            )
