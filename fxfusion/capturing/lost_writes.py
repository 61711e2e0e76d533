"""Notices an assignment to a tensor's ``.data``, which torch.export drops without a word."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxfusion.support.errors import CaptureError

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class LostWrites(TorchFunctionMode):
    """Is entered around the export of ``twin``, a copy of the model, to which it adds hooks."""

    def __init__(self, twin: nn.Module) -> None:
        self.sets_data = self._is_running = False
        twin.register_forward_pre_hook(lambda *_: setattr(self, "_is_running", True))
        twin.register_forward_hook(lambda *_: setattr(self, "_is_running", False), always_call=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A Module.to() that has nothing to convert assigns each weight to itself.
        if self._is_running and func == _SET_DATA and args[0] is not args[1]:
            self.sets_data = True
        return func(*args, **(kwargs or {}))

    def report(self, name: str) -> None:
        if self.sets_data:
            raise CaptureError(
                f"{name} assigns to a tensor's .data in its forward, which torch.export drops. "
                "Write `tensor.detach().copy_(new)` in its place."
            )
