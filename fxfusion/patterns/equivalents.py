"""Ops that have several spellings which only types can tell to be the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fxfusion.errors import InferShapeError
from fxfusion.ir.desc import describe, same_shape
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.patterns.agreement import val_of
from fxfusion.patterns.outline import passes_through
from fxfusion.patterns.state import Site, State
from fxfusion.patterns.tree import Items, Literal, Op, Parameter, Pattern, match_all, show


class Skippable(Op):
    """``contiguous`` or dropout in eval mode: the graph may have it or not."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        yield from super().bind(subject, state, site)
        if not passes_through(subject):
            yield from self.expected["input"].match(subject, state, site)

    def root_ops(self) -> Sequence[str] | None:
        return [self.name, *(self.expected["input"].root_ops() or ())]


class Cast(Skippable):
    """``x.to(dtype)`` matches any cast that gives that dtype, and ``x`` itself where it has it already."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        val = val_of(subject)
        if not isinstance(val, torch.Tensor):
            yield from Op.bind(self, subject, state, site)
            return
        result = [
            (self.expected[name], getattr(val, name), Site(subject, name)) for name in ("dtype", "device")
        ]
        result = [item for item in result if not (isinstance(item[0], Literal) and item[0].value is None)]
        source = self.expected["input"]
        if op_name(subject) == "to":
            before = val_of(subject.args[0])
            changed = {
                name for name in ("dtype", "device") if getattr(before, name, None) != getattr(val, name)
            }
            if changed <= {place.argument for _, _, place in result}:
                operand = source, subject.args[0], Site(subject, "input")
                yield from match_all([operand, *result], state.taking(subject))
        yield from match_all([(source, subject, site), *result], state)


class Rearrangement(Op):
    """A reshape matches any op that gives the same shape, and a transpose any that moves the same axes."""

    def __init__(
        self,
        name: str,
        expected: dict[str, Pattern],
        apply: Callable[[State, torch.Tensor], Any],
        takes_several: bool = False,
    ) -> None:
        super().__init__(name, expected)
        self.apply = apply
        self.takes_several = takes_several  # reshapes in a row
        self.family = ops.RESHAPE if name in ops.RESHAPE else ops.TRANSPOSE

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        typed = isinstance(val_of(subject), torch.Tensor) and state.config.match_attrs
        if not typed or op_name(subject) not in self.family:
            yield from super().bind(subject, state, site)
            return

        first, state = subject, state.taking(subject)
        while True:
            source = first.args[0]
            operand = self.expected["input"], source, Site(first, "input")
            yield from match_all([operand], state.checking(partial(self._check, subject, source)))
            is_reshape = (
                self.family is ops.RESHAPE and op_name(source) in self.family and val_of(source) is not None
            )
            is_free = isinstance(operand[0], Parameter) and operand[0] not in state.bound
            if not (self.takes_several and is_reshape) or is_free:
                return
            first, state = source, state.taking(source)

    def _check(self, node: fx.Node, source: fx.Node, final: State) -> bool:
        return self._same_effect(node, val_of(source), final) or final.miss(
            node,
            lambda: (
                f"expected {self} as the pattern has it, found {show(node)} giving {describe(val_of(node))}"
            ),
        )

    def _same_effect(self, node: fx.Node, source: torch.Tensor, state: State) -> bool:
        inference = state.graph.inference
        assert inference is not None
        try:
            if self.family is ops.RESHAPE:
                return same_shape(self.apply(state, source).shape, val_of(node).shape)
            # Distinct sizes show where each axis goes.
            probe = inference.dense(
                [*range(2, 2 + source.ndim)], range(source.ndim), source.dtype, source.device
            )
            moved, _ = inference.infer(node.target, (probe, *node.args[1:]), {}, {}, may_guard=False)  # type: ignore[arg-type]
            return self.apply(state, probe).shape == moved.shape
        except InferShapeError:
            return False

    def root_ops(self) -> Sequence[str] | None:
        return sorted(self.family)


class Upsampling(Op):
    """``interpolate`` with one size or scale for all axes, where the pattern cannot say how many there are."""

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        for rank, name in enumerate(self.root_ops(), 1):
            expected = dict(self.expected)
            for argument in ("output_size", "scale_factors"):
                if isinstance(given := expected[argument], Items):
                    expected[argument] = Items([given.items[0]] * rank)
                elif isinstance(given, Literal) and given.value is not None:
                    expected[argument] = Literal(given.value[:1] * rank)
            yield from Op(name, expected).bind(subject, state, site)

    def root_ops(self) -> Sequence[str]:
        return [f"{self.name[:-2]}{rank}d" for rank in (1, 2, 3)]
