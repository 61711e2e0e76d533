"""The body of a generated loop: statements that each compute one number, and each number once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from fxfusion.targets.codegen.ir.expressions import (
    ROUNDINGS,
    A,
    Element,
    Expression,
    OfSize,
    Op,
    Scalar,
    Variable,
    in_loops,
    literal,
    substituted,
)
from fxfusion.targets.codegen.ir.loops import Declare, Statement
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Polynomial, Size, atom, atoms_in, never_negative, split_off


class Undecided(Exception):
    """The body depends on whether ``size < 0``, and must be written once for each answer."""

    def __init__(self, size: Size) -> None:
        self.size = size


class Divided(Exception):
    """The body divides the innermost counter, which two nested loops would not have to."""

    def __init__(self, divisor: Size) -> None:
        self.divisor = divisor


@dataclass
class Body:
    operands: dict[Buffer, int] = field(default_factory=dict)  # the loop's pointers, by place
    assumed: dict[Size, bool] = field(default_factory=dict)
    divisible: Size | None = None  # the innermost extent, if that loop may be made two
    outer: list[Statement] = field(default_factory=list)
    inner: list[Statement] = field(default_factory=list)
    accesses: list[Address] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)
    calls: dict[Any, None] = field(default_factory=dict)  # the graph's nodes that it computes
    reads_counters: bool = False

    def let(self, dtype: torch.dtype, formula: Expression, *operands: Scalar) -> Variable:
        return self._named(substituted(formula, operands), dtype, any(each.is_inner for each in operands))

    def _named(self, definition: Expression, dtype: torch.dtype, is_inner: bool) -> Variable:
        if (variable := self.known.get(key := (definition, dtype))) is None:
            variable = self.known[key] = Variable(
                f"v{len(self.outer) + len(self.inner)}", dtype, definition, is_inner
            )
            (self.inner if is_inner else self.outer).append(Declare(variable))
        return variable

    def element(self, address: Address) -> Element:
        self._divide(address.offset)
        self.accesses.append(address)
        return Element(
            self.operands.setdefault(address.buffer, len(self.operands)), self.spell(address.offset), address
        )

    def spell(self, offset: Size) -> Size:
        return offset

    def load(self, address: Address) -> Variable:
        is_inner = any(each.is_inner for each in atoms_in(address.offset))
        return self._named(self.element(address), in_loops(address.buffer.dtype), is_inner)

    def number(self, size: Any, dtype: torch.dtype) -> Scalar:
        """A Python number, a size or an index."""
        if not isinstance(size, Polynomial):
            return literal(size, dtype)
        self.reads_counters = True
        return self.cast(OfSize(size, any(each.is_inner for each in atoms_in(size))), dtype)

    def cast(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        if dtype in ROUNDINGS:
            return self.let(torch.float32, ROUNDINGS[dtype](A), self.cast(x, torch.float32))
        return x if x.dtype == dtype else self.let(dtype, Op.UNEQUAL(A, 0) if dtype == torch.bool else A, x)

    def as_index(self, x: Scalar, extent: Size) -> Size:
        """A loaded number that is known to lie in ``range(extent)``."""
        assert isinstance(x, Variable)
        return atom(x.name, high=extent - 1, is_index=True, is_inner=x.is_inner, outermost=0)

    def is_below(self, a: Size, b: Size) -> bool:
        if never_negative(b - a - 1) or never_negative(a - b):
            return not never_negative(a - b)
        self._divide(a - b)
        if a - b not in self.assumed:
            raise Undecided(a - b)
        return self.assumed[a - b]

    def _divide(self, size: Size) -> None:
        for each in atoms_in(size) if self.divisible is not None else ():
            is_factor = type(each.divisor) is int and split_off(self.divisible, each.divisor)[1] == 0
            if is_factor and each.divisor != self.divisible:
                raise Divided(each.divisor)
