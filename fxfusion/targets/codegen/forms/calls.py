"""Gives one call of a graph to its form."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxfusion.errors import Refused
from fxfusion.ir.constants import constant_of
from fxfusion.ir.effects import operands
from fxfusion.ir.graph import Graph, Inference
from fxfusion.ir.literals import SYMBOLIC, exact_key, leaves, map_leaves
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
    read = {pick % len(results) for pick in _picks(node) or range(len(results))}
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


def _picks(node: fx.Node) -> list[Any]:
    """The indices of the results that are read. Empty if the call is read as a whole."""
    picks = [user.args[1] for user in node.users if user.target is operator.getitem]
    return picks if len(picks) == len(node.users) else []


class _Trials:
    """The calls to one op with the same types and literals. They differ only in constants and in what is read."""

    def __init__(self, name: str, vals: list[Any]) -> None:
        self._vals = vals  # a key has the ids of these fakes, which no others may take
        self.reasons: dict[Hashable, str | None] = {}
        self.obstacle = _refusal(partial(_check_types, name, vals))
        self.symbols = Symbols({} if self.obstacle else examples_in(vals))


# For each run. In one, equal types share a fake, and each symbol keeps its example.
_trials: weakref.WeakKeyDictionary[Inference, dict[Hashable, _Trials]] = weakref.WeakKeyDictionary()


def try_form(call: Value) -> None:
    """Raises Refused unless the call has a form. Of the calls that look alike to a form, only the first is tried."""
    node, graph = call.node, call.graph
    assert graph.inference is not None
    typed = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"]), node.meta["val"]
    known, kind = _trials.setdefault(graph.inference, {}), (node.target, exact_key(typed))
    alike = known.get(kind) or known.setdefault(kind, _Trials(op_name(node), leaves(typed)))
    if alike.obstacle:
        raise Refused(alike.obstacle)
    constants = [constant_of(graph, source) for source in operands(node)]
    # A form may read a constant's numbers, which the key must not keep in memory.
    key = exact_key(_picks(node)), *(x if x is None else weakref.ref(x) for x in leaves(constants))
    if key not in alike.reasons:
        operand = partial(_stand_in, graph, alike.symbols)
        alike.reasons[key] = _refusal(lambda: formed(node, described(typed[1]), alike.symbols, operand))
    if (reason := alike.reasons[key]) is not None:
        raise Refused(reason)


def _refusal(step: Callable[[], object]) -> str | None:
    try:
        step()
    except Refused as refusal:
        return str(refusal)
    return None


def _stand_in(graph: Graph, symbols: Symbols, leaf: Any) -> Any:
    if not isinstance(leaf, fx.Node):
        return symbols.sizes([leaf.node.expr])[0] if isinstance(leaf, SYMBOLIC) else leaf
    if (known := constant_of(graph, leaf)) is not None:
        return constant(known)
    val = leaf.meta["val"]
    return dense(Address(Buffer(val.dtype)), symbols.sizes(described(val).shape))


def _check_types(name: str, vals: list[Any]) -> None:
    for val in filter(torch.is_tensor, vals):
        require(val.device.type == "cpu", "it is not on the CPU")
        require(val.dtype in ANY or name.startswith("fxfusion::"), f"it is not tested in {val.dtype}")
        require(example_value(val.numel()) != 0, "a tensor is empty")
    sized = [val for val in vals if isinstance(val, (torch.Tensor, *SYMBOLIC))]
    require(not free_unbacked_symbols(sized), "a size depends on the data")
    require(
        all(isinstance(val, torch.SymInt) for val in vals if isinstance(val, SYMBOLIC)),
        "it takes a dynamic fraction",
    )
