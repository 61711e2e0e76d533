"""The steps of a region. All threads finish one before any starts the next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from fxfusion.targets.codegen.ir.jobs import (
    Job,
    Panels,
    Planar,
    Pooling,
    Product,
    Result,
    Sliding,
    Transposition,
    Winograd,
)
from fxfusion.targets.codegen.ir.loops import Loop
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Size


@dataclass(eq=False)
class Kernel:
    """A step that one of the kernels in C carries out."""

    job: Job
    flops: Size
    calls: dict[Any, None] = field(default_factory=dict)  # the graph's nodes that it computes

    @property
    def name(self) -> str:
        return type(self.job).__name__.lower()

    @property
    def result(self) -> Result | None:
        job = self.job.conv if isinstance(self.job, Winograd) else self.job
        return job.result if isinstance(job, (Product, Sliding)) else None

    @property
    def weights(self) -> list[Panels]:
        return [part for part in _parts_of(self.job) if isinstance(part, Panels)]

    @property
    def buffers(self) -> list[Buffer]:
        parts = (part for part in _parts_of(self.job) if isinstance(part, (Address, Loop)))
        return [
            each for part in parts for each in (part.operands if isinstance(part, Loop) else [part.buffer])
        ]


@dataclass(eq=False)
class RowKernel:
    """A kernel in C that takes some rows at a time, as a loop does. The fields are those of a Loop."""

    job: Planar | Pooling | Transposition
    rows: Size
    work: Size
    written: Buffer
    grains: dict[Buffer, Size]
    flops: Size = 0
    least_rows: int = 1  # that are worth a call
    calls: dict[Any, None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return type(self.job).__name__.lower()

    @property
    def operands(self) -> list[Buffer]:
        return [part.buffer for part in _parts_of(self.job) if isinstance(part, Address)]

    def grain(self, buffer: Buffer) -> Size:
        # A bias may lie in the input's buffer.
        return self.grains.get(buffer, 1) if self.operands.count(buffer) == 1 else 1


Member = Loop | RowKernel


@dataclass(eq=False)
class Loops:
    """A thread runs these in turn on a few of the ``tasks``, each of which is an equal share of every loop's rows."""

    loops: list[Member]
    tasks: Size

    @property
    def kernels(self) -> list[RowKernel]:
        return [each for each in self.loops if isinstance(each, RowKernel)]

    @property
    def name(self) -> str:
        return self.kernels[0].name if self.kernels else "loop"

    @property
    def flops(self) -> Size:
        return sum(each.flops for each in self.kernels)

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.operands]

    @property
    def calls(self) -> dict[Any, None]:
        return {call: None for loop in self.loops for call in loop.calls}


Step = Kernel | Loops


def _parts_of(part: Any) -> Iterator[Any]:
    yield part
    if isinstance(part, list) or (is_dataclass(part) and type(part).__module__ == Product.__module__):
        for each in part if isinstance(part, list) else vars(part).values():
            yield from () if each is None or type(each) is int else _parts_of(each)
