"""Dynamic sizes of 1 and 0. Export assumes that there are none, and silently takes the other arm of ``if n == 1``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fxfusion.capturing import trials
from fxfusion.capturing.inputs import Leaf
from fxfusion.shapes import rules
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


def lowest_sizes(model: nn.Module | None, program: ExportedProgram) -> dict[Any, int]:
    """For each symbol whose range starts at 2 or below, whether the program holds from 0, from 1 or from 2 up.

    torch's own checks let a size of 1 into a range that starts at 2, and so do ours where the answer is right.
    """
    declared = declared_inputs(program)
    sizes: list[Any] = [
        size for val in declared for size in getattr(val, "shape", [val]) if isinstance(size, torch.SymInt)
    ]
    symbols = sorted({symbol for size in sizes for symbol in size.node.expr.free_symbols}, key=str)
    starts = {s: program.range_constraints[s].lower if s in program.range_constraints else 2 for s in symbols}
    ones, zeros = ([s for s in symbols if starts[s] <= limit] for limit in (2, 0))
    if model is None or not ones or not trials.can_run(model, program):
        squeezed = squeezed_sizes(program) if ones else []
        return {s: 2 if s in squeezed else 0 if s in zeros and model is None else 1 for s in ones}
    known = sizes[0].node.shape_env.backed_var_to_val
    trial = _Trial(model, program, {symbol: known[symbol] for symbol in symbols})
    fit_one = trial.fitting(ones, 1)
    fit_zero = trial.fitting([s for s in zeros if s in fit_one], 0)
    return {s: 0 if s in fit_zero else 1 if s in fit_one else 2 for s in ones}


class _Trial:
    """Runs the model and the program on the example, with some sizes cut down."""

    def __init__(self, model: nn.Module, program: ExportedProgram, example_sizes: dict[Any, int]) -> None:
        self._modules = model, program.module(check_guards=False)
        self._spec, self._sizes = program.call_spec.in_spec, example_sizes
        self._inputs = list(zip(self._spec.flatten_up_to(program.example_inputs), declared_inputs(program)))
        self._verdicts: dict[tuple[frozenset[Any], int], bool | None] = {}

    def _agree(self, symbols: set[Any], size: int) -> bool | None:
        """None if either of the two fails."""
        key = frozenset(symbols), size
        if key not in self._verdicts:
            sizes = self._sizes | dict.fromkeys(symbols, size)
            calls = [self._spec.unflatten([_cut(example, val, sizes) for example, val in self._inputs])]
            try:
                expected, actual = (trials.answers(module, calls) for module in self._modules)
                self._verdicts[key] = difference(expected, actual) is None
            except Exception:
                self._verdicts[key] = None
        return self._verdicts[key]

    def fitting(self, candidates: list[Any], size: int) -> set[Any]:
        """The symbols for which the two agree at this size."""
        fit = set()
        for symbol in candidates:
            verdict = self._agree({symbol}, size)
            if verdict is None:
                # Export may give the batch of the ids and of their mask two symbols, which cannot shrink apart.
                verdict = self._agree({s for s in candidates if self._sizes[s] == self._sizes[symbol]}, size)
            fit |= {symbol} if verdict else set()
        return fit if len(fit) < 2 or self._agree(fit, size) else set()


def _cut(example: Any, val: Any, values: dict[Any, int]) -> Any:
    def size_of(size: Any) -> Any:
        return int(size.node.expr.xreplace(values)) if isinstance(size, torch.SymInt) else size

    if not isinstance(example, torch.Tensor):
        return size_of(val) if isinstance(val, torch.SymInt) else example
    return trials.with_noise(example[tuple(slice(size_of(size)) for size in val.shape)].contiguous())
