"""Dynamic sizes of 1 and 0. Export assumes that there are none, and silently takes the other arm of ``if n == 1``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import free_symbols

from fxfusion.capturing.inputs import Leaf
from fxfusion.capturing.size_reads import SmallSizes, shape_of
from fxfusion.errors import CaptureError
from fxfusion.ir.value import Value
from fxfusion.shapes import rules
from fxfusion.shapes.symbols import Symbols, evaluate


class NotForOne(CaptureError):
    """The example has a dynamic size of 1, for which the graph does not hold."""


def may_be_fixed(leaf: Leaf) -> bool:
    """True if Dim.AUTO is on each axis that ``widened`` widens."""
    if widened(leaf) is leaf.example:
        return True
    dims = leaf.dims.items() if isinstance(leaf.dims, Mapping) else enumerate(leaf.dims)
    hints = (
        getattr(getattr(dim, "type", None), "name", None)
        for axis, dim in dims
        if dim and leaf.example.shape[axis] == 1
    )
    return all(hint in ("AUTO", "STATIC") for hint in hints)


def widened(leaf: Leaf) -> Any:
    """The example, repeated along each dynamic axis of size 1, which export would take for static."""
    example = leaf.example
    if not isinstance(example, torch.Tensor) or not isinstance(leaf.dims, (Mapping, tuple, list)):
        return example
    for axis, dim in leaf.dims.items() if isinstance(leaf.dims, Mapping) else enumerate(leaf.dims):
        dynamic = hasattr(dim, "min") and getattr(getattr(dim, "type", None), "name", None) != "STATIC"
        if (
            dynamic
            and isinstance(axis, int)
            and -example.ndim <= axis < example.ndim
            and example.shape[axis] == 1
        ):
            example = torch.cat([example, example], axis)
    return example


def declared_inputs(program: ExportedProgram) -> list[Any]:
    """The fake tensor, size or literal for each flat input."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    return [
        getattr(spec.arg, "value", node.meta.get("val"))
        for spec, node in pairs
        if spec.kind == InputKind.USER_INPUT
    ]


def squeezed_sizes(program: ExportedProgram) -> list[Any]:
    """The sizes, as expressions, at which a squeeze gives another rank than the rest of the program was traced for."""
    found = []
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            is_last = module is program.graph_module and all(user.op == "output" for user in node.users)
            if rules.is_squeeze(node.target) and not (is_last and node.users):
                args = fx.map_arg(node.args, lambda operand: operand.meta.get("val"))
                sizes = rules.squeezed_sizes(args) if torch.is_tensor(args[0]) else []
                found += [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
    return found


def lowest_sizes(program: ExportedProgram, small: SmallSizes | None) -> dict[Any, int]:
    """For each symbol whose range starts at 2 or below, whether the graph holds from 0, from 1 or from 2 up.

    Without ``small`` the program is all that there is of the model, and torch lets a size of 1 into it too.
    """
    declared = declared_inputs(program)
    sizes = [
        size for val in declared for size in getattr(val, "shape", [val]) if isinstance(size, torch.SymInt)
    ]
    ranges = program.range_constraints
    starts = {s: ranges[s].lower if s in ranges else 2 for s in free_symbols(sizes)}
    if small is None:
        small = SmallSizes(not_one={*squeezed_sizes(program)})
    return {
        symbol: 2 if symbol in small.not_one else 1 if start > 0 or symbol in small.not_zero else 0
        for symbol, start in starts.items()
        if start <= 2
    }


def assume_reads(
    small: SmallSizes, sizes: dict[Any, Any], results: dict[fx.Node, Any], symbols: Symbols
) -> None:
    """Leaves guards, on our ``sizes`` for export's symbols, so that what the model was told about sizes stays true."""
    for guard in small.guards:
        if guard.free_symbols <= sizes.keys():
            bool(evaluate(guard, sizes))
    # Export also simplifies shapes: it tells the model that x[:2] has 2 rows. Ours are inferred from 1 up.
    own = {symbol: size.node.expr for symbol, size in sizes.items()}
    pairs: set[tuple[Any, Any]] = set()
    for node, result in results.items():
        told, val = node.meta.get("val"), result.node.meta.get("val") if isinstance(result, Value) else None
        if torch.is_tensor(told) and torch.is_tensor(val) and shape_of(told) in small.shapes_read:
            pairs.update(zip(shape_of(told), shape_of(val)))
    # The other sizes stay the example's, since two forms of one expression need not cancel.
    example = dict(symbols.env.backed_var_to_val)
    for told, inferred in pairs:
        if not sympy.sympify(told).free_symbols <= own.keys():
            continue  # it depends on data
        gap = sympy.sympify(told).xreplace(own) - inferred
        is_unknown = not gap.free_symbols <= example.keys()  # torch 2.11 makes up a size for such a slice
        for symbol, size in sizes.items():
            if is_unknown or own[symbol] in gap.free_symbols:
                if _differs(gap, example | {own[symbol]: 1}):
                    torch._check(size >= 2)
                if _differs(gap, example | {own[symbol]: 0}):
                    symbols.may_be_empty.discard(own[symbol])


def _differs(gap: Any, sizes: dict[Any, Any]) -> bool:
    try:
        return bool(gap.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()}) != 0)
    except ZeroDivisionError:
        return True
