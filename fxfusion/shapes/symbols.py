"""Dynamic sizes: making them, naming them and reasoning about them without new guards."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fxfusion.ir.desc import SYMBOL_NAMES
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.support.torch_internals import (
    PythonReferenceAnalysis,
    facts_of,
    new_guards,
    symbol_source,
    sympy_interp,
)

_quiet = ContextVar("quiet", default=False)
# torch logs a stack trace for every failure that it also raises, and here failures are routine.
for _logger in (
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
    "torch._subclasses.fake_tensor",
    "torch._export.non_strict_utils",
):
    logging.getLogger(_logger).addFilter(lambda record: not _quiet.get())


@contextmanager
def quietly() -> Iterator[None]:
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


class _PythonArithmetic(PythonReferenceAnalysis):
    int_truediv = staticmethod(PythonReferenceAnalysis.truediv)  # torch's own builds a sympy expression

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return torch.sym_int(x)  # likewise


def evaluate(expression: sympy.Expr, values: Mapping[sympy.Symbol, Any]) -> Any:
    """Computes a size expression from numbers, SymInts or fx proxies."""
    return sympy_interp(_PythonArithmetic, dict(values), expression)


def example_value(size: Any) -> Any:
    """What a size is for the example inputs. None if it depends on data."""
    if not isinstance(size, SYMBOLIC):
        return size
    examples = getattr(size.node.shape_env, "fxfusion_examples", None)
    if examples is None or size.node.hint is None:
        return size.node.hint
    return size.node.pytype(size.node.expr.xreplace(examples))


def solve_linear(expression: sympy.Expr) -> tuple[sympy.Symbol, int, int] | None:
    """Reads ``scale * symbol + offset`` as its three parts."""
    if len(expression.free_symbols) != 1:
        return None
    (symbol,) = expression.free_symbols
    scale = expression.coeff(symbol)
    offset = expression - scale * symbol
    return (symbol, int(scale), int(offset)) if scale.is_Integer and scale and offset.is_Integer else None


class Symbols:
    def __init__(self, env: ShapeEnv) -> None:
        self.env = env
        self.names: dict[sympy.Symbol, sympy.Symbol] = {}
        SYMBOL_NAMES.setdefault(env, self.names)
        self.sizes: dict[str, torch.SymInt] = {}
        self.may_be_empty: set[sympy.Symbol] = set()  # passes take these for 1 or more, but the model takes 0

    def declare(self, name: str, example: int, low: int = 1, high: int | None = None) -> torch.SymInt:
        """The dynamic size with this name, made on first use."""
        if name not in self.sizes:
            source = symbol_source(name)
            # torch branches on the hint, and its branches for a size of 1 hold for no other size.
            hint = max(example, min(2, high or 2))
            symbol = self.env.create_symbol(
                hint, source, DimDynamic.DYNAMIC, positive=None, do_not_specialize_zero_one=True
            )
            size = self.env.create_symintnode(symbol, hint=hint, source=source)
            assert isinstance(size, torch.SymInt)
            torch._check(size >= max(min(low, example), 1))
            self.may_be_empty |= {symbol} if low == 0 else set()
            if high is not None:
                torch._check(size <= high)
            self.names[symbol] = sympy.Symbol(name, integer=True)
            self.sizes[name] = size
            vars(self.env).setdefault("fxfusion_examples", {})[symbol] = example
        return self.sizes[name]

    @contextmanager
    def proofs_only(self) -> Iterator[None]:
        """Inside, a branch on a size that does not go one way for every input raises NewGuardError."""
        with new_guards(self.env, refused=True), quietly():
            yield

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """Inside, a branch on a size goes the example's way and leaves no guard."""
        with new_guards(self.env, refused=False), self.env.suppress_guards():
            yield

    def named(self, text: str) -> str:
        """A message of torch's, with the user's name in place of each symbol."""
        names = {str(symbol): str(name) for symbol, name in self.names.items()}
        return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), text)

    def unproven(self, error: Exception) -> str:
        """Words a NewGuardError, or a guard on a data-dependent size, as the reason for a refusal."""
        text = self.named(str(getattr(error, "cond", error)))
        return f"it depends on a dynamic size: {text} does not go the same way for every input"

    def count_from_zero(self, counts: set[sympy.Symbol]) -> None:
        """Ops such as torchvision's nms declare their result's size by an old call, which takes it for 2 or more."""
        for count in counts:
            if (limits := self.env.var_to_range[count]).lower == 2:
                self.env.var_to_range[count] = type(limits)(0, limits.upper)

    def smallest(self, symbols: set[sympy.Symbol]) -> dict[sympy.Symbol, int]:
        """The lowest value of each symbol."""
        return {symbol: int(max(self.env.var_to_range[symbol].lower, 1)) for symbol in symbols}

    def other_examples(self, symbols: set[sympy.Symbol]) -> Iterator[dict[sympy.Symbol, int]]:
        """Valid values for these symbols that lie near their limits and away from the example."""
        examples = {symbol: int(value) for symbol, value in self.env.backed_var_to_val.items()}
        for symbol in sorted(symbols & examples.keys(), key=str):
            example, limits = examples[symbol], self.env.var_to_range[symbol]
            low, high = int(max(limits.lower, 1)), int(min(limits.upper, example * 4099))
            for size in sorted({low, example + 1, 2 * example, 3 * example, high} - {example}):
                values = examples | {symbol: size}
                if low <= size <= high and self._meets_guards(values):
                    yield values

    @property
    def examples(self) -> dict[sympy.Symbol, int]:
        hints = {symbol: int(value) for symbol, value in self.env.backed_var_to_val.items()}
        return hints | getattr(self.env, "fxfusion_examples", {})

    @contextmanager
    def with_examples(self, sizes: Mapping[sympy.Symbol, int]) -> Iterator[None]:
        """Inside, ``example_value`` goes by these."""
        before, self.env.fxfusion_examples = getattr(self.env, "fxfusion_examples", None), sizes  # type: ignore[attr-defined]
        try:
            yield
        finally:
            self.env.fxfusion_examples = before  # type: ignore[attr-defined]
            if before is None:
                del self.env.fxfusion_examples  # type: ignore[attr-defined]

    def allows(self, values: dict[sympy.Symbol, int]) -> bool:
        ranges = (
            (size, self.env.var_to_range[symbol])
            for symbol, size in values.items()
            if symbol in self.env.var_to_range
        )
        return all(limits.lower <= size <= limits.upper for size, limits in ranges) and self._meets_guards(
            values
        )

    def _meets_guards(self, values: dict[sympy.Symbol, int]) -> bool:
        known = (*(guard.expr for guard in self.env.guards), *facts_of(self.env))
        try:
            return all(fact.xreplace(values) is not sympy.false for fact in known)
        except ZeroDivisionError:  # by a size that these values make 0
            return False
