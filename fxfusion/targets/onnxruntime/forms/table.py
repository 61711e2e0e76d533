"""The allow-list: one form for each overload. Whether a call is taken is found by writing its form on trial."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from fxfusion.errors import Refused
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.observers import nan_is_observed, zero_sign_is_observed
from fxfusion.ir.ops import parameters
from fxfusion.ir.value import Value
from fxfusion.shapes.symbols import example_value
from fxfusion.support.reject import Reject
from fxfusion.targets.onnxruntime.writer import Operand, Writer, require

Function = TypeVar("Function", bound=Callable[..., Any])
FLOAT = (torch.float32,)
BOOL = (torch.bool,)
NUMBERS = (torch.float32, torch.int64, torch.int32)
# Its CPU kernels for the other floating-point types are few.
ANY = (*NUMBERS, torch.bool)
# The fake result tells a form all that these could.
_PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


@dataclass(frozen=True)
class Form:
    write: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...]
    takes_sizes: bool
    loses_nan: bool
    loses_zero_sign: bool


FORMS: dict[str, Form] = {}  # by overload, as in "aten.add.Tensor"


def form(
    overloads: str,
    dtypes: tuple[torch.dtype, ...] = FLOAT,
    takes_sizes: bool = False,
    loses_nan: bool = False,
    loses_zero_sign: bool = False,
) -> Callable[[Function], Function]:
    """Lists a function of a Writer and the call's arguments, which gives the result or raises Refused.

    ``dtypes`` are those of the result. With ``takes_sizes``, arguments may be dynamic sizes, so the function must
    not branch on them. With ``loses_nan``, the kernel may give a number for NaN, and with
    ``loses_zero_sign`` 0.0 for -0.0, so the call is taken only where no later op could tell.
    """

    def register(function: Function) -> Function:
        for name in overloads.split():
            name = name.replace("::", ".") if "::" in name else f"aten.{name}"
            FORMS[name if name.count(".") == 2 else f"{name}.default"] = Form(
                function, dtypes, takes_sizes, loses_nan, loses_zero_sign
            )
        return function

    return register


def write(writer: Writer, node: fx.Node, operand: Callable[[fx.Node], Any]) -> Any:
    """Writes the call's form. ``operand`` gives what stands for each node that it reads."""
    op: Any = node.target
    entry = FORMS.get(str(op))
    if entry is None:
        raise Refused("it is not on the list of ops that are tested to agree with eager")
    defaults = [each.default for each in parameters(op) if not each.keyword_only][len(node.args) :]
    keywords = {name: item for name, item in node.kwargs.items() if name not in _PLACEMENT}
    args, keywords = map_leaves(
        ((*node.args, *defaults), keywords), lambda leaf: operand(leaf) if isinstance(leaf, fx.Node) else leaf
    )
    given, results = leaves((args, keywords)), leaves(node.meta["val"])
    for val in (*(leaf.fake for leaf in given if isinstance(leaf, Operand)), *results):
        require(
            val.device.type == "cpu" and val.layout == torch.strided, "it is not a dense tensor on the CPU"
        )
        require(val.dtype in ANY, f"it is not tested in {val.dtype}")
        # Some kernels fail on these, and some give other answers.
        require(example_value(val.numel()) != 0, "a tensor is empty")
    for val in results:
        require(val.dtype in entry.dtypes, f"it is not tested in {val.dtype}")
    is_fixed = not any(isinstance(leaf, SYMBOLIC) for leaf in given)
    require(is_fixed or entry.takes_sizes, "an argument depends on a dynamic size")
    writer.node = node
    return entry.write(writer, *args, **keywords)


def supports(call: Value) -> bool | Reject:
    try:
        write(Writer(on_trial=True), call.node, lambda node: Operand(node.name, node.meta["val"]))
    except Refused as refusal:
        return Reject(str(refusal))
    entry = FORMS[str(call.node.target)]
    if entry.loses_nan and nan_is_observed(call):
        return Reject("its kernel can lose a NaN, which a later op would notice")
    if entry.loses_zero_sign and call.dtype in FLOAT and zero_sign_is_observed(call):
        return Reject("its kernel can lose the sign of a zero, which a later op would notice")
    return True
