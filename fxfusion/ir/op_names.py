"""Finds the op that a user means by a name or a function, or says why a graph holds no such op."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fxfusion.errors import ConfigError, brief, did_you_mean
from fxfusion.ir.ops import OpType, registered_op
from fxfusion.support.torch_internals import CustomOpDef, OpOverload, OpOverloadPacket, dispatcher_op_names

_NAMESPACES = (F, torch, torch.special, torch.linalg, torch.fft, torch.Tensor)
_WRAPPERS = ("torch.functional", "torch.nn.functional", "torch._tensor", "torch._jit_internal")
# The functions that are one op under another name. Tensor.unfold is another op than F.unfold.
_RENAMED: dict[Any, str] = {
    F.unfold: "im2col", F.fold: "col2im", F.threshold: "threshold", F.cross_entropy: "cross_entropy_loss",
    F.nll_loss: "nll_loss_nd", F.grid_sample: "grid_sampler", F.affine_grid: "affine_grid_generator",
    **{getattr(F, f"dropout{rank}d"): "feature_dropout" for rank in "123"},
    **{getattr(F, f"adaptive_max_pool{rank}d_with_indices"): f"adaptive_max_pool{rank}d" for rank in "123"},
    **{getattr(F, f"fractional_max_pool{rank}d_with_indices"): f"fractional_max_pool{rank}d" for rank in "23"},
}  # fmt: skip
_PLAIN_OPERATORS = "add sub mul div pow matmul neg abs eq ne lt le gt ge getitem"
_OPERATORS = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not", "pos": "positive",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "__lshift__", "rshift": "__rshift__",
    **{name: name for name in _PLAIN_OPERATORS.split()},
}  # fmt: skip
# Calls that a graph holds in another form, which is wider or has other arguments.
_HELD_AS = {
    name: instead
    for names, instead in {
        "convolution": "conv2d, conv_transpose2d and so on. Name those, or ops.CONV",
        "view_as reshape_as": "reshape. Name that",
        "expand_as": "expand. Name that",
        "nll_loss": "nll_loss_nd. Name that",
        "float double half bfloat16 long int short char byte bool cpu type": "the op 'to'. Name that, and test .dtype",
        "interpolate upsample upsample_nearest upsample_bilinear": (
            "one op for each mode and rank, such as upsample_nearest2d or upsample_bilinear2d. Name those"
        ),
        "size dim ndimension numel nelement": "numbers, which are no nodes. Read .shape",
    }.items()
    for name in names.split()
}
_USE_A_PATTERN = (
    "a graph holds the ops that it calls, and not the call. Match them with a @pattern that calls it, or name "
    "one of them: print(optimize(model, inputs, passes=[]).code) shows them."
)


def op_type(op: str | Callable[..., Any]) -> OpType:
    """Resolves ``"conv2d"``, ``"aten.conv2d"``, ``"mylib::op"``, an op or a torch function."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, (str, OpOverload, OpOverloadPacket)):
        return _by_name(str(op))
    if not callable(op):
        raise ConfigError(f"An op is given by its name or as a function, not as {brief(op)}")
    if isinstance(op, (type, torch.nn.Module)):
        name = (op if isinstance(op, type) else type(op)).__name__
        raise ConfigError(f"{name} is a layer and no op: {_USE_A_PATTERN}")
    return _by_function(op)


def _by_name(text: str) -> OpType:
    bare = text.removeprefix("torch.ops.").replace("::", ".").removeprefix("aten.")
    _refuse_if_respelt(bare.partition(".")[0])
    if kind := registered_op(text):
        return kind
    if function := _function_named(text):
        return _by_function(function)
    raise ConfigError(f"There is no op named {text!r}.{_advice(bare)}")


def _function_named(text: str) -> Any:
    """For ``"logsigmoid"``, ``"F.relu"`` or ``"torch.linalg.norm"``."""
    *path, name = text.split(".")
    owner = "functional" if path == ["F"] else "".join(path[-1:])
    for namespace in _NAMESPACES:
        found = (
            getattr(namespace, name, None) if owner in ("", namespace.__name__.rpartition(".")[2]) else None
        )
        if inspect.isroutine(found):
            return found
    return None


def _by_function(function: Any) -> OpType:
    name = getattr(function, "__name__", type(function).__name__)
    home = getattr(function, "__module__", None) or getattr(function, "__objclass__", object).__module__
    if home == "_operator" or function in (abs, pow) or (name.startswith("__") and home.startswith("torch")):
        if meant := _operator_named(name.strip("_")):
            return _by_name(meant)
    elif inspect.isfunction(function) and function in _RENAMED:
        return _by_name(_RENAMED[function])
    elif home in _WRAPPERS if inspect.isfunction(function) else home.partition(".")[0] == "torch":
        _refuse_if_respelt(name)
        # There is an op named norm, but torch.norm calls those of linalg.
        if function not in (torch.norm, torch.Tensor.norm) and (kind := registered_op(name)):
            return kind
    elif registered_op(own := f"{home.partition('.')[0]}::{name}"):
        raise ConfigError(f"{name} is a Python function and no op. Did you mean the op {own!r}?")
    if inspect.isfunction(function):
        raise ConfigError(f"{name} is written in Python and is no single op: {_USE_A_PATTERN}")
    raise ConfigError(f"{name} of {home} is no op. Name one of torch's, or a custom op.")


def _operator_named(name: str) -> str | None:
    """In place or reflected, an operator is the same op. Only ``2 / x`` is two."""
    return _OPERATORS.get(name) or (
        _OPERATORS.get(name[1:]) if name[:1] in ("i", "r") and name not in ("rdiv", "rtruediv") else None
    )


def _refuse_if_respelt(name: str) -> None:
    if name in _HELD_AS:
        raise ConfigError(f"No graph has an op named {name!r}: it is held as {_HELD_AS[name]}.")


def _advice(text: str) -> str:
    """Only a slip of the pen gets a suggestion. Unlike ops often have names that are much alike."""
    library, _, name = text.rpartition(".")
    prefix = f"{library or 'aten'}::"
    known = {
        each.removeprefix(prefix).partition(".")[0]
        for each in dispatcher_op_names()
        if each.startswith(prefix)
    }
    near = [] if _is_layer(name) else difflib.get_close_matches(name[:200].lower(), known, cutoff=0.85)
    if library:
        hint = did_you_mean(f"{prefix}{name}", [f"{prefix}{each}" for each in near])
        return hint or " A custom op exists once the code that defines it has been imported."
    return f" That is a layer: {_USE_A_PATTERN}" if _is_layer(name) else did_you_mean(name, near)


def _is_layer(name: str) -> bool:
    return isinstance(getattr(torch.nn, name, None), type)
