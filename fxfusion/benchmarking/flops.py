"""torch's flop counter, taught the CPU kernels that it does not know."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def _linear(x: Any, *rest: Any, out_shape: Any, **options: Any) -> int:
    return 2 * math.prod(out_shape) * x[-1]


def _conv(*operands: Any, out_shape: Any, **options: Any) -> int:
    """The weight comes after the image, and after the residual if there is one."""
    weight = [shape for shape in operands[:3] if shape is not None and len(shape) > 1][-1]
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


def _attention(query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


_FORMULAS = {
    ("aten", "_scaled_dot_product_flash_attention_for_cpu"): _attention,
    ("mkl", "_mkl_linear"): _linear,
    ("mkldnn", "_linear_pointwise"): _linear,
    ("mkldnn", "_convolution_pointwise"): _conv,
    ("mkldnn", "_convolution_pointwise_"): _conv,
}


def flop_counter() -> FlopCounterMode:
    """Counts the multiplications and additions of matrix products, convs and attention."""
    has_mkldnn = torch.backends.mkldnn.is_available()
    is_built = {"aten": True, "mkldnn": has_mkldnn, "mkl": has_mkldnn and torch.backends.mkl.is_available()}
    formulas = {
        getattr(getattr(torch.ops, library), name): formula
        for (library, name), formula in _FORMULAS.items()
        if is_built[library]
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)
