"""A generated loop: statements that are run for each of some rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fxfusion.targets.codegen.ir.expressions import Expression, Op, Variable
from fxfusion.targets.codegen.ir.memory import Buffer
from fxfusion.targets.codegen.ir.sizes import Size, atoms_in, counter, dense_strides, dot, split_off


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


class IfBelow(NamedTuple):
    size: Size
    bound: Size
    below: Sequence[Statement]
    otherwise: Sequence[Statement] | None = None


Statement = Declare | Assign | For | IfBelow


@dataclass
class Loop:
    """Its statements see the row as ``r``, and its index as the ``counters``."""

    extents: list[Size]  # the rows are all indices of this shape
    work: Size = 1  # elements in a row
    statements: list[Statement] = field(default_factory=list)
    operands: dict[Buffer, int] = field(default_factory=dict)  # its pointers, by place
    # How far apart the rows lie in each buffer. None if a row also touches what is not its own.
    pitches: dict[Buffer, Size | None] = field(default_factory=dict)
    calls: dict[Any, None] = field(default_factory=dict)  # the graph's nodes that it computes
    written: Buffer | None = None  # None for an epilogue, which changes a block of a kernel's result
    reads_counters: bool = False
    is_ragged: bool = False  # its last row is shorter

    def __post_init__(self) -> None:
        self.counters = [counter(f"i{place}", extent) for place, extent in enumerate(self.extents)]
        self.rows = math.prod(self.extents)

    def by_row(self, offset: Size) -> tuple[Size, Size]:
        """``(pitch, rest)`` with ``offset = pitch * row + rest``."""
        pitch = split_off(offset, self.counters[-1])[0] if self.counters else 0
        rest = offset - pitch * dot(self.counters, dense_strides(self.extents))
        return (0, offset) if any(each[0] == "i" for each in atoms_in(rest)) else (pitch, rest)
