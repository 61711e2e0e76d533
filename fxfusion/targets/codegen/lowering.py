"""Turns a region's calls into steps. It decides which tensors are stored, and which kernel takes an epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from fxfusion.support.errors import Refused
from fxfusion.targets.codegen import loops
from fxfusion.targets.codegen.compiler import Cpu
from fxfusion.targets.codegen.program import Kernel, Loops, Step
from fxfusion.targets.codegen.scalars import Address, Buffer, Scalar
from fxfusion.targets.codegen.sizes import Size, atom, atoms_in, dense_strides, split_off
from fxfusion.targets.codegen.tensors import Tensor, in_memory

MAX_DEPTH = 40
MAX_BRANCHES = 64
MAX_COST = 200
RECOMPUTED_COST = 1  # of a tensor that several calls read
RECOMPUTED_COST_IN_GROUP = 12
ADD, AT_LEAST, AT_MOST = "{} + {}", "at_least({}, {})", "at_most({}, {})"


@dataclass
class Fresh:
    """The last kernel of a fused group, whose result can still be changed before it is stored."""

    step: Kernel
    result: dict[str, Any]  # its Result in jobs.h
    rows: Size
    columns: Size
    call: fx.Node
    heirs: set[fx.Node] = field(default_factory=set)  # the calls so far that depend on it


class Lowering:
    def __init__(self, cpu: Cpu, groups: dict[fx.Node, Any], is_trial: bool = False) -> None:
        self.cpu, self.groups, self.is_trial = cpu, groups, is_trial
        self.steps: list[Step] = []
        self.fresh: Fresh | None = None
        self.needs: list[Size] = []  # where one of these is not positive, torch must run, if only to raise
        self.uses_dots = False
        self.masks: dict[Tensor, Tensor] = {}  # as attention reads them
        self.narrowed: dict[Any, Tensor] = {}  # as int8 convs read them, by the tensor and its range
        # The call in hand, and what inference says of its result or results.
        self.call: Any = None
        self.shape: Any = None
        self.dtype: Any = None

    def begin(self, call: fx.Node, shape: Any, dtype: Any) -> None:
        self.call, self.shape, self.dtype = call, shape, dtype
        if self.fresh and not self.is_grouped_with(self.fresh.call):
            self.fresh = None

    def is_grouped_with(self, other: Any) -> bool:
        return self.call in self.groups and self.groups[self.call] == self.groups.get(other)

    def end(self, x: Tensor) -> None:
        """Stores the result of the call in hand, unless its readers had better compute it themselves."""
        x.call = x.call or self.call
        is_heir = self.inherits()
        if x.depth > MAX_DEPTH or x.branches > MAX_BRANCHES or x.cost > MAX_COST:
            self.stored(x)
        elif self.call in self.groups and not all(map(self.is_grouped_with, self.call.users)):
            self.stored(x) if is_heir or x.cost > RECOMPUTED_COST else None
        elif len(self.call.users) > 1 and not is_heir:
            self.shared(x)

    def inherits(self) -> bool:
        if self.fresh and (
            self.call is self.fresh.call or not self.fresh.heirs.isdisjoint(self.call.all_input_nodes)
        ):
            self.fresh.heirs.add(self.call)
            return True
        return False

    def shared(self, x: Tensor) -> Tensor:
        """For a tensor that is read more than once. One number for each row is computed outside the inner loop."""
        limit = RECOMPUTED_COST_IN_GROUP if self.is_grouped_with(x.call) else RECOMPUTED_COST
        return x if x.cost <= limit or x.shape[-1:] == [1] else self.stored(x)

    def stored(self, x: Tensor) -> Tensor:
        if not x.depth or self.absorb(x):
            return x
        if found := x.located():  # a view needs no copy, and forgets the rules that it went through
            return x.become(replace(in_memory(found[0], x.shape, found[1], x.age), order=x.order))
        return x.become(self.copied(x, x.order))

    def equate(self, shape: Sequence[Size], other: Sequence[Size]) -> None:
        """Sizes that the inputs' rules make equal may be spelt differently, and may differ where a size is 1."""
        self.needs += [gap for a, b in zip(shape, other) if a != b for gap in (a - b + 1, b - a + 1)]

    def copied(self, x: Tensor, order: Sequence[int], buffer: Buffer | None = None) -> Tensor:
        buffer = buffer or Buffer(x.dtype, x.numel)
        if not self.is_trial:
            self.run(loops.storing(x, buffer, order))
        return in_memory(Address(buffer), x.shape, dense_strides(x.shape, order), len(self.steps))

    def reduced(self, x: Tensor, axis: int, how: loops.Reduction, dtype: torch.dtype) -> Tensor:
        shape = [1 if each == axis else size for each, size in enumerate(x.shape)]
        buffer = Buffer(dtype, math.prod(shape))
        if not self.is_trial:
            self.run(loops.reducing(x, axis, how, buffer), own=True)
        result = in_memory(Address(buffer), shape, dense_strides(shape, x.order), len(self.steps))
        result.order = x.order
        return result

    def run(self, loop: loops.Loop, own: bool = False) -> None:
        loop.calls |= {self.call: None} if own or not loop.calls else {}
        if self.fresh and self.fresh.result["data"].buffer in loop.operands:
            self.fresh = None
        if self.steps and isinstance(last := self.steps[-1], Loops) and last.can_take(loop):
            last.loops.append(loop)
        else:
            self.steps.append(Loops([loop]))

    def locate(self, x: Tensor, order: Sequence[int] | None = None) -> tuple[Address, list[Size]]:
        """Where a kernel finds x, with the last axis of ``order`` dense. It is copied to that order if need be."""
        order = range(x.ndim) if order is None else order
        self.absorb(x)
        found = x.located()
        if not found or (found[1][order[-1]] != 1 and x.shape[order[-1]] != 1):
            copy = self.copied(x, order)
            found = (copy if x.constant else x.become(copy)).located()
        assert found
        return found

    def result(self, rows: Size, columns: Size, bias: Address | None) -> dict[str, Any]:
        data = Address(Buffer(torch.float32, rows * columns))
        return {"data": data, "stride": columns, "bias": bias, "low": -math.inf, "high": math.inf}

    def launch(self, step: Kernel, result: dict[str, Any] | None = None, rows: Size = 0) -> int:
        """With ``result``, the calls that follow in the same group may become its epilogue."""
        step.calls[self.call] = None
        self.steps.append(step)
        self.fresh = result and Fresh(step, result, rows, result["stride"], self.call)  # type: ignore[assignment]
        return len(self.steps)

    def is_only_heir(self, x: Tensor) -> bool:
        """True if nothing but x still needs the fresh result."""
        heirs = self.fresh.heirs if self.fresh else set()
        if x.call not in heirs:
            return False
        return all(user in heirs and user <= x.call for heir in heirs - {x.call} for user in heir.users)

    def absorb(self, x: Tensor) -> bool:
        """Has the fresh kernel compute x in place of its own result, if it can."""
        fresh = self.fresh
        if not fresh or not x.cost or not self.is_only_heir(x) or fresh.result.get("epilogue"):
            return False
        result, job = fresh.result, fresh.step.job
        has_halves = fresh.step.name == "product" and x.numel * 2 == fresh.rows * fresh.columns
        columns = fresh.columns // 2 if has_halves else fresh.columns
        if x.numel != fresh.rows * columns or (has_halves and not _has_whole_halves(job)):
            return False
        try:
            loop, formula = loops.finishing(x, result["data"].buffer, result["stride"], columns, has_halves)
        except Refused:
            return False
        is_plain = result["low"] == -math.inf and result["high"] == math.inf and "residual" not in result
        result |= (is_plain and not has_halves and _in_registers(formula, loop)) or {"epilogue": loop}
        job |= {"halves": True} if has_halves else {}
        fresh.step.calls |= loop.calls
        self.steps.remove(fresh.step)
        self.steps.append(fresh.step)  # after whatever the epilogue reads
        strides = dense_strides(x.shape, x.order)
        for axis in [axis for axis in x.order if x.shape[axis] != 1][: len(loop.extents)]:
            strides[axis] *= 1 + has_halves
        x.become(in_memory(result["data"], x.shape, strides, len(self.steps)))
        fresh.heirs = {x.call}
        return True


def _has_whole_halves(job: dict[str, Any]) -> bool:
    columns = job["columns"]
    return job["groups"] == 1 and type(columns) is int and columns % (2 * job["weights"]["width"]) == 0


def _in_registers(formula: Scalar, loop: loops.Loop) -> dict[str, Any] | None:
    """The fields of a Result, if the formula is no more than clamp(result + residual), which every kernel can do."""
    fields: dict[str, Any] = {}
    for name, spelling in (("high", AT_MOST), ("low", AT_LEAST)):
        if formula.formula == spelling and formula.operands[1].formula == "literal":
            formula, (fields[name],) = formula.operands[0], formula.operands[1].operands
    if formula.formula == ADD:
        formula, other = sorted(formula.operands, key=lambda each: each.formula == "load")
        if other.formula != "load":
            return None
        pitch, rest = loop.by_row(other.operands[0].offset)
        step, start = split_off(rest, atom("j"))
        if step != 1 or any(each.is_index for each in atoms_in(start + pitch)):
            return None
        fields |= {"residual": Address(other.operands[0].buffer, start), "residual_stride": pitch}
    is_own = formula.formula == "{}" and formula.operands[0].text.startswith("row[")
    return fields if is_own and not any(value != value for value in fields.values()) else None
