"""Descriptions of tensors that compare by value and print well."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from fxfusion.errors import InputError
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.support.torch_internals import FloorDiv, Mod, PythonMod, facts_of, proves

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: FloorDiv,
}
_WHOLE = (int, torch.SymInt)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

Names = Mapping[sympy.Symbol, sympy.Symbol]
# The user's names for torch's symbols, for the fakes in a graph's meta, which outlive their inference.
SYMBOL_NAMES: WeakKeyDictionary[ShapeEnv, Names] = WeakKeyDictionary()


def parse_size(text: str) -> sympy.Expr:
    """Reads a size such as ``"n"`` or ``"2*d + 1"``."""

    def read(node: ast.expr) -> sympy.Expr:
        if isinstance(node, ast.Name):
            return sympy.Symbol(node.id, integer=True, positive=True)
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return sympy.Integer(node.value)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -read(node.operand)
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](read(node.left), read(node.right))
        if (
            isinstance(node, ast.BinOp)
            and isinstance(node.op, ast.Pow)
            and isinstance(node.right, ast.Constant)
        ):
            return read(node.left) ** read(node.right)
        raise SyntaxError

    try:
        return sympy.expand(read(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError):
        raise InputError(f"The size {text!r} is not made of names, whole numbers, +, -, * and //") from None


def _named(size: Any, names: Names | None = None) -> str:
    return str(size.node.expr.xreplace(names or SYMBOL_NAMES.get(size.node.shape_env, {})))


def _canonical(size: Any) -> int | str:
    if isinstance(size, torch.SymInt):
        size = _named(size)
    if isinstance(size, str):
        try:
            expression = parse_size(size)
        except InputError:
            return size  # inferred sizes can hold functions such as Min; as inputs they are refused later
        if not expression.is_number:
            return str(expression)
        size = int(expression)
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 0:
        raise InputError(f"A size is a whole number from 0 up or a name such as 'n', not {size!r}")
    return operator.index(size)


@dataclass(frozen=True, init=False, repr=False)
class TensorDesc:
    """A tensor's shape, dtype, device and memory format. Strings in the shape are symbols."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype
    device: torch.device
    memory_format: torch.memory_format

    def __init__(
        self,
        shape: Sequence[int | str],
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise InputError(f"A shape is a tuple of sizes, not {shape!r}")
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"dtype must be a torch.dtype, not {dtype!r}")
        if memory_format not in (torch.contiguous_format, _CHANNELS_LAST.get(len(shape))):
            raise InputError(f"{memory_format} does not apply to a tensor of {len(shape)} dimensions")
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError):
            raise InputError(f"device must be a torch.device or its name, not {device!r}") from None
        object.__setattr__(self, "shape", tuple(map(_canonical, shape)))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "device", device)
        object.__setattr__(self, "memory_format", memory_format)

    @classmethod
    def of(cls, tensor: torch.Tensor, names: Names | None = None) -> TensorDesc:
        """Describes a real or fake tensor. ``names`` maps torch's symbols to the user's."""
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"TensorDesc.of takes a tensor, not {type(tensor).__name__}")
        shape = [size if isinstance(size, int) else _named(size, names) for size in tensor.shape]
        channels_last = _CHANNELS_LAST.get(tensor.ndim)
        if (
            channels_last
            and has_order(tensor, channels_last_order(tensor.ndim))
            and not is_contiguous(tensor)
        ):
            return cls(shape, tensor.dtype, tensor.device, channels_last)
        return cls(shape, tensor.dtype, tensor.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"
        return " ".join([text, *(str(extra).removeprefix("torch.") for extra in self._extras().values())])

    def __repr__(self) -> str:
        extras = "".join(f", {name}={extra!r}" for name, extra in self._extras().items())
        return f"TensorDesc({self.shape}, {self.dtype}{extras})"

    def _extras(self) -> dict[str, Any]:
        extras: dict[str, Any] = {} if self.device.type == "cpu" else {"device": str(self.device)}
        if self.memory_format != torch.contiguous_format:
            extras["memory_format"] = self.memory_format
        return extras


def same_size(a: Any, b: Any) -> bool:
    """True if two sizes are equal for every input."""
    if type(a) is int and type(b) is int:
        return a == b
    if type(a) in _WHOLE and type(b) in _WHOLE:
        # A comparison of SymInts is slow, and most pairs are spelt alike or differ for the example.
        (first, first_hint), (second, second_hint) = _spelt(a), _spelt(b)
        if first == second:
            return True
        if first_hint != second_hint and None not in (first_hint, second_hint):
            return False
    return statically_known_true(equal := a == b) or (
        isinstance(equal, torch.SymBool) and follows(equal.node.shape_env, equal.node.expr)
    )


def _spelt(size: Any) -> tuple[Any, int | None]:
    """Its expression and its hint. It has none while facts are assumed, which need not hold for the example."""
    if type(size) is int:
        return size, size
    return size.node.expr, None if facts_of(size.node.shape_env) else size.node.hint


def follows(env: Any, claim: sympy.Basic) -> bool:
    """From a size that is assumed, or known to divide. torch does not see that ``n // 2 * 2`` is then ``n``."""
    if not isinstance(claim, sympy.Eq) or not (facts_of(env) or claim.has(FloorDiv)):
        return False
    fixed = {
        x.lhs: x.rhs
        for x in facts_of(env)
        if isinstance(x, sympy.Eq) and x.lhs.is_Symbol and x.rhs.is_Integer
    }
    gap = (claim.lhs - claim.rhs).xreplace(fixed)
    exact = {
        part: part.args[0] / part.args[1]
        for part in gap.atoms(FloorDiv)
        if any(proves(env, sympy.Eq(remainder(*part.args), 0)) for remainder in (Mod, PythonMod))
    }
    return bool(fixed or exact) and sympy.expand(gap.xreplace(exact)) == 0


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """True if two shapes are equal for every input."""
    return len(a) == len(b) and all(map(same_size, a, b))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or all(
        same_size(size, 1) or same_size(x, y) for size, x, y in zip(a.shape, a.stride(), b.stride())
    )


def identical_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Also on axes of size 1, where a stride moves no element but can decide the layout of a later result."""
    return a is b or same_shape(a.stride(), b.stride())


def channels_last_order(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


def has_order(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """True if the tensor is dense, with these axes from outermost to innermost."""
    if tensor.layout != torch.strided:
        return False
    expected: Any = 1
    for axis in reversed(order):
        if not same_size(tensor.shape[axis], 1):
            if not same_size(tensor.stride(axis), expected):
                return False
            expected = expected * tensor.shape[axis]
    return True


def is_contiguous(tensor: torch.Tensor) -> bool:
    return has_order(tensor, range(tensor.ndim))


def describe(val: Any, names: Names | None = None) -> str:
    """The type of any inferred value, as text."""
    if isinstance(val, torch.Tensor):
        return str(TensorDesc.of(val, names))
    if isinstance(val, (tuple, list)):
        return f"({', '.join(describe(item, names) for item in val)}{',' * (len(val) == 1)})"
    if isinstance(val, dict):
        return f"{{{', '.join(f'{key!r}: {describe(item, names)}' for key, item in val.items())}}}"
    return _named(val, names) if isinstance(val, SYMBOLIC) else str(val)
