"""One row for each way to store weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from fxfusion.errors import Refused
from fxfusion.targets.codegen.ir.jobs import Cpu, Format

WORD_GROUP_BYTES = 16  # dots.c takes four words at a time
MAX_LOAD = 128  # 255 times this fits in 16 bits
SMALLEST_STEP = 1e-30  # of an int8 range
GROUP = 32  # weights that share a scale
SCALE_BYTES = 2  # a block starts with its scale, in bfloat16


class Row(NamedTuple):
    weight: torch.dtype
    input: torch.dtype = torch.float32
    is_exact: bool = False  # it changes no value: float32 weights are stored so if they fit
    # Those that multiply it, beside the one that takes the job. For many rows, 16-bit weights are widened first.
    kernels: tuple[str, ...] = ("multiply_strip",)
    dot: Callable[[Cpu], int] = lambda cpu: 1  # how many products one instruction adds up in a lane
    bits: int = 0  # of a weight in a group. Such weights come as uint8 [columns, groups, block_bytes].

    @property
    def block_bytes(self) -> int:
        return SCALE_BYTES + GROUP * self.bits // 8

    @property
    def is_in_words(self) -> bool:
        """Its input is narrow too, and a depth counts words of 32 bits."""
        return self.input != torch.float32

    @property
    def together(self) -> int:
        """So many weights of one column are neighbours in a panel."""
        return self.stored.itemsize // self.weight.itemsize

    @property
    def stored(self) -> torch.dtype:
        """An element of a panel."""
        return torch.int32 if self.is_in_words else self.weight


FORMATS = {
    Format.FLOAT32: Row(torch.float32, is_exact=True),
    Format.BFLOAT16: Row(torch.bfloat16, is_exact=True, kernels=("multiply_strip", "multiply_bfloat16")),
    Format.FLOAT16: Row(torch.float16, is_exact=True, kernels=("multiply_strip", "multiply_float16")),
    Format.INT8: Row(torch.int8),
    Format.INT8_QUADS: Row(torch.int8, torch.uint8, False, ("multiply_dots",), lambda cpu: cpu.int8_dot),
    Format.BFLOAT16_PAIRS: Row(
        torch.bfloat16, torch.bfloat16, False, ("multiply_dots",), lambda cpu: cpu.bfloat16_dot
    ),
    Format.INT8_GROUPS: Row(torch.uint8, kernels=("multiply_groups",), dot=lambda cpu: cpu.int8_dot, bits=8),
    Format.INT4_GROUPS: Row(torch.uint8, kernels=("multiply_groups",), dot=lambda cpu: cpu.int8_dot, bits=4),
}


def format_of(weight: torch.dtype | None, input: torch.dtype = torch.float32) -> Format:
    """Without ``weight``, the first that takes this input. Raises Refused if there is none."""
    for name, row in FORMATS.items():
        if row.input == input and weight in (None, row.weight) and not row.bits:
            return name
    raise Refused("no kernel multiplies these two dtypes")


def format_of_blocks(shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Format:
    """Raises Refused if there is none."""
    for name, row in FORMATS.items():
        if row.bits and len(shape) == 3 and (dtype, shape[2]) == (row.weight, row.block_bytes):
            return name
    raise Refused("its weights are not in blocks of int8 or int4")


def is_finite(weight: torch.Tensor) -> bool:
    return all(map(math.isfinite, weight.aminmax()))


def missing(count: int, dtype: torch.dtype) -> int:
    """How many elements so many lack, to be whole groups of words."""
    return -count % (WORD_GROUP_BYTES // dtype.itemsize)


def load_in_16_bits(rows: torch.Tensor, words: int) -> torch.Tensor:
    """The largest magnitude that inputs of 0 and 1 can give each 16-bit sum over so many words in dots.c."""
    pairs = rows.view(len(rows), rows.shape[1] // (4 * words), words, 2, 2)
    pairs = pairs if pairs.is_floating_point() else pairs.short()
    sizes, signed = (reduce(torch.add, (x[..., 0] + x[..., 1]).unbind(2)) for x in (pairs.abs(), pairs))
    return (sizes + signed.abs()).flatten(1) / 2
