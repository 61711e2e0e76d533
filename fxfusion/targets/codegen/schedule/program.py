"""A region's blueprint, formed and scheduled call by call."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import op_name
from fxfusion.shapes.symbols import solve_linear
from fxfusion.targets.codegen.blueprint import Blueprint, Type
from fxfusion.targets.codegen.formats import FORMATS
from fxfusion.targets.codegen.forms.calls import Symbols, formed
from fxfusion.targets.codegen.forms.table import require
from fxfusion.targets.codegen.ir.jobs import Cpu
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Size, dense_strides, example
from fxfusion.targets.codegen.ir.steps import Kernel, Loops
from fxfusion.targets.codegen.ir.tensors import InMemory, Tensor, constant, moved
from fxfusion.targets.codegen.schedule.buffers import Buffers
from fxfusion.targets.codegen.schedule.layouts import planar_convs
from fxfusion.targets.codegen.schedule.products import panels_of_matrix
from fxfusion.targets.codegen.schedule.scheduler import Scheduler
from fxfusion.targets.codegen.schedule.tables import from_panels, is_table, is_tied
from fxfusion.targets.codegen.schedule.weights import shared


class Port(NamedTuple):
    """An input or an output."""

    shape: list[Size]
    strides: list[Size] | None  # None for an input that only tells a size
    dtype: torch.dtype


class Program:
    """Raises Refused if a call has no form."""

    def __init__(self, cpu: Cpu, blueprint: Blueprint, constants: Sequence[torch.Tensor]) -> None:
        graph = blueprint.module.graph
        groups = {node: blueprint.groups[node.name] for node in graph.nodes if node.name in blueprint.groups}
        self._types, self.symbols = blueprint.types, Symbols(blueprint.examples)
        self._scheduler = scheduler = Scheduler(cpu, blueprint.threads, groups)
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.readings: dict[
            Any, tuple[int, int, int, int]
        ] = {}  # for each symbol: input, axis, scale and offset
        placeholders = graph.find_nodes(op="placeholder")
        count = len(placeholders) - len(constants)
        self._made: dict[fx.Node, Any] = {node: self._input(node) for node in placeholders[:count]}
        require(
            self.readings.keys() == self.symbols.keys(),
            "a dynamic size cannot be read from any of its inputs",
        )
        self._made |= {
            node: self._constant(node, plain) for node, plain in zip(placeholders[count:], constants)
        }
        scheduler.planar = planar_convs(graph, self._example_shape, cpu)
        for node in graph.nodes:
            # Any other call gives a size, which is worked out from its formula.
            if node.op == "call_function" and isinstance(self._types.get(node.name), (Type, list)):
                self._made[node] = self._call(node)
        for node in leaves(graph.output_node().args):
            self._output(self._made[node])
        self.constants = [scheduler.constant(self._made[node]) for node in placeholders[count:]]
        self.steps, self.needs, self.buffers = scheduler.steps, scheduler.needs, Buffers(scheduler.steps)

    @property
    def kernels(self) -> set[str]:
        steps = [step for step in self.steps if isinstance(step, Kernel)]
        helpers = (
            name for step in steps for panels in step.weights for name in FORMATS[panels.format].kernels
        )
        by_rows = (each.name for step in self.steps if isinstance(step, Loops) for each in step.kernels)
        return {*(step.name for step in steps), *by_rows, *helpers}

    @property
    def groups_apart(self) -> dict[Any, list[list[str]]]:
        """The fused groups that no single step computes, each with the ops of each of its steps."""
        groups, found = self._scheduler.groups, defaultdict(list)
        for step in self.steps:
            for group in dict.fromkeys(groups[call] for call in step.calls if call in groups):
                found[group].append(sorted(call for call in step.calls if groups.get(call) == group))
        return {
            group: [
                [op_name(call) for call in calls if call.target is not operator.getitem] for calls in steps
            ]
            for group, steps in found.items()
            if len(set().union(*steps)) > max(map(len, steps))
        }

    def _example_shape(self, node: fx.Node) -> list[int]:
        if node in self._made:
            return [*map(example, self._made[node].shape)]
        first = next(iter(leaves(self._types.get(node.name))), None)
        return [*map(example, self.symbols.sizes(first.shape))] if isinstance(first, Type) else []

    def _input(self, node: fx.Node) -> Tensor:
        described, place = self._types[node.name], len(self.inputs)
        for axis, size in enumerate(described.shape):
            if not isinstance(size, int) and (linear := solve_linear(size)):
                self.readings.setdefault(linear[0], (place, axis, *linear[1:]))
        shape = self.symbols.sizes(described.shape)
        is_known = all(
            getattr(each, "free_symbols", set()) <= self.symbols.keys() for each in described.strides
        )
        # An input that is laid out otherwise is copied, which an expanded one would have no room for.
        strides = self.symbols.sizes(described.strides) if is_known else dense_strides(shape)
        if not is_apart([*map(example, shape)], [*map(example, strides)]):
            strides = dense_strides(shape)
        is_read = any(op_name(user) != "sym_size" for user in node.users)
        self.inputs.append(Port(shape, strides if is_read else None, described.dtype))
        self._scheduler.needs += shape
        return InMemory(shape, described.dtype, Address(Buffer(described.dtype, place=place)), strides)

    def _constant(self, node: fx.Node, plain: torch.Tensor) -> Tensor:
        s, x = self._scheduler, constant(shared(plain) if is_table(plain, node) else plain)
        if is_tied(plain, node):
            s[x].rule = from_panels(panels_of_matrix(s, x), plain.shape[1])
        return x

    def _operand(self, leaf: Any) -> Any:
        if not isinstance(leaf, fx.Node):
            return leaf
        return self._made[leaf] if leaf in self._made else self.symbols.sizes([self._types[leaf.name]])[0]

    def _call(self, node: fx.Node) -> Any:
        s, types = self._scheduler, self._types[node.name]
        if node.target is operator.getitem:
            made = self._made[node.args[0]][node.args[1]]  # type: ignore[index]
        else:
            made, needs = formed(node, types, self.symbols, self._operand)
            s.needs += needs
        if isinstance(made, Tensor) and made.shape != (shape := self.symbols.sizes(types.shape)):
            made = moved(made, shape, lambda index: index)
        s.schedule(node, made)
        return made

    def _output(self, x: Tensor) -> None:
        s, place, strides = self._scheduler, len(self.inputs) + len(self.outputs), dense_strides(x.shape)
        self.outputs.append(Port(x.shape, strides, x.dtype))
        s.fresh, s.call = None, s[x].call
        start, own = s.found(x) or (None, [])
        is_dense = all(size == 1 or a == b for size, a, b in zip(x.shape, own, strides))
        if start and is_dense and (start.offset, start.buffer.size, start.buffer.place) == (0, x.numel, None):
            start.buffer.place = place  # whatever computes it writes straight into the output
        else:
            s.copied(x, range(x.ndim), Buffer(x.dtype, x.numel, place))


def is_apart(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """True if no two elements share memory."""
    reach = 1
    for stride, size in sorted(zip(strides, shape)):
        if (size > 1 and stride < reach) or not stride:
            return False
        reach += (size - 1) * stride
    return True
