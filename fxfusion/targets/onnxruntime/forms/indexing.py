"""Reading by a tensor of indices."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion.targets.onnxruntime.forms.table import ANY, form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


def _from_start(w: Writer, index: Operand) -> Any:
    """ONNX counts a negative index from the end. These ops of torch raise, as ONNX Runtime does for a huge one."""
    if isinstance(index.source, torch.Tensor):
        require((index.source >= 0).all(), "an index is negative")
        return index
    wide = w.cast(index, torch.int64)
    return w.Where(w.Less(wide, 0), 2**62, wide)


@form("embedding", ANY)
def _embedding(w: Writer, weight: Operand, indices: Operand, *for_gradients: Any) -> Any:
    return w.Gather(weight, _from_start(w, indices), axis=0)


@form("index_select", ANY)
def _index_select(w: Writer, x: Operand, dim: int, index: Operand) -> Any:
    require(x.ndim and index.ndim, "an operand has no axes")
    return w.Gather(x, _from_start(w, index), axis=dim)


@form("gather", ANY)
def _gather(w: Writer, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Any:
    require(x.ndim and index.ndim, "an operand has no axes")
    return w.GatherElements(x, _from_start(w, index), axis=dim)


@form("index.Tensor", ANY)
def _index(w: Writer, x: Operand, indices: list[Operand | None]) -> Any:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype != torch.bool for index in given.values()), "an index is a mask")
    first = min(given)
    if len(given) == 1:
        return w.Gather(x, given[first], axis=first)
    # The axes of the indices come first in the result, unless the indexed axes are neighbours.
    start = first if max(given) - first < len(given) else 0
    rank = max(index.ndim for index in given.values())
    shape = list(w.result.shape[start : start + rank])
    columns = [w.Unsqueeze(w.Expand(w.cast(index, torch.int64), shape), [-1]) for index in given.values()]
    table = w.permute(x, [*given, *(axis for axis in range(x.ndim) if axis not in given)])
    found = w.GatherND(table, w.Concat(*columns, axis=-1))
    return w.permute(found, [*range(rank, rank + start), *range(rank), *range(rank + start, w.result.ndim)])
