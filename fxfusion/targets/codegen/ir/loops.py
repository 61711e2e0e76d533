"""A generated loop: statements that are run for each of some rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fxfusion.targets.codegen.ir.expressions import Expression, Op, Variable
from fxfusion.targets.codegen.ir.memory import Buffer
from fxfusion.targets.codegen.ir.sizes import (
    Size,
    atoms_in,
    counter,
    dense_strides,
    dot,
    outermost,
    split_off,
)


class Declare(NamedTuple):
    variable: Variable
    is_constant: bool = True


class Assign(NamedTuple):
    target: Expression
    value: Expression


class For(NamedTuple):
    counter: str
    start: Size
    stop: Size
    body: Sequence[Statement]
    # The variables that its turns add up, each with its op. None if the turns must be taken one by one.
    totals: Sequence[tuple[Op, Variable]] | None = None
    lanes: int = (
        0  # if given, turns are taken so many at a time, and the last lot repeats some of the one before
    )


class IfBelow(NamedTuple):
    size: Size
    bound: Size
    below: Sequence[Statement]
    otherwise: Sequence[Statement] | None = None


Statement = Declare | Assign | For | IfBelow


@dataclass(eq=False)
class Loop:
    """Its statements see the row as ``r``, and its index as the ``counters``."""

    extents: list[Size]  # the rows are all indices of this shape
    work: Size = 1  # elements in a row
    statements: list[Statement] = field(default_factory=list)
    operands: dict[Buffer, int] = field(default_factory=dict)  # its pointers, by place
    # The offsets that it touches, each with how many outer counters have no say in whether it does.
    accesses: dict[Buffer, dict[tuple[Size, float], None]] = field(default_factory=dict)
    calls: dict[Any, None] = field(default_factory=dict)  # the graph's nodes that it computes
    written: Buffer | None = None  # None for an epilogue, which changes a block of a kernel's result
    # Where its offsets in ``written`` count from. Loops that differ only in this share their code.
    start: Size = 0
    reads_counters: bool = False
    is_ragged: bool = False  # its last row is shorter

    def __post_init__(self) -> None:
        self.counters = [
            counter(f"i{place}", extent, outermost=place) for place, extent in enumerate(self.extents)
        ]
        self.rows = math.prod(self.extents)

    def grain(self, buffer: Buffer) -> Size:
        """Cut the rows and the buffer into so many equal shares, and each share of rows touches only its own."""
        for count in range(len(self.extents) - self.is_ragged, 0, -1):
            shares = math.prod(self.extents[:count])
            share = dot(self.counters, dense_strides(self.extents[:count]))
            # Every share touches the same offsets from its start, and those of the first and the last are in bounds.
            if all(
                (pitch := split_off(offset, self.counters[count - 1])[0]) * shares == buffer.size
                and count <= min(free, outermost(offset - pitch * share))
                for offset, free in self.accesses.get(buffer, ())
            ):
                return shares
        return 1

    def by_row(self, offset: Size) -> tuple[Size, Size]:
        """``(pitch, rest)`` with ``offset = pitch * row + rest``."""
        pitch = split_off(offset, self.counters[-1])[0] if self.counters else 0
        rest = offset - pitch * dot(self.counters, dense_strides(self.extents))
        return (0, offset) if any(each[0] == "i" for each in atoms_in(rest)) else (pitch, rest)
