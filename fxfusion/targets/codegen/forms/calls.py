"""Gives one call of a graph to its form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxfusion.ir.constants import constant_of
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.value import Value
from fxfusion.shapes.symbols import example_value
from fxfusion.targets.codegen.blueprint import described, examples_in
from fxfusion.targets.codegen.forms.halves import in_float32
from fxfusion.targets.codegen.forms.table import ANY, FORMS, PLACEMENT, Call, require
from fxfusion.targets.codegen.ir.expressions import in_loops
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Size, from_sympy, symbol
from fxfusion.targets.codegen.ir.tensors import constant, dense


class Symbols(dict[Any, Size]):
    """The size that each of a graph's symbols is."""

    def __init__(self, examples: dict[Any, int]) -> None:
        super().__init__(
            (each, symbol(place, max(1, value))) for place, (each, value) in enumerate(examples.items())
        )

    def sizes(self, given: Sequence[Any]) -> list[Size]:
        return [from_sympy(size, self) for size in given]


def formed(
    node: fx.Node, types: Any, symbols: Symbols, operand: Callable[[Any], Any]
) -> tuple[Any, list[Size]]:
    """The call's tensor or list of them, and the sizes that must be positive for that to hold. Raises Refused."""
    require(op_name(node) in FORMS, "it is not on the list of ops that are tested to agree with eager")
    (function, signature, dtypes), results = FORMS[op_name(node)], leaves(types)
    for result in results:
        require({result.dtype, in_loops(result.dtype)} & {*dtypes}, f"it is not tested in {result.dtype}")
    shapes = [symbols.sizes(result.shape) for result in results]
    picks: list[Any] = [user.args[1] for user in node.users if user.target is operator.getitem]
    is_picked_from = 0 < len(picks) == len(node.users)
    read = {pick % len(results) for pick in picks} if is_picked_from else {*range(len(results))}
    call = Call(shapes if isinstance(types, list) else shapes[0], results[0].dtype, leaves(shapes), read)
    given = {
        name: map_leaves(item, operand) for name, item in arguments(node).items() if name not in PLACEMENT
    }
    try:
        signature.bind(call, **given)
    except TypeError:
        require(False, "this overload is not on the list of those that are tested to agree with eager")
    made = (
        function(call, **given)
        if torch.bfloat16 in dtypes
        else in_float32(op_name(node), function, call, given)
    )
    require(isinstance(made, list) == isinstance(types, list), "this overload has other results")
    if isinstance(made, list):
        made = [each if place in read else None for place, each in enumerate(made)]
    for tensor, shape in zip(leaves(made), shapes):
        call.equate(tensor.shape if tensor else shape, shape)  # from here on, torch's spelling holds
    return made, call.needs


def try_form(call: Value) -> None:
    """Raises Refused unless the call has a form."""
    node = call.node
    given = leaves(fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"]))
    vals = [*given, *leaves(node.meta["val"])]
    for val in filter(torch.is_tensor, vals):
        require(val.device.type == "cpu", "it is not on the CPU")
        require(
            val.dtype in ANY or op_name(node).startswith("fxfusion::"), f"it is not tested in {val.dtype}"
        )
        require(example_value(val.numel()) != 0, "a tensor is empty")
    sized = [val for val in vals if isinstance(val, (torch.Tensor, *SYMBOLIC))]
    require(not free_unbacked_symbols(sized), "a size depends on the data")
    require(
        all(isinstance(val, torch.SymInt) for val in vals if isinstance(val, SYMBOLIC)),
        "it takes a dynamic fraction",
    )
    symbols = Symbols(examples_in(vals))

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, fx.Node):
            return symbols.sizes([leaf.node.expr])[0] if isinstance(leaf, SYMBOLIC) else leaf
        if (known := constant_of(call.graph, leaf)) is not None:
            return constant(known)
        val = leaf.meta["val"]
        return dense(Address(Buffer(val.dtype)), symbols.sizes(described(val).shape))

    formed(node, described(node.meta["val"]), symbols, operand)
