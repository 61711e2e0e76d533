"""What is known about a Python function from its identity alone."""

from __future__ import annotations

import inspect
import operator
import types
from functools import cache
from typing import Any

import torch

from fxfusion.ir.ops import overloads
from fxfusion.support.torch_internals import OpOverload, OpOverloadPacket, is_dispatcher_op

aten = torch.ops.aten
_TORCH_BUILTINS = frozenset({"torch", *(f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft"))})
_HARMLESS_MODULES = frozenset({"_operator", "math"})
_HARMLESS_BUILTINS = frozenset(
    {getattr, len, int, float, bool, min, max, abs, pow, round, sum, tuple, list, slice}
)


def is_torch_code(function: Any) -> bool:
    """True for torch's own tensor functions, whose only effect is on the tensors that they are given."""
    module = getattr(function, "__module__", None) or ""
    if inspect.isfunction(function):
        return module in ("torch.functional", "torch.nn.functional", "torch._tensor", "torch._jit_internal")
    return module in _TORCH_BUILTINS or getattr(function, "__objclass__", None) is torch.Tensor.__base__


@cache
def undispatched(function: Any) -> Any:
    """One of torch's Python functions, without the first lines that would hand the call to __torch_function__."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(checks, lambda *args: False)
    # A function such as max_pool2d only chooses between two others, which it closes over.
    cells = tuple(
        types.CellType(undispatched(held)) if inspect.isfunction(held := cell.cell_contents) else cell
        for cell in function.__closure__ or ()
    )
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def is_harmless(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    if function in (operator.setitem, operator.delitem):
        return False
    if module == "torch" and function.__name__.startswith(("sym_", "_sym_")):
        return True
    return module in _HARMLESS_MODULES or function in _HARMLESS_BUILTINS or function is torch.Size


@cache
def ops_named(name: str) -> tuple[OpOverload, ...]:
    """The overloads that a torch function or method of this name may stand for."""
    packet = getattr(aten, name, None)
    if not isinstance(packet, OpOverloadPacket):
        return ()
    if name == "split":
        return aten.split.Tensor, aten.split_with_sizes.default, aten.split.sizes
    return tuple(filter(is_dispatcher_op, overloads(packet)))
