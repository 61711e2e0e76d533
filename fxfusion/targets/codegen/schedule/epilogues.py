"""Has a kernel finish the pointwise calls that follow it, on each block of its result."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxfusion.errors import Refused
from fxfusion.targets.codegen.ir.expressions import (
    A,
    Apply,
    Element,
    Expression,
    Literal,
    Op,
    OwnElement,
    Variable,
    opened,
)
from fxfusion.targets.codegen.ir.jobs import Job, Product, Result
from fxfusion.targets.codegen.ir.loops import Assign, Loop
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Size, atom, atoms_in, dense_strides, dot, split_off, unravel
from fxfusion.targets.codegen.ir.steps import Kernel
from fxfusion.targets.codegen.schedule.body import Body
from fxfusion.targets.codegen.schedule.lazy import Lazy
from fxfusion.targets.codegen.schedule.loops import RowBody, innermost


class Fresh:
    """The last kernel of a fused group, whose result can still be changed before it is stored."""

    def __init__(self, step: Kernel, rows: Size, call: fx.Node) -> None:
        assert step.result and step.result.data
        self.step, self.result, self.address = step, step.result, step.result.data
        self.rows, self.call = rows, call
        self._heirs: set[fx.Node] = set()  # the calls so far that depend on it

    def inherits(self, call: fx.Node) -> bool:
        if is_heir := call is self.call or not self._heirs.isdisjoint(call.all_input_nodes):
            self._heirs.add(call)
        return is_heir

    def is_only_heir(self, x: Lazy) -> bool:
        """True if nothing but x still needs the result."""
        heirs = self._heirs
        return x.call in heirs and all(
            user in heirs and user <= x.call for heir in heirs - {x.call} for user in heir.users
        )

    def take(self, x: Lazy) -> tuple[Address, list[Size]] | None:
        """Makes x the result, if it can. Gives where that lies, and its strides."""
        result, job = self.result, self.step.job
        if not x.cost or not self.is_only_heir(x) or result.epilogue:
            return None
        has_halves = x.numel * 2 == self.rows * result.stride and _has_whole_halves(job)
        columns = result.stride // 2 if has_halves else result.stride
        if x.numel != self.rows * columns:
            return None
        try:
            loop, formula = _finishing(x, self.address.buffer, result.stride, columns, has_halves)
        except Refused:
            return None
        is_plain = (result.low, result.high, result.residual) == (-math.inf, math.inf, None)
        if has_halves or not is_plain or not _finish_in_registers(result, formula, loop):
            result.epilogue = loop
        if has_halves and isinstance(job, Product):
            job.halves = True
        self.step.calls |= loop.calls
        self._heirs = {x.call}
        strides = dense_strides(x.shape, x.order)
        for axis in [axis for axis in x.order if x.shape[axis] != 1][: len(loop.extents)]:
            strides[axis] *= 1 + has_halves
        return self.address, strides


def _has_whole_halves(job: Job) -> bool:
    if not isinstance(job, Product):
        return False
    return job.groups == 1 and type(job.columns) is int and job.columns % (2 * job.weights.width) == 0


@dataclass
class _EpilogueBody(RowBody):
    """Reads a kernel's own result from the block that the kernel hands over."""

    result: Any = None  # its buffer
    # The elements that a column may read, by offset.
    own: dict[Size, OwnElement] = field(default_factory=dict)

    def load(self, address: Address) -> Variable:
        if address.buffer is not self.result:
            return super().load(address)
        if address.offset not in self.own:
            raise Refused("it reads other elements of the result than its own")
        return self.let(torch.float32, A, self.own[address.offset])


def _finishing(
    x: Lazy, result: Buffer, stride: Size, columns: Size, has_halves: bool
) -> tuple[Loop, Expression]:
    """Turns a kernel's result into x, in place. Also gives the value of one element. Raises Refused."""
    axes = [axis for axis in x.order if x.shape[axis] != 1]
    cuts = (cut for cut in range(len(axes) + 1) if math.prod(x.shape[axis] for axis in axes[cut:]) == columns)
    if (cut := next(cuts, None)) is None or x.branches > 1 or x.dtype != torch.float32:
        raise Refused("it does not keep the rows of the result")
    loop, values = Loop([x.shape[axis] for axis in axes[:cut]]), []
    first = dot(loop.counters, dense_strides(loop.extents)) * stride + atom("j")
    own = {first + shift: OwnElement(shift) for shift in (0, columns)[: 1 + has_halves]}

    def write(body: Body, j: Size) -> None:
        index = dict(zip(axes, [*loop.counters, *unravel(j, [x.shape[axis] for axis in axes[cut:]])]))
        values.append(x.at(body, [index.get(axis, 0) for axis in range(x.ndim)]))
        body.inner.append(Assign(OwnElement(), values[-1]))

    ends = atom("j0", low=None), atom("j1", low=None)
    loop.statements = innermost(loop, write, columns, ends=ends, make=_EpilogueBody, result=result, own=own)
    return loop, values[0]


def _finish_in_registers(result: Result, value: Expression, loop: Loop) -> bool:
    """Every kernel can do clamp(result + residual). Sets those fields, if the value is no more than that."""
    bounds, residual, pitch = {Op.AT_MOST: math.inf, Op.AT_LEAST: -math.inf}, None, 0
    for op in bounds:
        match opened(value):
            case Apply(found, (inner, Literal(bound))) if found is op and bound == bound:
                value, bounds[op] = inner, bound
    match opened(value):
        case Apply(Op.ADD, terms):
            value, other = sorted(terms, key=lambda term: isinstance(opened(term), Element))
            if (
                not isinstance(element := opened(other), Element)
                or element.address.buffer.dtype != torch.float32
            ):
                return False
            pitch, rest = loop.by_row(element.address.offset)
            step, start = split_off(rest, atom("j"))
            if step != 1 or any(each.is_index for each in atoms_in(start + pitch)):
                return False
            residual = Address(element.address.buffer, start)
    if not isinstance(opened(value), OwnElement):
        return False
    result.high, result.low = bounds.values()
    result.residual, result.residual_stride = residual, pitch
    return True
