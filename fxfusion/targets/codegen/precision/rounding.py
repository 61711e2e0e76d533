"""Chooses int8 and int4 weights, and the ranges of their inputs, so as to lose little. It knows nothing of graphs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion.support.randomness import own_draws
from fxfusion.targets.codegen.formats import GROUP, MAX_LOAD, SMALLEST_STEP, load_in_16_bits

BLOCK = 16  # weights that are rounded together, which are four words to dots.c
ROUNDING_ROOM = 4  # how much rounding can add to a load
CACHED_WEIGHTS = 2**17
SAMPLE_ROWS = 1024
DIRECTIONS = 64
FEW_ROWS = 8  # fewer tell nothing of a channel's size
ROWS_FOR_A_DIRECTION = 4  # with fewer, the weights would fit these very rows, whose error would then mislead


class Weights(NamedTuple):
    values: Tensor  # int8
    scales: Tensor  # of each row


def in_groups(weight: Tensor, bits: int, balances: bool) -> tuple[Tensor, Tensor]:
    """Blocks as in formats.py, and the factor by which each channel's weights were divided.

    Training leaves small weights where the input is large, so those get finer steps. Nothing depends on an input,
    and so all graphs of a model get the same blocks.
    """
    parts = weight.split(math.ceil(CACHED_WEIGHTS / weight.shape[1]))
    factors = _spreads(parts) if balances else weight.new_ones(weight.shape[1], dtype=torch.float32)
    blocks = [_blocks((part / factors).unflatten(1, (-1, GROUP)), 2 ** (bits - 1)) for part in parts]
    return torch.cat(blocks), factors


def _spreads(parts: Sequence[Tensor]) -> Tensor:
    """Of each channel, over their mean. What all rows have in common counts for little."""
    count, wide = sum(map(len, parts)), (part.double() for part in parts)
    mean, square = reduce(torch.add, (torch.stack([x.sum(0), x.square().sum(0)]) for x in wide)) / count
    sizes = (square - mean.square() * 15 / 16).sqrt()
    return (sizes / sizes.mean()).nan_to_num(1).clamp(min=1 / 64).float()


def _blocks(groups: Tensor, zero: int) -> Tensor:
    """Whole numbers reach further below 0, so the largest weight is put there. Then the scale is fitted to them."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    values = (groups / peaks).nan_to_num_().mul_(-zero).round_().clamp_(max=zero - 1)
    fitted = torch.linalg.vecdot(values / zero / GROUP, groups) / values.square().mean(-1).clamp(
        min=1 / GROUP
    )
    scales = (fitted[..., None] * zero).bfloat16()
    codes = (groups / scales).nan_to_num_().round_().add_(zero).clamp_(0, 2 * zero - 1).byte()
    if zero == 8:
        codes = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    return torch.cat([scales.view(torch.uint8), codes], -1)


def nearest(weight: Tensor) -> Weights:
    scales = (weight.abs().amax(1) / 127).clamp(min=SMALLEST_STEP)
    return Weights((weight / scales[:, None]).round_().to(torch.int8), scales)


