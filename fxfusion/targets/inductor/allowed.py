"""The calls that Inductor may take: those on which tests/conformance finds that it agrees with eager."""

from __future__ import annotations

import torch

from fxfusion import Reject, Value, ops
from fxfusion.ir import effects
from fxfusion.ir.literals import leaves
from fxfusion.ir.observers import nan_is_observed
from fxfusion.ir.traits import Family
from fxfusion.ir.windows import pads_beyond_kernel
from fxfusion.shapes.symbols import example_value

_UNTESTED = Family("untested", "")
ALLOWED = (
    Family(
        "allowed",
        """to prelu glu softmax log_softmax layer_norm rms_norm batch_norm group_norm linalg_vector_norm linalg_inv
        scaled_dot_product_attention max min argmax argmin all any arange zeros ones full scalar_tensor zeros_like
        ones_like full_like new_zeros new_ones new_full""",
        parts=[ops.POINTWISE, ops.REDUCTION, ops.POOL, ops.REARRANGE, ops.WEIGHTED_SUM],
    )
    - _UNTESTED
)
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)


def supports(call: Value) -> bool | Reject:
    if not effects.is_aten(call.node) or call.op not in ALLOWED:
        return Reject("it is not on the list of ops that are tested to agree with eager")
    for val in leaves([each.node.meta["val"] for each in (call, *call.inputs)]):
        if val.dtype not in _DTYPES:
            return Reject(f"it is not tested in {val.dtype}")
        if example_value(val.numel()) == 0:
            return Reject("a tensor is empty")
    if call.op in ops.CONV and pads_beyond_kernel(call.node):
        return Reject("its padding reaches beyond its kernel, where oneDNN can crash")
    return True


def needs_plain_kernel(call: Value) -> bool:
    """Inductor moves an activation into oneDNN's kernel for the layer before it, which turns NaN into a number."""
    return call.op in ops.WEIGHTED_SUM and nan_is_observed(call)
