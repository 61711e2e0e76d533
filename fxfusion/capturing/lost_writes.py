"""Notices an assignment to a tensor's ``.data``, which torch.export drops without a word."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxfusion.errors import CaptureError

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class LostWrites(TorchFunctionMode):
    sets_data = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A Module.to() that has nothing to convert assigns each weight to itself.
        if func == _SET_DATA and args[0] is not args[1]:
            self.sets_data = True
        return func(*args, **(kwargs or {}))

    def report(self, name: str) -> None:
        if self.sets_data:
            raise CaptureError(
                f"{name} assigns to a tensor's .data in its forward, which torch.export drops. "
                "Write `tensor.detach().copy_(new)` in its place."
            )
