"""A tensor as the schedule has it so far. Nothing is computed until a loop or a kernel needs it in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfusion.targets.codegen.ir.expressions import Element, Scalar, in_loops, opened
from fxfusion.targets.codegen.ir.memory import Address
from fxfusion.targets.codegen.ir.sizes import Index, Size, atoms_in, counter, dot, example, split_off
from fxfusion.targets.codegen.ir.tensors import Order, Tensor
from fxfusion.targets.codegen.schedule.body import Body, Undecided

Rule = Callable[[Body, Index], Scalar]


@dataclass(eq=False)
class Lazy:
    shape: list[Size]
    dtype: torch.dtype  # as a loop has it
    rule: Rule
    order: Order  # in which it is cheapest to walk
    cost: int = 0  # of one element, in simple operations beyond a load
    depth: int = 0  # of rules that call rules
    branches: int = 1  # how many loops it takes
    age: int = 0  # the last step that it reads
    call: Any = None  # the graph's node
    unstored: Tensor | None = None  # what it is, for as long as its rule computes that

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    def at(self, body: Body, index: Index) -> Scalar:
        key = self, *(index := [0 if size == 1 else i for size, i in zip(self.shape, index)])
        if key not in body.known:
            body.known[key] = self.rule(body, index)
            body.calls.update({self.call: None} if self.depth and self.call else {})
        return body.known[key]

    def become(self, other: Lazy) -> None:
        """From now on everything that reads this tensor reads the other, which is equal to it."""
        vars(self).update(vars(other), call=self.call)

    def located(self) -> tuple[Address, list[Size]] | None:
        """The first element and the strides, if the tensor is a view of memory. That may be narrower than it."""
        index = [counter(f"i{axis}", size) for axis, size in enumerate(self.shape)]
        try:
            element = opened(self.at(Body(), index))
        except Undecided:
            return None
        if not isinstance(element, Element):
            return None
        (buffer, rest), strides = element.address, []
        for i in index:
            stride, rest = split_off(rest, i)
            strides.append(stride)
        is_plain = not any(each.is_index for size in (rest, *strides) for each in atoms_in(size))
        return (Address(buffer, rest), strides) if is_plain else None


def loaded(address: Address, shape: Index, strides: Index, age: int = 0, order: Order | None = None) -> Lazy:
    def load(body: Body, index: Index) -> Scalar:
        return body.load(Address(address.buffer, address.offset + dot(index, strides)))

    if order is None:
        order = sorted(range(len(shape)), key=lambda axis: -example(strides[axis]) or -math.inf)
    return Lazy(list(shape), in_loops(address.buffer.dtype), load, order, age=age)


def derived(
    x: Tensor, sources: Sequence[Lazy], rule: Rule, cost: int = 0, order: Order | None = None
) -> Lazy:
    return Lazy(
        x.shape,
        in_loops(x.dtype),
        rule,
        range(x.ndim) if order is None else order,
        cost=cost + sum(source.cost for source in sources),
        depth=1 + max((source.depth for source in sources), default=0),
        branches=math.prod(source.branches for source in sources),
        age=max((source.age for source in sources), default=0),
        unstored=x,
    )
