"""check_pass tries each identity on awkward shapes, dtypes, strides and values."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxfusion.testing import check_pass


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def hardswish(x):
    return x * F.relu6(x + 3) / 6


def rms_norm(x, dim: int, keepdim: bool):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim) + 0.1)


def layer_norm(x, dim: int, keepdim: bool):
    centred = x - x.mean(dim, keepdim)
    return centred / torch.sqrt(centred.pow(2).mean(dim, keepdim) + 0.1)


def biased_attention(q, k, v, bias, scale: float):
    return (q @ k.mT * scale + bias).softmax(-1) @ v


def filled_attention(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask > 0, -1e9).softmax(-1) @ v


PATTERNS = {
    "SiLU": [],
    "NormAffine": [],
    "GELU": [gelu],
    "Hardswish": [hardswish],
    "RMSNorm": [rms_norm],
    "LayerNorm": [layer_norm],
    "Attention": [biased_attention, filled_attention],
}


@pytest.mark.parametrize("name", PATTERNS)
def test_no_counter_example(name):
    assert check_pass(f"builtin.{name}", patterns=PATTERNS[name], cases=10) >= 10
