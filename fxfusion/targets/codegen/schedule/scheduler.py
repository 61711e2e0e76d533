"""Turns tensors into steps. It decides which are stored, and which kernel takes an epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import fx

from fxfusion.ir.ops import op_name
from fxfusion.runtime.addresses import extent
from fxfusion.targets.codegen.ir.expressions import ROUNDINGS
from fxfusion.targets.codegen.ir.jobs import Cpu, Result
from fxfusion.targets.codegen.ir.memory import Address, Buffer, held_at
from fxfusion.targets.codegen.ir.sizes import Index, Size, dense_strides
from fxfusion.targets.codegen.ir.steps import Kernel, Loops, Member, Step
from fxfusion.targets.codegen.ir.tensors import InMemory, Order, Tensor, as_given
from fxfusion.targets.codegen.schedule import loops
from fxfusion.targets.codegen.schedule.epilogues import Fresh
from fxfusion.targets.codegen.schedule.lazy import Lazy, loaded
from fxfusion.targets.codegen.schedule.tasks import add_loop
from fxfusion.targets.codegen.schedule.transposing import transposing
from fxfusion.targets.codegen.schedule.weights import Constant

MAX_DEPTH = 40
MAX_BRANCHES = 64
MAX_COST = 200
RECOMPUTED_COST = 1  # of a tensor that several calls read
RECOMPUTED_COST_IN_GROUP = 12

Handler = TypeVar("Handler", bound=Callable[..., Lazy | Tensor])
_HANDLERS: dict[type[Tensor], Callable[..., Lazy | Tensor]] = {}


def schedules(kind: type[Tensor]) -> Callable[[Handler], Handler]:
    """The function takes the scheduler and a tensor, and gives its Lazy or another tensor that is equal to it."""
    return lambda handler: _HANDLERS.setdefault(kind, handler)  # type: ignore[return-value]


class Scheduler:
    """``scheduler[x]`` is the Lazy of a tensor, which is scheduled when it is first asked for."""

    def __init__(self, cpu: Cpu, threads: int, groups: dict[fx.Node, Any]) -> None:
        self.cpu, self.threads, self.groups = cpu, threads, groups
        self.planar: set[fx.Node] = set()  # the convs whose vectors run along pixels
        self.steps: list[Step] = []
        self.needs: list[Size] = []  # where one of these is not positive, torch must run, if only to raise
        self.call: Any = None  # the one in hand
        self.fresh: Fresh | None = None
        self.in_pieces: set[Buffer] = set()  # those that several steps write
        self._constants: dict[Tensor, Constant] = {}
        self._lazy: dict[Tensor, Lazy] = {}
        self._once: dict[Any, Any] = {}

    def __getitem__(self, x: Tensor) -> Lazy:
        if x not in self._lazy:
            self._add([x])
        return self._lazy[x]

    def _add(self, tensors: Iterable[Tensor]) -> None:
        new = {x for x in tensors if x not in self._lazy}
        pending = list(new)
        while pending:
            sources = {x for x in pending.pop().sources if x not in self._lazy} - new
            new |= sources
            pending += sources
        for x in sorted(new, key=lambda x: x.serial):
            made = _HANDLERS[type(x)](self, x)
            self._lazy[x] = made if isinstance(made, Lazy) else self[made]

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """For what several calls need, such as the mask that layers share."""
        if key not in self._once:
            self._once[key] = make()
        return self._once[key]

    def constant(self, x: Tensor) -> Constant:
        assert x.constant is not None
        return self._constants.setdefault(as_given(x), Constant(x.constant))

    def schedule(self, call: fx.Node, made: Tensor | list[Tensor | None]) -> None:
        """Takes what a form has made of the next call."""
        self.call = call
        if self.fresh and not self.is_grouped_with(self.fresh.call):
            self.fresh = None
        self._add(filter(None, made) if isinstance(made, list) else [made])
        is_heir = self.fresh is not None and self.fresh.inherits(call)
        if isinstance(made, Tensor):
            self._settle(made, is_heir)

    def is_grouped_with(self, other: Any) -> bool:
        return self.call in self.groups and self.groups[self.call] == self.groups.get(other)

    def _settle(self, result: Tensor, is_heir: bool) -> None:
        """Stores the result of the call in hand, unless its readers had better compute it themselves."""
        x = self[result]
        x.call = x.call or self.call
        if x.depth > MAX_DEPTH or x.branches > MAX_BRANCHES or x.cost > MAX_COST:
            self.store(result)
        elif self.call in self.groups and not all(map(self.is_grouped_with, self.call.users)):
            if (is_heir or x.cost > RECOMPUTED_COST) and not self._is_stored_by_reader(result):
                self.store(result)
        elif is_heir and self.call not in self.groups and result.dtype in ROUNDINGS:
            self.absorb(result)  # the rounding of a kernel's result
        elif len(self.call.users) > 1 and not is_heir:
            self.share(result)

    def _is_stored_by_reader(self, result: Tensor) -> bool:
        """The one reader of a group's result can write it where it belongs, in the group's own step."""
        reader, *others = self.call.users
        follows_rows = self.steps and isinstance(last := self.steps[-1], Loops) and last.kernels
        is_copy = reader.op == "output" or (follows_rows and op_name(reader) == "cat")
        return bool(is_copy and not others and not self.absorb(result))

    def share(self, x: Tensor) -> None:
        """For a tensor that is read more than once. One number for each row is computed outside the inner loop."""
        limit = RECOMPUTED_COST_IN_GROUP if self.is_grouped_with(self[x].call) else RECOMPUTED_COST
        if self[x].cost > limit and x.shape[-1:] != [1]:
            self.store(x)

    def store(self, x: Tensor) -> None:
        lazy = self[x]
        if not lazy.depth or self.absorb(x):
            return
        if found := lazy.located():  # a view needs no copy, and forgets the rules that it went through
            lazy.become(loaded(found[0], x.shape, found[1], lazy.age, lazy.order))
        else:
            lazy.become(self[self.copied(x, lazy.order)])

    def absorb(self, x: Tensor) -> bool:
        """Has the fresh kernel compute x in place of its own result, if it can."""
        lazy, fresh = self[x], self.fresh
        if not fresh or not (found := fresh.take(lazy)):
            return False
        self.steps.remove(fresh.step)
        self.steps.append(fresh.step)  # after whatever the epilogue reads
        lazy.become(loaded(found[0], x.shape, found[1], len(self.steps)))
        return True

    def written(self, address: Address, shape: Index, strides: Index, order: Order | None = None) -> Tensor:
        """What the last step has left in memory."""
        x = InMemory(list(shape), address.buffer.dtype, address, strides)
        self._lazy[x] = loaded(address, shape, strides, len(self.steps), order)
        return x

    def copied(self, x: Tensor, order: Order, buffer: Buffer | None = None) -> Tensor:
        buffer = buffer or Buffer(x.dtype, x.numel)
        lazy, strides = self[x], dense_strides(x.shape, order)
        self.run(transposing(lazy, buffer, order) or loops.storing(lazy, Address(buffer), strides, order))
        return self.written(Address(buffer), x.shape, strides)

    def redirectable(self, x: Tensor, axis: int, order: Order) -> Result | None:
        """The result that x is, in this order with this axis last, if its kernel may store it elsewhere."""
        self.absorb(x)
        lazy = self[x]
        if lazy.depth or not lazy.call or len(lazy.call.users) != 1 or not (found := lazy.located()):
            return None
        step = next((step for step in reversed(self.steps) if found[0].buffer in step.buffers), None)
        result = step.result if isinstance(step, Kernel) and lazy.call in step.calls else None
        if not result or result.data != found[0] or result.copy or result.stride != x.shape[axis]:
            return None
        dense = dense_strides(x.shape, order)
        is_whole = x.numel == found[0].buffer.size and x.shape[axis] != 1 == dense[axis]
        return (
            result
            if is_whole and all(n == 1 or a == b for n, a, b in zip(x.shape, dense, found[1]))
            else None
        )

    def run(self, loop: Member, own: bool = False) -> None:
        loop.calls |= {self.call: None} if own or not loop.calls else {}
        if self.fresh and self.fresh.address.buffer in loop.operands:
            self.fresh = None
        add_loop(self.steps, loop, self.threads)

    def found(self, x: Tensor) -> tuple[Address, list[Size]] | None:
        """Where x lies in its own dtype. A constant is converted once, here."""
        if not (found := self[x].located()) or (buffer := found[0].buffer).dtype == x.dtype:
            return found
        if (data := buffer.data) is None:
            return None
        whole = data.as_strided([extent(data.shape, data.stride())], [1])
        converted = self.once((buffer, x.dtype), lambda: held_at(whole.to(x.dtype)))
        return Address(converted.buffer, found[0].offset), found[1]

    def locate(self, x: Tensor, order: Order | None = None) -> tuple[Address, list[Size]]:
        """Where a kernel finds x, with the last axis of ``order`` dense. It is copied to that order if need be."""
        order = range(x.ndim) if order is None else order
        self.absorb(x)
        found = self.found(x)
        if not found or (found[1][order[-1]] != 1 and x.shape[order[-1]] != 1):
            copy = self[self.copied(x, order)]
            if x.constant is None:
                self[x].become(copy)
            found = copy.located()
        assert found
        return found

    def address(self, x: Tensor | None) -> Address | None:
        return None if x is None else self.locate(x)[0]

    def launch(self, step: Kernel, rows: Size = None) -> None:
        """With the ``rows`` of its result, the calls that follow in the same group may become its epilogue."""
        step.calls[self.call] = None
        self.steps.append(step)
        self.fresh = None if rows is None else Fresh(step, rows, self.call)


def new_result(rows: Size, columns: Size, bias: Address | None) -> Result:
    return Result(Address(Buffer(torch.float32, rows * columns)), columns, bias)
