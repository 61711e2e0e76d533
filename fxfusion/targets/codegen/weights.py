"""Packs weights into the panels that the kernels read, once, and gives the plain ones back when torch needs them."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F

from fxfusion.targets.codegen.compiler import Cpu
from fxfusion.targets.codegen.program import Code
from fxfusion.targets.codegen.rounding import MAX_LOAD, load_in_16_bits
from fxfusion.targets.codegen.scalars import Address, Buffer
from fxfusion.targets.codegen.sizes import Size

_FORMATS = {
    torch.float32: "FLOAT32",
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.int8: "INT8",
}
_WORD_FORMATS = {torch.int8: "INT8_QUADS", torch.bfloat16: "BFLOAT16_PAIRS"}
WORD_GROUP_BYTES = 16  # dots.c takes four words at a time
_SAMPLE = 64
_equal_weights: WeakValueDictionary[Any, torch.Tensor] = WeakValueDictionary()


def panel_width(cpu: Cpu, columns: Size) -> int:
    """As wide as the registers allow, or narrower where that pads less."""
    if type(columns) is not int:
        return cpu.widest
    return math.ceil(columns / math.ceil(columns / cpu.widest) / cpu.lanes) * cpu.lanes


@dataclass
class Panels:
    address: Address
    width: int
    dtype: torch.dtype = torch.float32
    fields: dict[str, Any] = field(default_factory=dict)  # the other ones of its struct in jobs.h

    @property
    def job(self) -> dict[str, Any]:
        return {
            "data": self.address,
            "width": self.width,
            "format": Code(_FORMATS.get(self.dtype)),
        } | self.fields


def pack(matrices: torch.Tensor, width: int, dtype: torch.dtype = torch.float32) -> Panels:
    """From [groups, columns, depth] to [groups, panels, depth, width]."""
    groups, columns, depth = matrices.shape
    whole, panels = columns // width, math.ceil(columns / width)
    packed = matrices.new_empty((groups, panels, depth, width), dtype=dtype)
    packed[:, :whole] = matrices[:, : whole * width].unflatten(1, (whole, width)).mT
    if whole < panels:
        packed[:, whole] = F.pad(matrices[:, whole * width :].mT, (0, panels * width - columns))
    return Panels(held_at(shared(packed.view(torch.int16) if dtype.itemsize == 2 else packed)), width, dtype)


def held_at(data: torch.Tensor) -> Address:
    return Address(Buffer(data.dtype, data=data))


def _unpacked(panels: Panels, columns: int) -> torch.Tensor:
    data: Any = panels.address.buffer.data
    return data.view(panels.dtype).mT.flatten(1, 2)[:, :columns]  # type: ignore[no-any-return]


def _overflows(words: Any) -> torch.Tensor:
    """As in jobs.h, from the panels of int8 weights."""
    loads = load_in_16_bits(words.view(torch.int8).view(-1, 4 * words.shape[-1]), words=1)
    return (loads.amax(1) > MAX_LOAD).byte()


def shared(tensor: torch.Tensor) -> torch.Tensor:
    """An equal tensor that another region holds, if there is one. So the graphs of one model share its weights."""
    bits = tensor.view(-1).view(torch.uint8)
    key = tensor.shape, tensor.dtype, bits[:: len(bits) // (4 * _SAMPLE) | 1].numpy().tobytes()
    other = _equal_weights.setdefault(key, tensor)
    return other if other is tensor or torch.equal(other.view(-1).view(torch.uint8), bits) else tensor


def narrowest_exact(weight: torch.Tensor) -> torch.dtype:
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(part.to(dtype).float(), part) for part in (weight[..., :_SAMPLE, :], weight)):
            return dtype if is_finite(weight) else torch.float32
    return torch.float32


def is_finite(weight: torch.Tensor) -> bool:
    return all(map(math.isfinite, weight.aminmax()))


@dataclass(eq=False)
class Constant:
    """A frozen tensor. Its ``plain`` form is kept only if a loop reads that."""

    plain: torch.Tensor
    is_trial: bool = False  # nothing is packed
    restore: Callable[[], torch.Tensor] | None = None
    packings: dict[Any, Panels] = field(default_factory=dict)

    def packed(
        self, cpu: Cpu, axes: Sequence[int], groups: int = 1, may_narrow: bool = False, is_stack: bool = False
    ) -> Panels:
        """``axes`` orders the tensor as [groups * columns, *depth], or a stack as [groups, columns, depth]."""
        key = tuple(axes), groups, may_narrow, is_stack
        if self.is_trial or key in self.packings:
            return self.packings.get(key) or Panels(Address(Buffer(torch.float32)), cpu.widest)
        ordered = self.plain.permute(*axes)
        shape, columns = ordered.shape, ordered.shape[1] if is_stack else ordered.shape[0] // groups
        matrices = ordered.reshape(groups, columns, -1)
        own = self.plain.dtype
        dtype = narrowest_exact(matrices) if may_narrow else own
        panels = self.packings[key] = pack(matrices, panel_width(cpu, columns), dtype)
        self._restore_from(lambda: _unpacked(panels, columns).to(own).reshape(shape), axes)
        return panels

    def _restore_from(self, ordered: Callable[[], torch.Tensor], axes: Sequence[int]) -> None:
        back = [list(axes).index(axis) for axis in range(len(axes))]
        self.restore = lambda: ordered().permute(back).contiguous()

    def in_words(self, cpu: Cpu, axes: Sequence[int], depth: int) -> Panels:
        """For int8 and bfloat16. ``axes`` orders it as [columns, *taps, depth], and each tap is padded."""
        key = tuple(axes), depth
        if self.is_trial or key in self.packings:
            return self.packings.get(key) or Panels(Address(Buffer(torch.float32)), cpu.widest)
        ordered, dtype = self.plain.permute(*axes), self.plain.dtype
        shape, columns = ordered.shape, len(ordered)
        taps = F.pad(ordered.reshape(columns, -1, depth), (0, -depth % (WORD_GROUP_BYTES // dtype.itemsize)))
        words, padded = taps.contiguous().view(1, columns, -1).view(torch.int32), taps.shape
        panels = self.packings[key] = pack(words, panel_width(cpu, columns), torch.int32)
        panels.fields["format"] = Code(_WORD_FORMATS[dtype])
        if dtype == torch.int8:
            totals = F.pad(taps.sum((1, 2), dtype=torch.int32), (0, -columns % panels.width))
            panels.fields["totals"] = held_at(totals)
            if cpu.int8_dot == 2 and load_in_16_bits(taps.flatten(1), words=4).max() > MAX_LOAD:
                panels.fields["overflows"] = held_at(_overflows(panels.address.buffer.data))
        self._restore_from(
            lambda: (
                _unpacked(panels, columns).contiguous().view(dtype).view(padded)[..., :depth].reshape(shape)
            ),
            axes,
        )
        return panels

    def transformed(self, cpu: Cpu, key: Any, transform: Callable[[torch.Tensor], torch.Tensor]) -> Panels:
        """For matrices from which the tensor cannot be got back exactly."""
        if self.is_trial or key in self.packings:
            return self.packings.get(key) or Panels(Address(Buffer(torch.float32)), cpu.widest)
        matrices = transform(self.plain)
        return self.packings.setdefault(key, pack(matrices, panel_width(cpu, matrices.shape[1])))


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

    def __call__(self) -> list[torch.Tensor]:
        return [each() if callable(each) else each for each in self._sources]
