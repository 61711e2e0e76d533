"""Normalising layers."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxfusion.targets.onnxruntime.forms.reductions import total
from fxfusion.targets.onnxruntime.forms.table import form
from fxfusion.targets.onnxruntime.version import has_stable_layer_norm
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require

_LONGEST_ROW = 16384  # its kernel for the RMS norm adds the squares one after another


@form("layer_norm")
def _layer_norm(
    w: Writer, x: Operand, shape: list[int], gain: Any, bias: Any, eps: float, cudnn: bool
) -> Any:
    if not has_stable_layer_norm():
        x = w.Sub(x, w.ReduceMean(x, list(range(-len(shape), 0))))
    return w.LayerNormalization(x, gain or _ones(shape), bias, axis=-len(shape), epsilon=float(eps))


@form("rms_norm")
def _rms_norm(w: Writer, x: Operand, shape: list[int], gain: Any, eps: float | None) -> Any:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    if not (isinstance(count := math.prod(shape), int) and count <= _LONGEST_ROW):
        squares = total(w, "ReduceMean", w.Mul(x, x), list(range(-len(shape), 0)), count)
        scaled = w.Div(x, w.Sqrt(w.Add(squares, float(eps))))
        return scaled if gain is None else w.Mul(scaled, gain)
    return w.SimplifiedLayerNormalization(x, gain or _ones(shape), axis=-len(shape), epsilon=float(eps))


def _ones(shape: Any) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.float32)


@form("batch_norm")
def _batch_norm(
    w: Writer, x: Operand, gain: Any, bias: Any, mean: Any, variance: Any, training: bool, *options: Any
) -> Any:
    require(not training, "it uses the statistics of the batch")
    require(isinstance(x.shape[1], int), "its channels are dynamic")
    ones = _ones(x.shape[1])
    return w.BatchNormalization(x, gain or ones, bias or 0 * ones, mean, variance, epsilon=float(options[1]))


@form("group_norm", loses_nan=True)
def _group_norm(w: Writer, x: Operand, groups: int, gain: Any, bias: Any, eps: float, cudnn: bool) -> Any:
    """InstanceNormalization would add up a whole image in float32."""
    count = x.shape[1] // groups * math.prod(x.shape[2:])
    rows = w.reshape(x, [x.shape[0], groups, count])
    centred = w.Sub(rows, total(w, "ReduceMean", rows, [2], count))
    variance = total(w, "ReduceMean", w.Mul(centred, centred), [2], count)
    result = w.reshape(w.Div(centred, w.Sqrt(w.Add(variance, float(eps)))), x.shape)
    per_channel = [-1, *[1] * (x.ndim - 2)]
    result = result if gain is None else w.Mul(result, w.reshape(gain, per_channel))
    return result if bias is None else w.Add(result, w.reshape(bias, per_channel))
