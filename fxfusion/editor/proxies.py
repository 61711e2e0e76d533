"""Stand-ins for tensors during tracing, which record what plain fx proxies lose."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fxfusion.editor.nodes import leaves, map_leaves
from fxfusion.editor.source_code import is_asking

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
OUT_OF_PLACE = {getattr(operator, f"i{op}"): getattr(operator, f"__{op}__") for op in _ARITHMETIC.split()}

_FACTORY_NAMES = "arange empty eye full linspace normal ones rand randint randn randperm tensor zeros"
_FACTORIES = {getattr(torch, name) for name in _FACTORY_NAMES.split()}


def is_size(node: fx.Node) -> bool:
    return node.meta.get("is_size", False)


def computes_size(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target in ("size", "dim", "numel")
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    is_python = getattr(node.target, "__module__", None) in ("_operator", "math")
    return is_python and all(map(is_size, node.all_input_nodes))


class InPlaceProxy(fx.Proxy):
    """Records `y += 1` and `y[0] = 1` as the writes that they are, and notes questions about its type."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` looks here once the real class has failed. So does torch's C++, which must get the truth."""
        return self.tracer.class_of(self) if is_asking(sys._getframe(1), "isinstance") else type(self)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if is_asking(sys._getframe(1), "hasattr"):
            self.tracer.assume(self, name)  # type: ignore[attr-defined]
        return _InPlaceAttribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad", "requires_grad"):
            raise fx.proxy.TraceError(f"it assigns to a tensor's .{name}")
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})


class _InPlaceAttribute(fx.proxy.Attribute, InPlaceProxy):
    pass


def _recorder(in_place: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    def record(self: fx.Proxy, other: Any) -> fx.Proxy:
        # Sizes are immutable: `n += 1` must leave other names for n alone.
        target = OUT_OF_PLACE[in_place] if is_size(self.node) else in_place
        return self.tracer.create_proxy("call_function", target, (self, other), {})

    return record


for _operator in OUT_OF_PLACE:
    setattr(InPlaceProxy, f"__{_operator.__name__}__", _recorder(_operator))


class RecordEagerCalls(TorchFunctionMode):
    """Records calls that involve no proxy, whose result would otherwise be frozen into the graph.

    `torch.randn(3)` must draw again, `torch.zeros(3)` may be written to, and weights will be trained.
    """

    def __init__(self, tracer: fx.Tracer, weights: dict[int, str], check_read: Callable[[Any], None]) -> None:
        super().__init__()
        self.tracer = tracer
        self.weights = weights
        self.check_read = check_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        map_leaves((args, kwargs), self.check_read)
        if func in _FACTORIES:
            return self.tracer.create_proxy("call_function", func, args, kwargs)
        if any(id(leaf) in self.weights for leaf in leaves((args, kwargs))):
            if func.__name__ == "__get__":
                attribute = func.__self__.__name__
                if attribute in ("data", "T", "mT"):
                    return self.tracer.create_proxy("call_function", getattr, (args[0], attribute), {})
            elif torch.overrides.is_tensor_method_or_property(func):
                return self.tracer.create_proxy("call_method", func.__name__, args, kwargs)
            else:
                return self.tracer.create_proxy("call_function", func, args, kwargs)
        return func(*args, **kwargs)