def fitted(weight: Tensor, sample: Tensor, in_16_bits: bool) -> Weights:
    """Rounds [columns, taps, depth] a block at a time. Later blocks make up for the errors of earlier ones, in
    the directions in which the ``sample`` of inputs, [rows, taps, depth], is largest.

    With ``in_16_bits`` the scales are coarser, so that every block takes the fastest path of dots.c.
    """
    shape = weight.shape
    weight, sample = (F.pad(x, (0, -shape[2] % BLOCK)).flatten(1) for x in (weight, sample))
    limit = MAX_LOAD - ROUNDING_ROOM
    largest = load_in_16_bits(weight, 4).amax(1) if in_16_bits else weight.abs().amax(1)
    scales = (largest / limit).clamp(min=SMALLEST_STEP)
    blocks = (weight / scales[:, None]).unflatten(1, (-1, BLOCK)).transpose(0, 1).contiguous()
    count = min(DIRECTIONS, _unlike_rows(sample) // ROWS_FOR_A_DIRECTION, weight.shape[1] // 2)
    errors = weight.new_zeros(len(weight), count)
    for block, (directions, remedy) in zip(blocks, _remedies(sample, count)):
        wanted = torch.addmm(block, errors, remedy).clamp_(-127, 127)
        if in_16_bits:
            wanted.view(-1, 4, 2, 2).mul_(
                (limit / load_in_16_bits(wanted, 4)).clamp_(max=1)[:, None, :, None]
            )
        errors.addmm_(block - wanted.round_(), directions)
        block.copy_(wanted)
    values = blocks.to(torch.int8).transpose(0, 1).reshape(*shape[:2], -1)
    return Weights(values[..., : shape[2]], scales)


def _unlike_rows(sample: Tensor) -> int:
    """Counts them by their shadows in a few directions, on a grid that is too coarse for a little noise."""
    directions = torch.randn(sample.shape[1], 4, generator=torch.Generator().manual_seed(0), device="cpu")
    shadows = sample @ directions.to(sample.dtype)
    return len((shadows * (16 / shadows.abs().max().clamp(min=SMALLEST_STEP))).round().unique(dim=0))


def _remedies(sample: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each block: its part of the main directions, and its share in the least change that undoes an error."""
    if not count:
        return repeat((sample.new_zeros(BLOCK, 0), sample.new_zeros(0, BLOCK)))
    sample = sample / sample.norm().clamp(min=SMALLEST_STEP)
    with own_draws():
        _, sizes, vectors = torch.svd_lowrank(sample, count, niter=1)
    parts = (vectors * sizes).view(-1, BLOCK, count).double()
    elsewhere = (1 - sizes.square().sum()).clamp(min=1e-3) / (sample.shape[1] - count)
    remaining = (parts.mT @ parts).flip(0).cumsum(0).flip(0) + elsewhere * torch.eye(count, device="cpu")
    return zip(parts.float(), torch.linalg.solve(remaining, parts.mT).float())


def sample_of(batches: Sequence[Tensor], row_axes: int) -> Tensor:
    """Some rows of each batch. The first ``row_axes`` axes count the rows."""
    generator, taken = torch.Generator().manual_seed(0), []
    for batch in batches:
        rows = batch.shape[:row_axes]
        chosen = torch.randperm(rows.numel(), generator=generator)[: SAMPLE_ROWS // len(batches) + 1]
        taken.append(batch[torch.unravel_index(chosen, rows)])
    return torch.cat(taken)


def step_and_zero(batches: Sequence[Tensor]) -> tuple[float, int]:
    """Of the uint8 numbers that cover these values, and 0."""
    low, high = min(0, *(x.min().item() for x in batches)), max(0, *(x.max().item() for x in batches))
    step = max((high - low) / 255, SMALLEST_STEP)
    return step, round(-low / step)


def are_alike(batches: Sequence[Tensor], axis: int) -> bool:
    """True if each channel, which lies along this axis, holds nearly one value throughout."""
    rows = sample_of([x.movedim(axis, -1) for x in batches], batches[0].ndim - 1)
    return bool((rows - rows.mean(0)).norm() <= rows.norm() / 100)


def balanced(weight: Tensor, batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A centre and a factor for each channel of a linear's input, after which neither it nor the weight has
    channels that dwarf the others.
    """
    rows = torch.cat([x.reshape(-1, x.shape[-1]) for x in batches])
    if _unlike_rows(sample_of([rows], 1)) < FEW_ROWS:
        return rows.new_zeros(rows.shape[1]), rows.new_ones(rows.shape[1])
    centre = rows.mean(0)
    of_input, of_weight = _channel_sizes(rows.sub_(centre)), _channel_sizes(weight)
    return centre, (of_weight / of_input).sqrt()


def _channel_sizes(rows: Tensor) -> Tensor:
    """Between the largest magnitude and the typical one. None is far below the rest, which may be chance, and an
    idle channel is taken to be a usual one, since it may not stay idle.
    """
    sizes = (torch.maximum(rows.amax(0), -rows.amin(0)) * rows.square().mean(0).sqrt()).sqrt()
    is_active = sizes > sizes.max() / 1e4
    if not is_active.any():
        return torch.ones_like(sizes)
    usual = torch.maximum(sizes[is_active].median(), sizes[is_active].mean() / 2)
    return sizes.where(is_active, usual).clamp(min=usual / 4) / (usual / 4)
