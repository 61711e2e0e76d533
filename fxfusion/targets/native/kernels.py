"""Declares the oneDNN and MKL ops that this target emits: their traits, their packing and what they need to load."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxfusion.errors import ConfigError
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.runtime.packing import PACKERS, Packer, Packing
from fxfusion.runtime.saving import LOAD_CHECKS

# A layer that is called on several sizes keeps the packing for the first, so its weight is held once.
PACKERS["mkldnn::_reorder_convolution_weight"] = Packer(torch.Tensor.to_dense, deciding=slice(3, 4))  # groups
PACKERS["mkldnn::_reorder_linear_weight"] = Packer(torch.Tensor.to_dense, deciding=slice(0))
# MKL cannot give the plain weight back, and its kernel needs that one anyway.
PACKERS["mkl::_mkl_reorder_linear_weight"] = Packer(None, deciding=slice(None))

_ONEDNN = (
    "mkldnn::_reorder_convolution_weight",
    "mkldnn::_reorder_linear_weight",
    "mkldnn::_convolution_pointwise",
    "mkldnn::_convolution_pointwise_",
    "mkldnn::_linear_pointwise",
)
_MKL = "mkl::_mkl_reorder_linear_weight", "mkl::_mkl_linear"
KERNELS = frozenset({*_ONEDNN, *_MKL})
_NARROW = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}

for _name in KERNELS:
    _library, _op = _name.split("::")
    if hasattr(getattr(torch.ops, _library), _op):
        ops.declare(_name, ops.ANY_LAYOUT, ops.NO_GRADIENT)
        if _name not in PACKERS:  # a lowered layer stands for the ops that it took in
            ops.declare(_name, ops.KEEPS_NAN, ops.CONTINUOUS_AT_ZERO)


def has_kernels_for(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype in _NARROW and getattr(torch.ops.mkldnn, _NARROW[dtype])())


def _check_this_cpu(graph: fx.Graph, attributes: Mapping[str, Any]) -> None:
    calls = [node for node in graph.nodes if node.op == "call_function" and op_name(node) in _ONEDNN]
    for operand in {each for node in calls for each in node.all_input_nodes if each.op == "get_attr"}:
        held = attributes[str(operand.target)]
        dtype = (held.weight if isinstance(held, Packing) else held).dtype
        if not has_kernels_for(dtype):
            raise ConfigError(
                f"This module calls oneDNN's kernels for {dtype}, which this CPU does not have. Optimise the "
                "model again on this machine, or with target='portable' for a file that runs on any."
            )


LOAD_CHECKS.append(_check_this_cpu)
