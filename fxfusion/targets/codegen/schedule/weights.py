"""Packs weights into the panels that the kernels read, once, and gives the plain ones back when torch needs them."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F

from fxfusion.runtime.addresses import PLAIN
from fxfusion.targets.codegen.formats import (
    FORMATS,
    MAX_LOAD,
    SCALE_BYTES,
    format_of,
    format_of_blocks,
    load_in_16_bits,
    missing,
)
from fxfusion.targets.codegen.ir.expressions import in_loops
from fxfusion.targets.codegen.ir.jobs import Cpu, Format, Panels
from fxfusion.targets.codegen.ir.memory import held_at
from fxfusion.targets.codegen.ir.sizes import Size

_SAMPLE = 64
# The units in which a panel of groups interleaves its columns' scales, and their weights.
_UNITS = (torch.int16, torch.int32)
_equal_weights: WeakValueDictionary[Any, torch.Tensor] = WeakValueDictionary()


def panel_width(cpu: Cpu, columns: Size) -> int:
    """As wide as the registers allow, or narrower where that pads less."""
    if type(columns) is not int:
        return cpu.widest
    return math.ceil(columns / math.ceil(columns / cpu.widest) / cpu.lanes) * cpu.lanes


def pack(matrices: torch.Tensor, width: int, format: Format = Format.FLOAT32) -> Panels:
    """From [groups, columns, depth] to [groups, panels, depth, width]."""
    (groups, columns, depth), dtype = matrices.shape, FORMATS[format].stored
    whole, panels = columns // width, math.ceil(columns / width)
    packed = matrices.new_empty((groups, panels, depth, width), dtype=dtype)
    packed[:, :whole] = matrices[:, : whole * width].unflatten(1, (whole, width)).mT
    if whole < panels:
        packed[:, whole] = F.pad(matrices[:, whole * width :].mT, (0, panels * width - columns))
    return Panels(held_at(shared(packed.view(FORMATS[format].weight))), width, format)


def _data_of(panels: Panels) -> torch.Tensor:
    assert panels.data and panels.data.buffer.data is not None
    return panels.data.buffer.data.view(FORMATS[panels.format].stored)


def _unpacked(panels: Panels, columns: int) -> torch.Tensor:
    return _data_of(panels).mT.flatten(1, 2)[:, :columns]


def _blocks_of(packed: torch.Tensor, width: int) -> torch.Tensor:
    parts = zip(packed.tensor_split([SCALE_BYTES * width], -1), _UNITS)
    by_column = (part.unflatten(2, (-1, width, unit.itemsize)).movedim(3, 1) for part, unit in parts)
    return torch.cat([part.flatten(3) for part in by_column], -1).flatten(0, 1)


def _overflows(words: torch.Tensor) -> torch.Tensor:
    """As in jobs.h, from the panels of int8 weights."""
    loads = load_in_16_bits(words.view(torch.int8).view(-1, 4 * words.shape[-1]), words=1)
    return (loads.amax(1) > MAX_LOAD).byte()


def shared(tensor: torch.Tensor) -> torch.Tensor:
    """An equal tensor that another region holds, if there is one. So the graphs of one model share its weights."""
    bits = tensor.view(-1).view(torch.uint8)
    key = tensor.shape, tensor.dtype, bits[:: len(bits) // (4 * _SAMPLE) | 1].numpy().tobytes()
    other = _equal_weights.setdefault(key, tensor)
    return other if other is tensor or torch.equal(other.view(-1).view(torch.uint8), bits) else tensor


def narrowest_exact(weight: torch.Tensor) -> Format:
    # The copy of a part stays in the cache, and the first part mostly decides.
    parts = weight.split(2 * _SAMPLE, -2)
    for name, row in FORMATS.items():
        if (
            row.is_exact
            and row.weight != weight.dtype
            and all(torch.equal(part.to(row.weight).float(), part) for part in parts)
        ):
            return name
    return Format.FLOAT32


def likely_format(cpu: Cpu, weights: Iterable[torch.Tensor]) -> Format:
    """In which products will read the largest matrix among these. It is a guess from its first rows."""
    plain = (x for x in weights if type(x) in PLAIN and x.is_cpu and x.layout is torch.strided)
    matrices = (x for x in plain if x.ndim == 2 and in_loops(x.dtype) == torch.float32)
    if (largest := max(matrices, key=torch.Tensor.numel, default=None)) is None:
        return Format.FLOAT32
    if largest.dtype == torch.float32:
        return narrowest_exact(largest.detach()[:_SAMPLE])
    in_pairs = largest.dtype == torch.bfloat16 and cpu.bfloat16_dot == 2
    return format_of(largest.dtype, largest.dtype if in_pairs else torch.float32)


@dataclass(eq=False)
class Constant:
    """A frozen tensor. Its ``plain`` form is kept only if a loop reads that."""

    plain: torch.Tensor
    restore: Callable[[], torch.Tensor] | None = None
    packings: dict[Any, Panels] = field(default_factory=dict)

    def packed(
        self, cpu: Cpu, axes: Sequence[int], groups: int = 1, may_narrow: bool = False, is_stack: bool = False
    ) -> Panels:
        """``axes`` orders the tensor as [groups * columns, *depth], or a stack as [groups, columns, depth]."""
        key = tuple(axes), groups, may_narrow, is_stack
        if key in self.packings:
            return self.packings[key]
        ordered = self.plain.permute(*axes)
        shape, columns = ordered.shape, ordered.shape[1] if is_stack else ordered.shape[0] // groups
        matrices = ordered.reshape(groups, columns, -1)
        own = self.plain.dtype
        if own == torch.float32 and may_narrow:
            format = narrowest_exact(matrices)
        else:
            format = format_of(own if may_narrow else in_loops(own))
        panels = self.packings[key] = pack(matrices, panel_width(cpu, columns), format)
        self._restore_from(lambda: _unpacked(panels, columns).to(own).reshape(shape), axes)
        return panels

    def _restore_from(self, ordered: Callable[[], torch.Tensor], axes: Sequence[int]) -> None:
        back = [list(axes).index(axis) for axis in range(len(axes))]
        self.restore = lambda: ordered().permute(back).contiguous()

    def in_words(self, cpu: Cpu, axes: Sequence[int], depth: int, input: torch.dtype) -> Panels:
        """For int8 and bfloat16. ``axes`` orders it as [columns, *taps, depth], and each tap is padded."""
        key = tuple(axes), depth
        if key in self.packings:
            return self.packings[key]
        ordered, dtype = self.plain.permute(*axes), self.plain.dtype
        shape, columns = ordered.shape, len(ordered)
        taps = ordered.reshape(columns, -1, depth)
        # A view of a larger tensor may start in the middle of a word, and padding copies it.
        if missing(depth, dtype) or missing(int(taps.storage_offset()), dtype):
            taps = F.pad(taps, (0, missing(depth, dtype)))
        words, padded = taps.contiguous().view(1, columns, -1).view(torch.int32), taps.shape
        panels = self.packings[key] = pack(words, panel_width(cpu, columns), format_of(dtype, input))
        if dtype == torch.int8:
            totals = F.pad(taps.sum((1, 2), dtype=torch.int32), (0, -columns % panels.width))
            panels.totals = held_at(totals)
            if cpu.int8_dot == 2 and load_in_16_bits(taps.flatten(1), words=4).max() > MAX_LOAD:
                panels.overflows = held_at(_overflows(_data_of(panels)))
        self._restore_from(
            lambda: (
                _unpacked(panels, columns).contiguous().view(dtype).view(padded)[..., :depth].reshape(shape)
            ),
            axes,
        )
        return panels

    def in_groups(self, cpu: Cpu) -> Panels:
        """From blocks, to the panels of groups.c."""
        if "groups" in self.packings:
            return self.packings["groups"]
        (columns, groups, size), width = self.plain.shape, panel_width(cpu, len(self.plain))
        blocks = F.pad(self.plain, (0, 0, 0, 0, 0, -columns % width)).view(-1, width, groups, size)
        parts = zip(blocks.split([SCALE_BYTES, size - SCALE_BYTES], -1), _UNITS)
        by_unit = (part.contiguous().view(unit).movedim(1, -1).flatten(2) for part, unit in parts)
        packed = shared(torch.cat([part.contiguous().view(torch.uint8) for part in by_unit], -1))
        self.restore = lambda: _blocks_of(packed, width)[:columns]
        return self.packings.setdefault(
            "groups", Panels(held_at(packed), width, format_of_blocks(self.plain.shape))
        )

    def transformed(
        self, cpu: Cpu, key: Any, transform: Callable[[torch.Tensor], torch.Tensor], width: int = 0
    ) -> Panels:
        """For matrices from which the tensor cannot be got back exactly."""
        if key in self.packings:
            return self.packings[key]
        matrices = transform(self.plain.float())
        return self.packings.setdefault(key, pack(matrices, width or panel_width(cpu, matrices.shape[1])))


class PlainWeights:
    """Gives a region's constants as the model had them. What its kernels hold in no exact form waits on disk."""

    def __init__(self, constants: Sequence[Constant], in_use: set[int]) -> None:
        self._sources: list[Any] = [
            each.plain if id(each.plain) in in_use else each.restore for each in constants
        ]
        if spilled := {
            place: each.plain for place, each in enumerate(constants) if self._sources[place] is None
        }:
            # The mapping outlives the name. Without room on disk, they stay in memory.
            with suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile() as file:
                torch.save(spilled, file.name)
                spilled = torch.load(file.name, weights_only=True, mmap=True)
            self._sources = [spilled.get(place, each) for place, each in enumerate(self._sources)]

    @property
    def held(self) -> list[torch.Tensor]:
        return [each for each in self._sources if not callable(each)]

    def __call__(self) -> list[torch.Tensor]:
        return [each() if callable(each) else each for each in self._sources]
