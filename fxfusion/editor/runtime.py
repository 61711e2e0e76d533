"""What an edited module's code calls. Saved modules refer to these functions by name."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from fxfusion.errors import InputError


def by_mode(training: bool, in_training: Any, in_eval: Any) -> Any:
    return in_training if training else in_eval


def call_in_mode(training: bool, wanted: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a module, a `"module:function"` or a `"method"` in one mode only: an fx graph has no `if`."""
    if training != wanted:
        return None
    if not isinstance(callee, str):
        return callee(*args, **kwargs)
    if ":" in callee:
        return function_at(callee)(*args, **kwargs)
    return getattr(args[0], callee)(*args[1:], **kwargs)


def require_default(name: str, value: Any, default: Any) -> None:
    if type(value) is not type(default) or value != default:
        raise InputError(
            f"forward branches on {name!r}, and this module was built for {name}={default!r}. "
            "To pass a tensor there, include one in ModelEditor's example_inputs."
        )


def require_given(name: str, value: Any, default: Any) -> None:
    if value is default:
        raise InputError(f"this module was built for calls that pass {name!r}, so it cannot be left out")


def require_value(name: str, value: Any, absent: None) -> None:
    if value is absent:
        raise InputError(
            f"forward branches on whether {name!r} is None, and this module was built for calls where it is not. "
            "For the others, put None there in ModelEditor's example_inputs."
        )


def require_tensor(name: str, value: Any, attribute: str | None) -> None:
    """Or, with `attribute`, anything that has it."""
    if isinstance(value, torch.fx.Proxy):  # the edited module is being traced in its turn
        value.tracer.create_proxy("call_function", require_tensor, (name, value, attribute), {})
    elif not (hasattr(value, attribute) if attribute else isinstance(value, torch.Tensor)):
        raise InputError(
            f"forward tests the type of {name!r}, and this module was built for "
            f"{f'a value that has .{attribute}' if attribute else 'a tensor'}, not a {type(value).__name__}. "
            "Move that test into a submodule, which the editor then keeps as a single layer."
        )


def address_of(function: Callable[..., Any]) -> str | None:
    """Where to import a function from. Pickle cannot find `F.max_pool2d` or `torch.ops` by itself."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    for address in (f"{module}:{name}", f"torch:{name}", f"torch:ops.{function}"):
        try:
            if function_at(address) is function:
                return address
        except (ImportError, AttributeError):
            continue
    return None


def function_at(address: str) -> Any:
    module, _, path = address.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


# Without this, dead-code elimination would drop these calls wherever their result is unused.
for _function in (call_in_mode, require_default, require_given, require_value, require_tensor):
    torch.fx.node.has_side_effect(_function)  # type: ignore[arg-type]
