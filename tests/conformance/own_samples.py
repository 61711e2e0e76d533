"""Spellings on an allow-list that op_db lacks, and chains of ops that an engine might merge."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

aten = torch.ops.aten
IMAGE = (2, 16, 6, 6)


@dataclass
class Own:
    function: Callable
    shapes: tuple = ((3, 4),)
    dtypes: tuple = (torch.float32,)


def _on_truth_values(function):
    return Own(function, ((3, 4), (3, 4)), (torch.bool,))


def _after_conv(function):
    return Own(lambda x, w: function(F.conv2d(x, w / 16, padding=1)), (IMAGE, (16, 16, 3, 3)))


def _self_attention(x, q, k, v, mask=None):
    heads = [F.linear(x, weight / 64).unflatten(-1, (2, 4)).transpose(1, 2) for weight in (q, k, v)]
    return F.scaled_dot_product_attention(*heads, None if mask is None else mask > 0)


def _recurrent(function, gates):
    def layer(x, weight, bias):
        # With weights that do not fit the width, torch's kernel reads beyond them. These views raise first.
        width = x.shape[-1]
        weight, bias = weight.view(gates * width, width), bias.view(gates * width)
        hidden, params = x[:1].tanh(), [weight / 16, weight.flip(0) / 16, bias, bias / 2]
        return function(
            x, [hidden, x[-1:]] if gates == 4 else hidden, params, True, 1, 0.0, False, False, False
        )

    return Own(layer, ((5, 2, 3), (3 * gates, 3), (3 * gates,)))


def _assembled(x):
    y = x.cos()
    y[:, 1::2] = x[:, 1::2].sin()
    y[0] += x[-1]
    y[-1, :1] = 3
    return y


def _made_from_sizes(x):
    rows, columns = x.shape
    ranges = torch.arange(columns) + torch.arange(2, columns + 2) + torch.arange(0, 3 * columns, 3)
    filled = (
        torch.zeros(rows, 1) + torch.ones(columns) + torch.full((rows, 1), 2.5) + torch.scalar_tensor(rows)
    )
    return x + ranges + filled + x.new_zeros(columns) + x.new_ones(columns) + x.new_full((columns,), rows)


_SAMPLES = {
    "small constants": Own(lambda x: ((x + 1e-8).log(), x - 1e-9, (x * 1.000001 - x), (x / 1.000001 - x))),
    "normalise": Own(lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-12)),
    "clips": Own(lambda x: (x.clamp(-1, 0).clamp(1, 2), x.relu().clamp(-2, -1), x.clamp(max=-1).relu())),
    "reciprocal times": Own(lambda x, y: (1 / x) * y, ((3, 4), (3, 4))),
    "log of sigmoid": Own(lambda x: (x.sigmoid().log(), F.silu(x).abs().log())),
    "pad and pool": Own(lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3), (IMAGE,)),
    "pad and average": Own(lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1, 1, False, False), (IMAGE,)),
    "casts": Own(lambda x: (x.clamp(-99, 99).nan_to_num().long().float(), x.bool().float())),
    "divide integers": Own(
        lambda x: (x // 3, x % 3, x.div(3, rounding_mode="floor"), x.div(3, rounding_mode="trunc"), x**2),
        dtypes=(torch.int64, torch.int32),
    ),
    "transposed vector product": Own(lambda x, y: (x.T @ y, y @ x, x.T @ x), ((3, 4), (3,))),
    "norm over another axis": Own(
        lambda x: (
            (x - x.mean(0, keepdim=True)) / ((x - x.mean(0, keepdim=True)).pow(4).mean(0, True) + 1).sqrt()
        )
    ),
    "long sums": Own(lambda x: (x.sum(0), x.mean(), x.norm(dim=0), x.cumsum(0)), ((50_000, 2),)),
    "conv and relu": _after_conv(F.relu),
    "conv and relu6": _after_conv(F.relu6),
    "conv and silu": _after_conv(lambda y: F.silu(y) + 1),
    "conv and hardswish": _after_conv(F.hardswish),
    "conv and gate": _after_conv(lambda y: y.sigmoid() * y + 1),
    "conv and pool": _after_conv(lambda y: F.max_pool2d(y.relu(), 3, 2, ceil_mode=True)),
    "linear and relu": Own(lambda x, w, b: F.linear(x, w, b).relu(), ((3, 4), (5, 4), (5,))),
    "self-attention": Own(_self_attention, ((2, 4, 8), *[(8, 8)] * 3)),
    "masked self-attention": Own(_self_attention, ((2, 4, 8), *[(8, 8)] * 3, (2, 1, 1, 4))),
    "lstm": _recurrent(torch.lstm, 4),
    "gru": _recurrent(torch.gru, 3),
    "made from sizes": Own(_made_from_sizes),
    "filled like": Own(lambda x: x + torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, 3)),
    "compare with numbers": Own(
        lambda x: (x == 1, x != 1, x < 0.5, x <= 1, x > 0.5, x >= 1), dtypes=(torch.float32, torch.int64)
    ),
    "choose numbers": Own(
        lambda x: (torch.where(x > 0, 1.0, x), torch.where(x > 0, x, 2), torch.where(x > 0, 1.0, 2.0))
    ),
    "other spellings": Own(
        lambda x: (
            torch.concat([x.clip(-1, 1), x.clamp_max(2)]).movedim(0, 1).contiguous(),
            aten._to_copy(x > 0, dtype=torch.float32) + (x > 1).type_as(x),
            aten.to.dtype_layout(x > 0, dtype=torch.int64),
        )
    ),
    "pieces": Own(
        lambda x: [
            piece.sin() for piece in (*x.split(3, 1), *x.split([1, 2]), *x.unbind(0), x[0].expand_as(x))
        ]
    ),
    "whole factors": Own(
        lambda x: [
            F.interpolate(x, scale_factor=3),
            *(
                F.interpolate(x, (12, 18), mode="bilinear", align_corners=corners)
                for corners in (False, True)
            ),
        ],
        (IMAGE,),
    ),
    "copy": Own(lambda x: aten.copy(x, x[:1].sin())),
    "writes into slices": Own(_assembled),
    "operators": _on_truth_values(lambda x, y: (x & y, x | y, ~x)),
}
OWN_SAMPLES = {f"own: {name}": sample for name, sample in _SAMPLES.items()}
