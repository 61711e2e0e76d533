"""The body of a generated loop: C statements that each compute one number."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fxfusion.targets.codegen.sizes import Polynomial, Size, atom, atoms_in, never_negative, split_off

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "uint16_t",  # the bits of a weight
    torch.bfloat16: "uint16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}


@dataclass(eq=False)
class Buffer:
    """Memory that a region reads or writes. If it is none of the call's tensors and no constant, it is workspace."""

    dtype: torch.dtype
    size: Size = 0
    place: int | None = None  # among the inputs and outputs
    data: torch.Tensor | None = None


class Address(NamedTuple):
    buffer: Buffer
    offset: Size = 0


class Scalar(NamedTuple):
    text: str
    dtype: torch.dtype
    is_inner: bool = False  # it changes within the innermost loop
    formula: str = ""  # "load" for a load, "literal" for a literal
    operands: tuple[Any, ...] = ()


class Undecided(Exception):
    """The body depends on whether ``size < 0``, and must be written once for each answer."""

    def __init__(self, size: Size) -> None:
        self.size = size


class Divided(Exception):
    """The body divides the innermost counter, which two nested loops would not have to."""

    def __init__(self, divisor: Size) -> None:
        self.divisor = divisor


def literal(number: Any, dtype: torch.dtype) -> Scalar:
    if not dtype.is_floating_point or dtype == torch.bfloat16:  # of which only 0 is asked for
        whole = int(bool(number) if dtype == torch.bool else number)
        return Scalar(f"(({C_TYPES[dtype]}){whole % 2**64}ull)", dtype, False, "literal", (whole,))
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number) if dtype == torch.float32 else number)
    text = rounded.hex().replace("inf", "INF").replace("nan", "(INF - INF)")
    suffix = "f" * (dtype == torch.float32 and math.isfinite(rounded))
    return Scalar(f"({text}{suffix})", dtype, False, "literal", (rounded,))


@dataclass
class Body:
    operands: dict[Buffer, int] = field(default_factory=dict)  # the loop's pointers, by place
    assumed: dict[Size, bool] = field(default_factory=dict)
    divisible: Size | None = None  # the innermost extent, if that loop may be made two
    outer: list[str] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)
    accesses: list[Address] = field(default_factory=list)
    known: dict[Any, Scalar] = field(default_factory=dict)
    calls: dict[Any, None] = field(default_factory=dict)  # the graph's nodes that it computes
    reads_counters: bool = False

    def let(self, dtype: torch.dtype, formula: str, *operands: Scalar) -> Scalar:
        text = formula.format(*(each.text for each in operands))
        return self._named(Scalar(text, dtype, any(each.is_inner for each in operands), formula, operands))

    def _named(self, scalar: Scalar) -> Scalar:
        key = scalar.text, scalar.dtype
        if key not in self.known:
            name = f"v{len(self.outer) + len(self.inner)}"
            lines = self.inner if scalar.is_inner else self.outer
            lines.append(f"const {C_TYPES[scalar.dtype]} {name} = {scalar.text};")
            self.known[key] = scalar._replace(text=name)
        return self.known[key]

    def element(self, address: Address) -> str:
        self._divide(address.offset)
        self.accesses.append(address)
        return (
            f"p{self.operands.setdefault(address.buffer, len(self.operands))}[{self.spell(address.offset)}]"
        )

    def spell(self, offset: Size) -> str:
        return str(offset)

    def load(self, address: Address) -> Scalar:
        is_inner = any(each.is_inner for each in atoms_in(address.offset))
        return self._named(Scalar(self.element(address), address.buffer.dtype, is_inner, "load", (address,)))

    def number(self, size: Any, dtype: torch.dtype) -> Scalar:
        """A Python number, a size or an index."""
        if not isinstance(size, Polynomial):
            return literal(size, dtype)
        self.reads_counters = True
        return self.cast(Scalar(str(size), torch.int64, any(each.is_inner for each in atoms_in(size))), dtype)

    def cast(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        return x if x.dtype == dtype else self.let(dtype, "{} != 0" if dtype == torch.bool else "{}", x)

    def as_index(self, x: Scalar, extent: Size) -> Size:
        """A number that is known to lie in ``range(extent)``."""
        return atom(x.text, high=extent - 1, is_index=True, is_inner=x.is_inner)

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
