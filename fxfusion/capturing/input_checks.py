"""Derives the checks on a module's inputs from what its graph assumes."""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fxfusion.capturing.inputs import Leaf
from fxfusion.capturing.interface import Check, LiteralCheck, SizeRules, TensorCheck
from fxfusion.ir import aliasing, effects
from fxfusion.ir.desc import TensorDesc, has_order
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.shapes.layouts import axis_order
from fxfusion.shapes.queries import inputs_to_lay_out
from fxfusion.shapes.symbols import solve_linear
from fxfusion.support.torch_internals import PythonPrinter


def input_checks(graph: Graph, found: list[Leaf], allows_grad: bool = True) -> tuple[list[Check], SizeRules]:
    names = graph.inference.symbols.names if graph.inference else {}
    # Export drops a .contiguous() that the example did not need, so where layouts matter the input's does too.
    observed = graph.sealed and any(
        "operand_layouts" in node.meta and not effects.is_random(node) and "bodies" not in node.meta
        for node in graph.calls(None)
    )
    shared = aliasing.INPUTS in graph.pinned or (
        observed and aliasing.INPUTS in aliasing.returned_buffers(graph)
    )
    queries = {id(node.meta["val"]) for node in inputs_to_lay_out(graph)}
    checks: list[Check] = []
    for leaf in found:
        if not leaf.is_input:
            checks.append(LiteralCheck(leaf.label, leaf.example))
        elif isinstance(leaf.val, torch.Tensor):
            desc = TensorDesc.of(leaf.val, names)
            order = axis_order(leaf.val) if observed or shared else None
            order = order if order and has_order(leaf.val, order) and leaf.layout_matters else None
            order = axis_order(leaf.val) if id(leaf.val) in queries else order
            if leaf.layout_is_read:
                order = axis_order(leaf.val)
            may_copy = not shared and not leaf.layout_is_read
            checks.append(
                TensorCheck(leaf.label, desc.shape, desc.dtype, desc.device, order, may_copy, allows_grad)
            )
        else:
            checks.append(Check(leaf.label))
    return checks, _size_rules(
        graph, found
    ) if graph.inference and not graph.inference.borrowed else SizeRules()


def _takes_empty(graph: Graph, symbols: set[sympy.Symbol]) -> set[sympy.Symbol]:
    """Those that every kernel takes at 0. torch's ops and the model's own do, and oneDNN's take an empty batch."""
    for node in (node for part in graph.with_bodies() for node in part.calls(None)):
        is_models = "origin" not in node.meta and node.op != "call_module"
        if (
            is_models
            or effects.is_aten(node)
            or node.target is operator.getitem
            or "takes_empty" in node.meta
        ):
            continue
        is_onednn = getattr(node.target, "namespace", None) == "mkldnn"
        for operand in (each for each in node.all_input_nodes if "takes_empty" not in each.meta):
            if not torch.is_tensor(val := operand.meta.get("val")) or free_unbacked_symbols(val):
                return set()
            symbols = symbols - set(free_symbols(tuple(val.shape[1:] if is_onednn else val.shape)))
    return symbols


def _divisors(guard: sympy.Basic) -> set[sympy.Symbol]:
    """The symbols that a guard may divide by."""
    return {s for call in guard.atoms(sympy.Function) for arg in call.args[1:] for s in arg.free_symbols}


def _size_rules(graph: Graph, found: list[Leaf]) -> SizeRules:
    assert graph.inference
    symbols, printer, rules = graph.inference.symbols, PythonPrinter(), SizeRules()
    places: list[tuple[str, str, Any]] = []
    for index, leaf in enumerate(found):
        if isinstance(leaf.val, SYMBOLIC):
            places.append((f"inputs[{index}]", leaf.label, leaf.val))
        elif isinstance(leaf.val, torch.Tensor):
            places += [
                (f"inputs[{index}].shape[{axis}]", f"{leaf.label}.shape[{axis}]", size)
                for axis, size in enumerate(leaf.val.shape)
            ]
    # _expr is the size as it was declared, before any guard equated it with another.
    declared: list[Any] = [
        (code, label, size.node._expr) for code, label, size in places if isinstance(size, SYMBOLIC)
    ]
    for code, label, expression in declared:
        linear = solve_linear(expression)
        if linear and str(linear[0]) not in rules.definitions:
            symbol, scale, offset = linear
            rules.definitions[str(symbol)] = (
                code if symbol == expression else f"({code} - {offset}) // {scale}"
            )
            if symbol == expression:
                continue
        rules.conditions.append(
            (f"{code} == {printer.doprint(expression)}", f"{label} == {expression.xreplace(symbols.names)}")
        )
    guards: list[Any] = [guard.expr for guard in symbols.env.guards]
    if symbols.may_be_empty:
        divisors = {symbol for guard in guards for symbol in _divisors(guard)}
        waived = {sympy.Ge(symbol, 1) for symbol in _takes_empty(graph, symbols.may_be_empty - divisors)}
        guards = [guard for guard in guards if guard not in waived]
    for guard in dict.fromkeys(guards):
        if guard is not sympy.true and all(str(symbol) in rules.definitions for symbol in guard.free_symbols):
            rules.conditions.append((printer.doprint(guard), printer.doprint(guard.xreplace(symbols.names))))
    return rules
