"""What capture needs to know of a module that an earlier run built."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxfusion.capturing.interface import Interface
from fxfusion.capturing.python_state import PythonState


class BuiltModule(fx.GraphModule):
    interface: Interface | None
    _python_state: PythonState | None  # of the model whose weights it shares

    def check_state(self) -> None:
        """Raises InputError if its mode, or the model that it shares, is no longer what its graph was traced for."""
        raise NotImplementedError

    def packing_call(self, name: str) -> tuple[Any, torch.Tensor, tuple[Any, ...]] | None:
        """The op, the plain weight and the options that give this attribute, if it is a packed weight."""
        raise NotImplementedError
