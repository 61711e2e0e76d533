"""The calls that Inductor may take: those on which tests/conformance finds that it agrees with eager."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxfusion import Reject, TensorDesc, Value, ops
from fxfusion.ir import effects
from fxfusion.ir.literals import leaves
from fxfusion.ir.traits import Family
from fxfusion.ir.windows import pads_beyond_kernel
from fxfusion.shapes.symbols import example_value

# No lookup is here: Inductor wraps a negative id, and ends the process on one that is too large. Nor is var,
# which loses its digits far from zero.
ALLOWED = Family(
    "allowed",
    """relu gelu silu sigmoid tanh hardtanh hardswish hardsigmoid leaky_relu elu mish softplus prelu glu
    add sub mul div floor_divide pow neg abs reciprocal sqrt rsqrt exp log erf sin cos floor ceil round addcmul
    clamp clamp_min clamp_max maximum minimum where masked_fill nan_to_num isnan isinf eq ne lt le gt ge
    logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or to
    select slice narrow expand expand_as contiguous clone cat stack repeat flip roll tril triu pad constant_pad_nd
    pixel_shuffle upsample_nearest2d
    arange zeros ones full scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full
    sum mean amax amin argmax argmin all any cumsum linalg_vector_norm softmax log_softmax
    linear matmul addmm baddbmm einsum linalg_inv scaled_dot_product_attention
    layer_norm rms_norm batch_norm group_norm max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d
    adaptive_avg_pool2d""",
    parts=[ops.RESHAPE, ops.TRANSPOSE, ops.SPLIT, ops.CONV, ops.CONV_TRANSPOSE],
)
CHECKS_DIVISORS = torch.__version__ >= "2.14"
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)


def dynamic_axes(inputs: Sequence[TensorDesc]) -> list[list[int]]:
    return [[axis for axis, size in enumerate(desc.shape) if isinstance(size, str)] for desc in inputs]


def supports(call: Value) -> bool | Reject:
    if not effects.is_aten(call.node) or call.op not in ALLOWED:
        return Reject("it is not on the list of ops that are tested to agree with eager")
    for val in leaves([each.node.meta["val"] for each in (call, *call.inputs)]):
        if val.dtype not in _DTYPES:
            return Reject(f"it is not tested in {val.dtype}")
        if example_value(val.numel()) == 0:
            return Reject("a tensor is empty")
    if call.op in ops.WEIGHTED_SUM and call.op != "cumsum" and not call.dtype.is_floating_point:
        return Reject("Inductor cannot pack a weight of integers")
    divides_integers = call.op in ("div", "floor_divide") and not call.dtype.is_floating_point
    if divides_integers and not CHECKS_DIVISORS and not (isinstance(call["other"], int) and call["other"]):
        return Reject("on this torch, Inductor ends the process if it divides an integer by zero")
    if call.op in ops.CONV | ops.CONV_TRANSPOSE and not all(isinstance(n, int) for n in call["weight"].shape):
        return Reject("its weight has a dynamic size")
    if call.op in ops.CONV | ops.CONV_TRANSPOSE and call.dtype == torch.float64:
        return Reject("Inductor cannot pack a conv's weight in float64")
    if call.op in ops.CONV and pads_beyond_kernel(call.node):
        return Reject("its padding reaches beyond its kernel, where oneDNN can crash")
    return True
