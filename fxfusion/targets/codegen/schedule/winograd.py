"""conv(x, w) = A (G w G' * B x B') A' on each tile, which takes a quarter or four ninths of the multiplications."""

from __future__ import annotations

import math

import torch
from torch import Tensor

POINTS = {2: (0, 1, -1), 4: (0, 0.6875, -0.6875, 1.5, -1.5)}  # and infinity, as in winograd.c


def transformed(weight: Tensor, tile: int) -> Tensor:
    """The matrices [(tile + 2)^2, columns, depth]."""
    points = POINTS[tile]
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    one_axis = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
    return (torch.kron(one_axis, one_axis).float() @ weight.reshape(-1, 9).T).view(-1, *weight.shape[:2])


def shares_tiles(tiles: int, depth: int, columns: int) -> bool:
    """True if each thread had better take some of the weights than some of the tiles."""
    return tiles * (depth + columns) * 2 < depth * columns
