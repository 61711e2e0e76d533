"""Expressions of single numbers.

A formula, such as ``A * Op.TANH(B)``, is an expression of the operands A, B, C and so on. A loop puts its own values
in their place.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fxfusion.support.torch_internals import untraced
from fxfusion.targets.codegen.ir.memory import Address
from fxfusion.targets.codegen.ir.sizes import Size

SLOW = 12  # the cost of a division, a root or an exponential, in simple operations


class Op(enum.Enum):
    """Calling one gives an expression."""

    (
        ADD, SUBTRACT, MULTIPLY, NEGATE, MULTIPLY_ADD, SELECT, MAGNITUDE,
        AND, OR, XOR, NOT, INVERT, EQUAL, UNEQUAL, BELOW, NOT_ABOVE, ABOVE, NOT_BELOW,
        AT_LEAST, AT_MOST, MAXIMUM, MINIMUM,  # of floats. The first two keep only their first operand's NaN.
        MOST, LEAST, FLOOR_DIVIDE,  # of whole numbers
        TO_FLOAT, TO_INT, TRUNCATED, NEAREST_BFLOAT16, NEAREST_FLOAT16, FROM_BFLOAT16, ROUNDED_WITHIN,
        SQUARE_BEYOND,
        CHECKED_INDEX, FINITE_ONLY, NOTE_CLIPPING,  # these can leave the call to torch
        DIVIDE,  # from here on, each is slow
        SQRT, WIDE_SQRT, POWER, EXP, EXPM1, LOG, LOG1P, LOG2, SIN, COS, TANH, ERF, SOFTPLUS, GATED, GELU, TANH_GELU,
        MISH, ROUND, FLOOR, CEIL, TRUNC,
    ) = range(58)  # fmt: skip

    def __call__(self, *operands: Expression | float) -> Apply:
        return Apply(self, tuple(map(_as_expression, operands)))

    @property
    def is_slow(self) -> bool:
        return self.value >= Op.DIVIDE.value


ROUNDINGS = {torch.bfloat16: Op.NEAREST_BFLOAT16, torch.float16: Op.NEAREST_FLOAT16}


def in_loops(dtype: torch.dtype) -> torch.dtype:
    """Only memory has 16-bit numbers. A load widens one, and a store is given one that fits exactly."""
    return torch.float32 if dtype in ROUNDINGS else dtype


def _operator(op: Op, is_reflected: bool = False) -> Any:
    return (lambda self, other: op(other, self)) if is_reflected else lambda *operands: op(*operands)


class Expression:
    """``==`` compares two expressions. The op is ``Op.EQUAL``."""

    __slots__ = ()
    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, True)
    __mul__, __rmul__ = _operator(Op.MULTIPLY), _operator(Op.MULTIPLY, True)
    __truediv__, __rtruediv__ = _operator(Op.DIVIDE), _operator(Op.DIVIDE, True)
    __neg__, __invert__ = _operator(Op.NEGATE), _operator(Op.INVERT)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lt__, __le__ = _operator(Op.BELOW), _operator(Op.NOT_ABOVE)
    __gt__, __ge__ = _operator(Op.ABOVE), _operator(Op.NOT_BELOW)


@dataclass(frozen=True, slots=True)
class Apply(Expression):
    op: Op
    operands: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Operand(Expression):
    place: int


A, B, C, D, E = map(Operand, range(5))


@dataclass(frozen=True, slots=True)
class Whole(Expression):
    """A small number in a formula, which takes the type of what it meets."""

    value: int


@dataclass(frozen=True, slots=True)
class Literal(Expression):
    value: Any = field(compare=False)
    dtype: torch.dtype
    exact: str  # tells 0.0 from -0.0, and lets a NaN equal itself
    is_inner = False


@dataclass(frozen=True, slots=True)
class OfSize(Expression):
    """A size or an index, as a number."""

    size: Size
    is_inner: bool = False
    dtype = torch.int64


@dataclass(frozen=True, slots=True)
class Element(Expression):
    """What lies at ``offset`` from one of a loop's pointers."""

    pointer: int
    offset: Size
    address: Address = field(compare=False)


@dataclass(frozen=True, slots=True)
class OwnElement(Expression):
    """In an epilogue: the kernel's own result, in this row and ``shift`` columns on."""

    shift: Size = 0
    dtype = torch.float32
    is_inner = True


@dataclass(frozen=True, slots=True, eq=False)
class Variable(Expression):
    name: str
    dtype: torch.dtype
    definition: Expression
    is_inner: bool = False  # it changes within the innermost loop


Scalar = Variable | Literal | OfSize | OwnElement  # what costs nothing to read again


def literal(number: Any, dtype: torch.dtype) -> Literal:
    if dtype in ROUNDINGS:
        with untraced():
            number, dtype = torch.tensor(float(number), device="cpu").to(dtype).item(), torch.float32
    if not dtype.is_floating_point:
        value: Any = int(bool(number) if dtype == torch.bool else number)
    else:
        with np.errstate(over="ignore"):
            value = float(np.float32(number) if dtype == torch.float32 else number)
    return Literal(value, dtype, repr(value))


def _as_expression(item: Expression | float) -> Expression:
    if isinstance(item, Expression):
        return item
    return Whole(item) if isinstance(item, int) else literal(item, torch.float32)


def substituted(formula: Expression, operands: Sequence[Expression]) -> Expression:
    if isinstance(formula, Apply):
        return Apply(formula.op, tuple([substituted(each, operands) for each in formula.operands]))
    return operands[formula.place] if isinstance(formula, Operand) else formula


def cost_of(formula: Expression) -> int:
    """That of its slowest op, which hides the others."""
    if not isinstance(formula, Apply):
        return 1
    return SLOW if formula.op.is_slow else max(map(cost_of, formula.operands))


def opened(x: Expression) -> Expression:
    return x.definition if isinstance(x, Variable) else x
