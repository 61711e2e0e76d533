"""The mode in which the checks run real values, so that a run is repeatable and has no lasting effect."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from fxfusion.diagnostics.build_time import MustNotRun
from fxfusion.ir.constants import has_data
from fxfusion.ir.effects import reaches_outside
from fxfusion.ir.ops import target_name
from fxfusion.ir.read_only import refuse_write
from fxfusion.support.randomness import OwnDraws
from fxfusion.support.torch_internals import OpOverload

_aten = torch.ops.aten
_UNINITIALISED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.empty_permuted}
_UNINITIALISED |= {_aten.new_empty, _aten.new_empty_strided}


class DryRun(OwnDraws):
    """Draws from generators of its own, and fills what ``torch.empty`` gives: with NaN, which no check reads.

    It stops before a write to a storage in ``read_only``, and with ``alone`` before a collective or the like.
    """

    def __init__(self, seed: int = 0, read_only: Container[int] = (), alone: bool = False) -> None:
        super().__init__(seed)
        self._read_only, self.alone = read_only, alone

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload):
            return super().__torch_dispatch__(func, types, args, kwargs)
        if self.alone and reaches_outside(func):
            raise MustNotRun(target_name(func))
        refuse_write(self._read_only, func, args, kwargs)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.overloadpacket in _UNINITIALISED and has_data(result):
            result.fill_(torch.nan if result.is_floating_point() else 0)
        return result
