"""Tensors that are made from numbers and sizes. Those of fixed sizes were folded before they came here."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fxfusion.targets.onnxruntime.forms.table import ANY, NUMBERS, form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


def _filled(value: Any, w: Writer, *shape: Any) -> Any:
    return w.Expand(w.cast(value), list(w.result.shape))


form("zeros zeros_like new_zeros", ANY, takes_sizes=True)(partial(_filled, 0))
form("ones ones_like new_ones", ANY, takes_sizes=True)(partial(_filled, 1))


@form("full full_like new_full scalar_tensor", ANY, takes_sizes=True)
def _full(w: Writer, *arguments: Any) -> Any:
    return _filled(arguments[-1], w)


@form("arange arange.start arange.start_step", NUMBERS, takes_sizes=True)
def _arange(w: Writer, *limits: Any) -> Any:
    require(all(isinstance(limit, (int, torch.SymInt)) for limit in limits), "its limits are not integers")
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    return w.cast(w.Add(w.Mul(w.Range(0, w.result.shape[0], 1), step), start))


def _triangle(upper: int, w: Writer, x: Operand, diagonal: Any) -> Any:
    wide = torch.float32 if x.dtype == torch.float32 else torch.int64
    return w.cast(w.Trilu(w.cast(x, wide), diagonal, upper=upper))


form("tril", ANY, takes_sizes=True)(partial(_triangle, 0))
form("triu", ANY, takes_sizes=True)(partial(_triangle, 1))
