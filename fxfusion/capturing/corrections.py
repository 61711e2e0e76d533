"""Calls that export records wrongly, in a spelling that it records rightly."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Corrections(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.masked_select or func is torch.Tensor.masked_select:
            # Export asserts that the result is no longer than the operand, which the mask may broadcast.
            given = dict(zip(("input", "mask"), args)) | kwargs
            given["input"], _ = torch.broadcast_tensors(given["input"], given["mask"])
            return torch.masked_select(**given)
        return func(*args, **kwargs)
