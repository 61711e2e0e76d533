"""Chooses int8 weights, and the ranges of their inputs, so as to lose little. It knows nothing of graphs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion.targets.codegen.quantized import SMALLEST_STEP

BLOCK = 16  # weights that are rounded together, which are four words to dots.c
MAX_LOAD = 128  # 255 times this fits in 16 bits
ROUNDING_ROOM = 4  # how much rounding can add to a load
SAMPLE_ROWS = 1024
DIRECTIONS = 64


class Weights(NamedTuple):
    values: Tensor  # int8
    scales: Tensor  # of each row


def load_in_16_bits(rows: Tensor, words: int) -> Tensor:
    """The largest magnitude that inputs of 0 and 1 can give each 16-bit sum over so many words in dots.c."""
    pairs = rows.view(len(rows), rows.shape[1] // (4 * words), words, 2, 2)
    pairs = pairs if pairs.is_floating_point() else pairs.short()
    sizes, signed = (reduce(torch.add, (x[..., 0] + x[..., 1]).unbind(2)) for x in (pairs.abs(), pairs))
    return (sizes + signed.abs()).flatten(1) / 2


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
    errors = weight.new_zeros(len(weight), min(DIRECTIONS, len(sample) // 2 + 1, weight.shape[1] // 2))
    for block, (directions, remedy) in zip(blocks, _remedies(sample, errors.shape[1])):
        wanted = torch.addmm(block, errors, remedy).clamp_(-127, 127)
        if in_16_bits:
            wanted.view(-1, 4, 2, 2).mul_(
                (limit / load_in_16_bits(wanted, 4)).clamp_(max=1)[:, None, :, None]
            )
        errors.addmm_(block - wanted.round_(), directions)
        block.copy_(wanted)
    values = blocks.to(torch.int8).transpose(0, 1).reshape(*shape[:2], -1)
    return Weights(values[..., : shape[2]], scales)


def _remedies(sample: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each block: its part of the main directions, and its share in the least change that undoes an error."""
    sample = sample / sample.norm().clamp(min=SMALLEST_STEP)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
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


def balanced(weight: Tensor, batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A centre and a factor for each channel of a linear's input, after which neither it nor the weight has
    channels that dwarf the others.
    """
    rows = torch.cat([x.reshape(-1, x.shape[-1]) for x in batches])
    centre = rows.mean(0)
    of_input, of_weight = _channel_sizes(rows.sub_(centre)), _channel_sizes(weight)
    return centre, (of_weight / of_input).sqrt()


def _channel_sizes(rows: Tensor) -> Tensor:
    """Between the largest magnitude and the typical one. None is far below the rest, which may be chance."""
    sizes = (torch.maximum(rows.amax(0), -rows.amin(0)) * rows.square().mean(0).sqrt()).sqrt()
    floor = torch.maximum(sizes.median() / 4, sizes.max() / 1e4)
    return sizes.clamp(min=floor) / floor if floor > 0 else torch.ones_like(sizes)
