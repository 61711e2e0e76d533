"""Collects the nodes, constants and dynamic sizes of one ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir.literals import SYMBOLIC, exact_key, leaves

# ONNX's numbers for the dtypes. float64 is only used inside forms, for long sums.
ELEMENT_TYPES = {torch.float32: 1, torch.int32: 6, torch.int64: 7, torch.bool: 9, torch.float64: 11}
CONTRIBUTED = "com.microsoft"
_SIZE_OPS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Mod": "Mod", "PythonMod": "Mod"}


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Refused(reason)


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of the region. ``source`` is its name in the ONNX graph or, for a constant, its contents."""

    source: str | torch.Tensor
    fake: torch.Tensor

    @property
    def shape(self) -> Any:
        return self.fake.shape

    @property
    def ndim(self) -> int:
        return self.fake.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype


@dataclass
class Call:
    op: str
    domain: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Writer:
    """``writer.Add(a, b)`` adds a node, unless there is an equal one, and gives the name of its result.

    An input is a name, an Operand, a tensor, a number, a list of sizes, or None to leave it out.
    """

    node: fx.Node  # the call that is being written

    def __init__(self, on_trial: bool = False) -> None:
        """On trial, a form is written to see if it refuses, without the inputs that its sizes come from."""
        self.calls: list[Call] = []
        self.constants: dict[str, torch.Tensor] = {}
        self._on_trial = on_trial
        self._written: dict[Hashable, Any] = {}
        self._axes: dict[sympy.Expr, tuple[str, int, int, int]] = {}

    @property
    def result(self) -> Any:
        """The fake result of the call that is being written."""
        return self.node.meta["val"]

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self._call, op)

    def _call(self, op: str, *inputs: Any, domain: str = "", results: int = 0, **attributes: Any) -> Any:
        require(not any(isinstance(leaf, SYMBOLIC) for leaf in leaves(attributes)), "it needs fixed sizes")
        names = [self.name(each) for each in inputs]
        key = op, *names, exact_key(attributes), results
        if key not in self._written:
            outputs = [f"{op}_{len(self.calls)}_{index}" for index in range(results or 1)]
            self.calls.append(Call(op, domain, names, outputs, attributes))
            self._written[key] = outputs if results else outputs[0]
        return self._written[key]

    def name(self, item: Any) -> str:
        if isinstance(item, Operand):
            item = item.source
        if item is None or isinstance(item, str):
            return item or ""
        if isinstance(item, torch.Tensor):
            return self._constant((item.data_ptr(), item.shape, item.stride(), item.dtype), item)
        if isinstance(item, (list, tuple)):
            if all(isinstance(size, int) for size in item):
                return self._literal(list(item), torch.int64)
            return self.Concat(*map(self._size, item), axis=0)
        return self.cast(item, torch.float32 if isinstance(item, float) else torch.int64)

    def _constant(self, key: Hashable, tensor: torch.Tensor) -> str:
        if key not in self._written:
            self._written[key] = f"constant_{len(self.constants)}"
            self.constants[self._written[key]] = tensor
        return self._written[key]

    def _literal(self, numbers: Any, dtype: torch.dtype) -> str:
        widest = torch.float64 if isinstance(numbers, float) else torch.int64
        return self._constant((exact_key(numbers), dtype), torch.tensor(numbers, dtype=widest).to(dtype))

    def cast(self, item: Any, dtype: torch.dtype | None = None) -> Any:
        """An operand, a number or a dynamic size in this dtype, which by default is that of the result."""
        dtype = dtype or self.result.dtype
        if item is None:
            return None
        if isinstance(item, (str, Operand)):
            unchanged = isinstance(item, Operand) and item.dtype == dtype
            return item if unchanged else self.Cast(item, to=ELEMENT_TYPES[dtype])
        if isinstance(item, torch.SymInt):
            return self.cast(self.Squeeze(self._size(item)), dtype)
        require(isinstance(item, (int, float)), "it takes a number that is complex or computed from sizes")
        if isinstance(item, int):
            limits = torch.iinfo(torch.int32 if dtype == torch.int32 else torch.int64)
            require(limits.min <= item <= limits.max, f"{item} does not fit its dtype")
        return self._literal(item, dtype)

    def reshape(self, x: Any, shape: Sequence[Any]) -> str:
        if sum(not isinstance(size, int) for size in shape) == 1:
            shape = [size if isinstance(size, int) else -1 for size in shape]
        return self.Reshape(x, list(shape), allowzero=int(not all(isinstance(size, int) for size in shape)))

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        if list(order) == sorted(order):
            return x
        if isinstance(x, Operand) and isinstance(x.source, torch.Tensor):
            return x.source.permute(*order)
        return self.Transpose(x, perm=list(order))

    def offer_sizes(self, name: str, shape: Sequence[Any]) -> None:
        """Lets later forms read dynamic sizes off this tensor."""
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                offset, rest = size.node.expr.as_coeff_Add()
                scale, core = rest.as_coeff_Mul()
                self._axes.setdefault(size.node.expr, (name, axis, 1, 0))
                self._axes.setdefault(core, (name, axis, int(scale), int(offset)))

    def _size(self, size: Any) -> str:
        """A vector of one element."""
        size = size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)
        if size.is_Integer:
            return self.name([int(size)])
        if size in self._axes:
            name, axis, scale, offset = self._axes[size]
            read = self.Shape(name, start=axis, end=axis + 1)
            return read if (scale, offset) == (1, 0) else self.Div(self.Sub(read, [offset]), [scale])
        if size.is_Symbol:
            require(self._on_trial, "a dynamic size cannot be read from any tensor")
            return str(size)
        kind, parts = type(size).__name__, [self._size(part) for part in size.args]
        if kind in ("FloorDiv", "CleanDiv"):
            return self.Div(self.Sub(parts[0], self.Mod(*parts)), parts[1])
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return reduce(self.Mul, parts[:1] * int(size.exp))
        require(kind in _SIZE_OPS, f"a dynamic size is computed with {kind}")
        return reduce(partial(self._call, _SIZE_OPS[kind]), parts)
