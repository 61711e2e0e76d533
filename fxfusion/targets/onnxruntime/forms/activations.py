"""Activations.

ONNX Runtime's sigmoid has an absolute error near 1e-7, and gives 0 below -18, where a logarithm or a quotient would
show it. So it is written out.
"""

from __future__ import annotations

from typing import Any

from fxfusion.targets.onnxruntime.forms.arithmetic import clamp, scaled
from fxfusion.targets.onnxruntime.forms.table import form
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require


@form("relu")
def _relu(w: Writer, x: Operand) -> Any:
    return w.Relu(x)


@form("hardtanh relu6")
def _hardtanh(w: Writer, x: Operand, low: Any = 0, high: Any = 6) -> Any:
    return clamp(w, x, low, high)


@form("leaky_relu")
def _leaky_relu(w: Writer, x: Operand, slope: Any) -> Any:
    return w.LeakyRelu(x, alpha=float(slope))


@form("prelu")
def _prelu(w: Writer, x: Operand, slopes: Operand) -> Any:
    return w.PRelu(x, w.reshape(slopes, [-1, *[1] * (x.ndim - 2)] if x.ndim else []))


@form("hardsigmoid")
def _hardsigmoid(w: Writer, x: Operand) -> Any:
    return w.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@form("hardswish")
def _hardswish(w: Writer, x: Operand) -> Any:
    return w.Mul(x, _hardsigmoid(w, x))


@form("gelu")
def _gelu(w: Writer, x: Operand, approximate: str = "none") -> Any:
    return w.Gelu(x, approximate=approximate)


@form("tanh")
def _tanh(w: Writer, x: Operand) -> Any:
    """Near 0 its kernel is a few ulps from x, which x - tanh(x) would show."""
    operand = w.cast(x)
    return w.Where(w.Greater(w.Abs(operand), 1e-4), w.Tanh(operand), operand)


def _inverse_sigmoid(w: Writer, x: Any) -> Any:
    return w.Add(w.Exp(w.Neg(x)), 1.0)


@form("sigmoid")
def _sigmoid(w: Writer, x: Operand) -> Any:
    return w.Reciprocal(_inverse_sigmoid(w, w.cast(x)))


@form("silu")
def _silu(w: Writer, x: Operand) -> Any:
    return w.Div(x, _inverse_sigmoid(w, x))


@form("glu")
def _glu(w: Writer, x: Operand, dim: int) -> Any:
    half, gate = w.Split(x, axis=dim, num_outputs=2, results=2)
    return w.Div(half, _inverse_sigmoid(w, gate))


@form("elu")
def _elu(w: Writer, x: Operand, alpha: Any, scale: Any, input_scale: Any) -> Any:
    require(input_scale > 0, "its input is scaled by a number that is not positive")
    # exp(x) - 1 = 2t / (1 - t) with t = tanh(x / 2), which loses no digits near 0.
    t = w.Tanh(w.Mul(x, input_scale / 2))
    below = w.Div(w.Mul(t, 2.0 * alpha * scale), w.Sub(1.0, t))
    return w.Where(w.Greater(x, 0.0), scaled(w, x, scale), below)


@form("softplus")
def _softplus(w: Writer, x: Operand, beta: Any, threshold: Any) -> Any:
    steep = scaled(w, x, beta)
    return w.Where(w.Greater(steep, w.cast(threshold)), x, w.Div(w.Softplus(steep), w.cast(beta)))


@form("log_sigmoid")
def _log_sigmoid(w: Writer, x: Operand) -> Any:
    return w.Neg(w.Softplus(w.Neg(x)))


@form("mish")
def _mish(w: Writer, x: Operand) -> Any:
    return w.Mul(x, w.Tanh(w.Softplus(x)))
