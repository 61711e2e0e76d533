"""conv(x, w) = A (G w G' * B x B') A' on each tile, which takes a quarter or four ninths of the multiplications."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import ops

POINTS = {2: (0, 1, -1), 4: (0, 0.6875, -0.6875, 1.5, -1.5)}  # and infinity, as in winograd.c


@torch.library.custom_op("fxfusion::winograd_conv2d", mutates_args=())
def winograd_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], tile: int
) -> Tensor:
    """Saved modules refer to this op by its name. This body runs only if the call stays in torch."""
    return F.conv2d(input, weight, bias, 1, padding).contiguous()


@winograd_conv2d.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], tile: int) -> Tensor:
    sizes = [size + 2 * width - 2 for size, width in zip(input.shape[2:], padding)]
    return input.new_empty((input.shape[0], weight.shape[0], *sizes))


ops.declare(winograd_conv2d, ops.ANY_LAYOUT, ops.NO_GRADIENT, ops.KEEPS_NAN, ops.CONTINUOUS_AT_ZERO)


def transformed(weight: Tensor, tile: int) -> Tensor:
    """The matrices [(tile + 2)^2, columns, depth]."""
    points = POINTS[tile]
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    one_axis = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
    return (torch.kron(one_axis, one_axis).float() @ weight.reshape(-1, 9).T).view(-1, *weight.shape[:2])


def shares_tiles(tiles: int, depth: int, columns: int) -> bool:
    """True if each thread had better take some of the weights than some of the tiles."""
    return tiles * (depth + columns) * 2 < depth * columns
