"""Stands in for another order of the same arithmetic, to show how far rounding can move a model's results."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxfusion.ir.constants import has_data
from fxfusion.ir.effects import written_values
from fxfusion.support.torch_internals import OpOverload, QuietMode, pytree, storage_id

RUNS = 3
MARGIN = 8  # how many times the largest change in those runs is put down to rounding


class Noise(TorchFunctionMode):
    """Moves every new floating-point value by about one rounding error, or by the share ``least``.

    With ``spare_whole``, a tensor of whole numbers counts as exact. Else a mask would no longer be one.
    With no ``seed``, nothing moves, but torch's layers leave their fast paths as they do under any mode.
    """

    def __init__(self, seed: int | None, least: float, spare_whole: bool = False) -> None:
        super().__init__()
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.least = least
        self.spare_whole = spare_whole

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.generator is None or torch.compiler.is_dynamo_compiling():
            return result
        read = {storage_id(leaf) for leaf in floats_in((args, kwargs))}
        for value in floats_in(result):
            if value.element_size() == 1:
                continue  # no op computes in 8 bits, and the noise before a cast moves its result
            if storage_id(value) not in read and not (self.spare_whole and value.equal(value.round())):
                noise = torch.randn(value.shape, generator=self.generator, dtype=torch.float64)
                share = max(self.least, torch.finfo(value.dtype).eps)
                moved = value.detach() * (1 + share * noise.to(value.device))
                value.data.copy_(moved.where(moved.to(value.dtype).isfinite(), value.detach()))
        return result


class ExactOps(QuietMode):
    """Computes each op in float64 and rounds its result, which shows the digits that torch's own kernel loses."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_aten = isinstance(func, OpOverload) and func.namespace == "aten"
        if (
            not is_aten
            or func.is_view
            or any(map(torch.is_tensor, written_values(func, args, kwargs)))
            or torch.Tag.nondeterministic_seeded in func.tags
        ):
            return result
        floats = {id(leaf) for leaf in floats_in((args, kwargs)) if leaf.is_cpu}
        with contextlib.suppress(RuntimeError):  # it has no kernel for float64
            wide_args, wide_kwargs = pytree.tree_map(
                lambda x: x.double() if id(x) in floats else x, (args, kwargs or {})
            )
            for narrow, wide in zip(
                floats_in(result), floats_in(func(*wide_args, **wide_kwargs)) if floats else ()
            ):
                narrow.copy_(wide)
        return result


def floats_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if has_data(leaf) and leaf.is_floating_point()]
