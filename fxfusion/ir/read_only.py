"""Lets a throwaway copy of a module share the module's large tensors, by stopping it before it writes to one."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from fxfusion.ir.effects import written_values
from fxfusion.support.torch_internals import OpOverload, storage_id


class WritesSharedMemory(BaseException):
    """No handler in the model may catch it."""


def refuse_write(storages: Container[int], op: Any, args: Any, kwargs: Any) -> None:
    """For a dispatch mode to call before each op."""
    if storages and isinstance(op, OpOverload):
        written = written_values(op, args, kwargs)
        if any(torch.is_tensor(x) and storage_id(x) in storages for x in written):
            raise WritesSharedMemory
