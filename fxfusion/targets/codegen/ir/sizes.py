"""Sizes and indices, as polynomials with whole coefficients. Their text is C.

A remainder is written as ``i - n * floor_div(i, n)``. So where a reshape takes an index apart and the strides put it
together again, the quotient cancels by plain arithmetic.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy

from fxfusion.errors import Refused
from fxfusion.targets.codegen.ir.memo import Identified, remembered, remembered_operator


class Atom(str):
    """A dynamic size, a loop's counter, or a function of these. It is named by its own text."""

    example: int = 0
    low: Size | None = 0
    high: Size | None = None
    is_index = False  # it changes within a loop nest
    is_inner = False  # it changes within the innermost loop
    outermost: float = math.inf  # the place of the first of a loop's row counters on which it depends
    divisor: Size | None = None  # if it is the innermost counter divided by this


class Polynomial(Identified):
    __slots__ = ("terms", "text")

    def __init__(self, terms: dict[tuple[Atom, ...], int]) -> None:
        super().__init__()
        self.terms = terms
        products = (
            [*([str(n)] if n != 1 or not atoms else []), *atoms] for atoms, n in sorted(terms.items())
        )
        self.text = f"({' + '.join('*'.join(factors) for factors in products)})"

    @remembered_operator
    def __add__(self, other: Size) -> Size:
        total = dict(self.terms)
        for atoms, n in terms_of(other).items():
            total[atoms] = total.get(atoms, 0) + n
        return from_terms(total)

    @remembered_operator
    def __mul__(self, other: Size) -> Size:
        total: dict[tuple[Atom, ...], int] = {}
        for atoms, n in self.terms.items():
            for others, m in terms_of(other).items():
                key = tuple(sorted(atoms + others))
                total[key] = total.get(key, 0) + n * m
        return from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    @remembered_operator
    def __sub__(self, other: Size) -> Size:
        return self + -other

    @remembered_operator
    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_div(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_div(other, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


Size = Any  # an int or a Polynomial
Index = Sequence[Size]


def terms_of(size: Size) -> dict[tuple[Atom, ...], int]:
    return size.terms if isinstance(size, Polynomial) else {(): size}


def from_terms(terms: Mapping[tuple[Atom, ...], int]) -> Size:
    kept = {atoms: n for atoms, n in terms.items() if n}
    return Polynomial(kept) if any(kept) else kept.get((), 0)


@remembered
def atom(text: str, **facts: Any) -> Size:
    made = Atom(text)
    vars(made).update(facts)
    return Polynomial({(made,): 1})


@remembered
def counter(text: str, extent: Size, low: Size = 0, is_inner: bool = False, **facts: Any) -> Size:
    return atom(text, low=low, high=extent - 1, is_index=True, is_inner=is_inner, **facts)


def symbol(place: int, value: int) -> Size:
    return atom(f"s[{place}]", example=value, low=1)


def atoms_in(size: Size) -> Iterator[Atom]:
    return (each for atoms in terms_of(size) for each in atoms)


def outermost(*sizes: Size) -> float:
    return min((each.outermost for size in sizes for each in atoms_in(size)), default=math.inf)


@remembered
def common_factor(a: Size, b: Size) -> Size:
    """One that divides both, whatever the dynamic sizes are."""
    if a == b:
        return a
    terms = [*terms_of(a).items(), *terms_of(b).items()]
    shared = reduce(Counter.__and__, (Counter(atoms) for atoms, _ in terms))
    return from_terms({tuple(sorted(shared.elements())): math.gcd(*(n for _, n in terms))})


def example(size: Size) -> int:
    """What a size is for the example inputs, which is all that a bet on speed can go by."""
    if type(size) is int:
        return size
    return sum(n * math.prod(each.example for each in atoms) for atoms, n in terms_of(size).items())


@remembered
def split_off(size: Size, variable: Size) -> tuple[Size, Size]:
    """``(a, b)`` with ``size = a * variable + b``, for a variable that is a single term."""
    ((wanted, unit),) = terms_of(variable).items()
    factor, rest = {}, {}
    for atoms, n in terms_of(size).items():
        if n % unit == 0 and all(atoms.count(each) >= wanted.count(each) for each in wanted):
            factor[tuple(sorted((Counter(atoms) - Counter(wanted)).elements()))] = n // unit
        else:
            rest[atoms] = n
    return from_terms(factor), from_terms(rest)


@remembered
def extreme(size: Size, highest: bool) -> Size | None:
    """The highest or lowest value over all counters, in terms of the dynamic sizes. None if it is not known."""
    total = 0
    for atoms, n in terms_of(size).items():
        if any(each.low is None for each in atoms) or sum(each.is_index for each in atoms) > 1:
            return None
        factors: list[Size] = [
            (each.high if highest == (n > 0) else each.low) if each.is_index else Polynomial({(each,): 1})
            for each in atoms
        ]
        if None in factors:
            return None
        total += n * math.prod(factors)
    return total


@remembered
def never_negative(size: Size) -> bool:
    if (lowest := extreme(size, highest=False)) is None:
        return False
    terms = terms_of(lowest).items()
    if any(atoms and (n < 0 or any(each.low is None for each in atoms)) for atoms, n in terms):
        return False
    return sum(n * math.prod(each.low for each in atoms) for atoms, n in terms) >= 0  # type: ignore[misc]


@remembered
def _floor_div(size: Size, divisor: Size) -> Size:
    whole, rest = split_off(size, divisor) if len(terms_of(divisor)) == 1 else (0, size)
    if rest == divisor:
        return whole + 1
    if type(divisor) is int:
        carried = terms_of(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    is_positive = never_negative(rest)
    if rest == 0 or (is_positive and never_negative(divisor - 1 - rest)):
        return whole
    is_index, top = any(each.is_index for each in atoms_in(rest)), extreme(rest, highest=True)
    return whole + atom(
        f"floor_div({rest}, {divisor})",
        example=example(rest) // max(1, example(divisor)),
        low=0 if is_positive else None,
        high=top // divisor if is_index and top is not None else None,
        is_index=is_index,
        is_inner=any(each.is_inner for each in atoms_in(rest)),
        outermost=outermost(rest),
        divisor=divisor if str(rest) == "(j)" else None,
    )


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


@remembered
def least(a: Size, b: Size) -> Size:
    if never_negative(b - a) or never_negative(a - b):
        return a if never_negative(b - a) else b
    parts = [*atoms_in(a), *atoms_in(b)]
    return atom(
        f"least({a}, {b})",
        example=min(example(a), example(b)),
        low=0 if never_negative(a) and never_negative(b) else None,
        is_index=any(each.is_index for each in parts),
        is_inner=any(each.is_inner for each in parts),
        outermost=outermost(a, b),
    )


def most(a: Size, b: Size) -> Size:
    return a + b - least(a, b)


def equal_sizes(shape: Index, other: Index) -> list[Size]:
    """Positive only where the two agree. Equal sizes may be spelt differently, and may differ where a size is 1."""
    return [gap for a, b in zip(shape, other) if a != b for gap in (a - b + 1, b - a + 1)]


@remembered
def dense_strides(shape: Index, order: Sequence[int] | None = None) -> list[Size]:
    """``order`` lists the axes from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return strides


@remembered
def dot(index: Index, strides: Index) -> Size:
    return sum(i * stride for i, stride in zip(index, strides))


@remembered
def unravel(flat: Size, shape: Index) -> list[Size]:
    quotients = [flat // stride for stride in dense_strides(shape)]
    return [q - (quotients[axis - 1] * shape[axis] if axis else 0) for axis, q in enumerate(quotients)]


_OPERATIONS = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Min": lambda *sizes: reduce(least, sizes),
    "Max": lambda *sizes: reduce(most, sizes),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: a // b),
    **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a - a // b * b),
}


def from_sympy(expression: Any, symbols: Mapping[sympy.Symbol, Size]) -> Size:
    if isinstance(expression, (int, sympy.Integer)):
        return int(expression)
    if expression in symbols:
        return symbols[expression]
    kind, parts = type(expression).__name__, expression.args
    if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
        return math.prod([from_sympy(parts[0], symbols)] * int(parts[1]))
    if kind in _OPERATIONS:
        operands = [from_sympy(part, symbols) for part in parts]
        if not kind.endswith(("Div", "Mod")) or never_negative(operands[1] - 1):
            return _OPERATIONS[kind](*operands)
    raise Refused(f"a dynamic size goes through {kind}, which generated code does not compute")
