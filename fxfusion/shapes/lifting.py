"""Works out a call on dynamic sizes without sympy's reasoning, which takes ten milliseconds and more a call.

Many ops only multiply sizes and ask whether two are equal. For these, each dynamic factor is replaced by a prime of its
own and the op is run on meta tensors. Two products of those primes are equal only if they are so for every input, so
the call needs no guard, and factoring the result's sizes gives their formulas. A second run, at the example's sizes,
has to agree. Any other call is left to torch's fake kernels.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import sympy
import torch

from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import target_name
from fxfusion.ir.traits import Family, ops
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    FakeTensorMode,
    OpOverload,
    plain_kernels,
    storage_id,
    without_dispatch_modes,
)

_META = torch.device("meta")
_PRIMES = (*sympy.primerange(100, 300),)  # small, so that a product of several fits 64 bits
_ALONG_AN_AXIS = Family.of(["cat", "narrow", "select", "slice"])  # which has to be static
_BY_EQUALITY = Family(
    "ops that ask only whether sizes are equal",
    """addmm baddbmm clone contiguous detach embedding expand index index_select layer_norm linear log_softmax matmul
    new_ones new_zeros rms_norm scaled_dot_product_attention softmax stack to""",
    parts=[ops.POINTWISE, ops.RESHAPE, ops.TRANSPOSE, ops.REDUCTION, _ALONG_AN_AXIS],
    # The last two lay their results out by the device.
    without=Family.of(["squeeze", "log_sigmoid", "rrelu"]),
)


class Lifted(NamedTuple):
    shape: list[Any]
    strides: list[Any]
    dtype: torch.dtype
    device: torch.device
    offset: Any | None  # from the start of the first operand, if it is a view of that
    is_operand: bool  # the op gives that back as it is


class _Outcome(NamedTuple):
    numbers: list[int]  # the shape, the strides and the offset
    dtype: torch.dtype
    is_view: bool
    is_operand: bool


def lifted(op: Any, args: Any, kwargs: Any) -> Lifted | None:
    """None if the call is static, or not of that kind, or not valid for all sizes. Autocast must be off."""
    if not _may_lift(op):
        return None
    given = leaves((args, kwargs))
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    if not _are_plain(tensors, given) or not _has_static_axis(op, tensors, args, kwargs):
        return None
    scalars = [x for x in given if isinstance(x, (int, torch.SymInt))]
    sizes = [*scalars, *(size for x in tensors for size in (*x.shape, *x.stride()))]
    dynamic = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}
    if not dynamic or (factors := _Factors.of(dynamic, sizes, scalars)) is None:
        return None
    # The kernel that attention takes, and so its layout, depends on the device.
    device = tensors[0].device if target_name(op) == "scaled_dot_product_attention" else _META
    try:
        general, example = (
            _run(op, args, kwargs, device, value) for value in (factors.in_primes, factors.in_example)
        )
    except Exception:  # torch's own kernel finds the guard, or words the error
        return None
    powers = [*map(factors.factored, general.numbers)]
    if general._replace(numbers=[_value(*each, factors.examples) for each in powers]) != example:
        return None
    *numbers, offset = map(factors.size, general.numbers)
    rank, offset = len(numbers) // 2, offset if general.is_view else None
    return Lifted(
        numbers[:rank], numbers[rank:], general.dtype, tensors[0].device, offset, general.is_operand
    )


@cache
def _may_lift(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
        return False
    return target_name(op) in _BY_EQUALITY and [str(each.type) for each in op._schema.returns] == ["Tensor"]


def _are_plain(tensors: Sequence[torch.Tensor], given: Sequence[Any]) -> bool:
    """A meta tensor can stand for each."""
    return (
        len({x.device for x in tensors}) == 1
        and all(x.layout is torch.strided and not x.is_complex() for x in tensors)
        and all(x == tensors[0].device for x in given if isinstance(x, torch.device))
        and not any(isinstance(x, (torch.SymFloat, torch.SymBool)) for x in given)
    )


def _has_static_axis(op: OpOverload, tensors: Sequence[torch.Tensor], args: Any, kwargs: Any) -> bool:
    if target_name(op) not in _ALONG_AN_AXIS:
        return True
    axis, rest = args[1] if args[1:] else kwargs.get("dim", 0), leaves((args[1:], kwargs))
    return not any(isinstance(x, (torch.Tensor, *SYMBOLIC)) for x in rest) and all(
        -x.ndim <= axis < x.ndim and type(x.shape[axis]) is int for x in tensors
    )


@contextmanager
def _static_fakes() -> Iterator[None]:
    with DisableTorchFunction(), without_dispatch_modes(), FakeTensorMode():
        yield


def _run(
    op: OpOverload, args: Any, kwargs: Any, device: torch.device, value: Callable[[Any], int]
) -> _Outcome:
    def standing_in(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return device
        if not isinstance(leaf, torch.Tensor):
            return value(leaf) if isinstance(leaf, torch.SymInt) else leaf
        shape, strides = [*map(value, leaf.shape)], [*map(value, leaf.stride())]
        return torch.empty_strided(shape, strides, dtype=leaf.dtype, device=device)

    with plain_kernels() if device == _META else _static_fakes():
        args, kwargs = map_leaves((args, kwargs), standing_in)
        first = next(x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        result = op(*args, **kwargs)
        numbers = [*result.shape, *result.stride(), result.storage_offset()]
        return _Outcome(numbers, result.dtype, storage_id(result) == storage_id(first), result is first)


Powers = Counter[sympy.Expr]


@lru_cache(1024)
def _split(size: sympy.Expr) -> tuple[int, Powers]:
    """Its number and its other factors. sympy spreads a number over a sum, and here it is taken out again."""
    number, powers = 1, Powers()
    for factor in sympy.Mul.make_args(size):
        base, power = factor.args if factor.is_Pow and factor.exp.is_Integer else (factor, 1)
        content, rest = base.primitive() if base.is_Add else (base, 1) if base.is_number else (1, base)
        if power < 1 or content != int(content):
            return 1, Powers([size])
        number *= int(content) ** int(power)
        powers += {} if rest == 1 else {rest: int(power)}
    return number, powers


def _value(number: int, powers: Powers, values: dict[sympy.Expr, Any]) -> Any:
    return math.prod((values[factor] ** power for factor, power in powers.items()), start=number)


class _Factors:
    """The dynamic factors of one call's sizes. To take related ones for independent only loses equalities."""

    def __init__(self, dynamic: dict[sympy.Expr, torch.SymInt]) -> None:
        first: Any = next(iter(dynamic.values()))
        self._env = first.node.shape_env
        self._dynamic, self._splits = dynamic, {size: _split(size) for size in dynamic}
        hints = self._env.backed_var_to_val
        self.examples = {x: x.xreplace(hints) for _, powers in self._splits.values() for x in powers}
        self._primes: dict[sympy.Expr, int] = {}

    @staticmethod
    def of(
        dynamic: dict[sympy.Expr, torch.SymInt], sizes: Sequence[Any], scalars: Sequence[Any]
    ) -> _Factors | None:
        found = _Factors(dynamic)
        if not all(x.is_Integer and x > 1 for x in found.examples.values()):
            return None  # it depends on data, or the example is a special case
        given = (x.node.expr for x in scalars if isinstance(x, torch.SymInt))
        if not all(x.is_Symbol or found._env.bound_sympy(x).lower >= 0 for x in given):
            return None  # a size of -1 means something else
        found.examples = {factor: int(value) for factor, value in found.examples.items()}
        known = {x for x in (*map(found.in_example, sizes), *found.examples.values()) if x}
        found._primes = dict(zip(found.examples, (p for p in _PRIMES if all(x % p for x in known))))
        return found if len(found._primes) == len(found.examples) else None

    def in_primes(self, size: Any) -> int:
        return size if isinstance(size, int) else _value(*self._splits[size.node.expr], self._primes)

    def in_example(self, size: Any) -> int:
        return size if isinstance(size, int) else _value(*self._splits[size.node.expr], self.examples)

    def factored(self, number: int) -> tuple[int, Powers]:
        powers = Powers()
        for factor, prime in self._primes.items():
            while number and not number % prime:
                number //= prime
                powers[factor] += 1
        return number, powers

    def size(self, in_primes: int) -> Any:
        """Spelt as an operand has it, if one does."""
        number, powers = split = self.factored(in_primes)
        if not powers:
            return number
        if spelt := [self._dynamic[size] for size, its in self._splits.items() if its == split]:
            return spelt[0]
        formula = sympy.Mul(number, *(factor**power for factor, power in powers.items()))
        return self._env.create_symintnode(formula, hint=_value(number, powers, self.examples))
