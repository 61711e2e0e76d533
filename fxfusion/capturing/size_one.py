"""Dynamic sizes of 1. Export assumes that there are none, so it silently takes the other arm of ``if n == 1``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fxfusion.capturing import trials
from fxfusion.capturing.inputs import Leaf
from fxfusion.support.comparison import difference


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


def symbols_that_cannot_be_one(model: nn.Module, program: ExportedProgram) -> set[Any]:
    """Runs the model and the program with sizes cut down to 1, and gives the symbols for which they differ."""
    declared = declared_inputs(program)
    examples = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
    sizes: list[Any] = [
        size for val in declared for size in getattr(val, "shape", [val]) if isinstance(size, torch.SymInt)
    ]
    known = {
        symbol: value for size in sizes for symbol, value in size.node.shape_env.backed_var_to_val.items()
    }
    symbols = {symbol: known[symbol] for size in sizes for symbol in size.node.expr.free_symbols}
    if not symbols or not trials.can_run(model, program):
        return set()
    exported = program.module(check_guards=False)
    candidates = [
        s
        for s in sorted(symbols, key=str)
        if s not in program.range_constraints or program.range_constraints[s].lower <= 2
    ]

    def agree(ones: set[Any]) -> bool | None:
        """None if either of the two fails."""
        flat = [
            _cut(example, val, symbols | dict.fromkeys(ones, 1)) for example, val in zip(examples, declared)
        ]
        calls = [program.call_spec.in_spec.unflatten(flat)]
        try:
            return difference(*(trials.answers(module, calls) for module in (model, exported))) is None
        except Exception:
            return None

    unfit: set[Any] = set()
    for symbol in candidates:
        verdict = agree({symbol})
        # Export may give the batch of the ids and of their mask two symbols, which cannot shrink apart.
        if verdict is None and len(alike := {s for s in candidates if symbols[s] == symbols[symbol]}) > 1:
            verdict = agree(alike)
        unfit |= set() if verdict else {symbol}
    rest = set(candidates) - unfit
    return unfit if len(rest) < 2 or agree(rest) else set(candidates)


def _cut(example: Any, val: Any, values: dict[Any, int]) -> Any:
    def size_of(size: Any) -> Any:
        return int(size.node.expr.xreplace(values)) if isinstance(size, torch.SymInt) else size

    if not isinstance(example, torch.Tensor):
        return size_of(val) if isinstance(val, torch.SymInt) else example
    return trials.with_noise(example[tuple(slice(size_of(size)) for size in val.shape)].contiguous())
