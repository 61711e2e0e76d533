"""Calls that make a tensor, such as ``torch.zeros(x.shape)``. Export spells out what a pattern leaves unsaid."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.ir.constants import constant_of
from fxfusion.patterns.agreement import val_of
from fxfusion.patterns.state import Site, State
from fxfusion.patterns.tree import Constant, Literal, Op, Pattern, Wrapper, match_all, mismatch, show

_TYPE = ("dtype", "device")


def is_factory(arguments: dict[str, Any]) -> bool:
    return arguments.keys() >= {*_TYPE, "pin_memory"}


class Factory(Op):
    """Its dtype and device are compared with those of the result, however the call came by them."""

    def bind_arguments(self, node: fx.Node, state: State, ignored: Sequence[str] = ()) -> Iterator[State]:
        val, inference = val_of(node), state.graph.inference
        args = fx.map_arg(node.args, val_of)
        if (
            not torch.is_tensor(val)
            or inference is None
            or any(val_of(n) is None for n in node.all_input_nodes)
        ):
            yield from super().bind_arguments(node, state)
            return
        unsaid = [n for n in _TYPE if isinstance(part := self.expected[n], Literal) and part.value is None]
        if state.config.match_attrs and any(node.kwargs.get(name) is not None for name in unsaid):
            kwargs = {**node.kwargs, **dict.fromkeys(unsaid)}
            usual, _ = inference.infer(node.target, args, kwargs, state.graph.autocast, may_guard=False)
            if name := next((n for n in unsaid if getattr(usual, n) != getattr(val, n)), None):
                state.miss(node, lambda: mismatch(Site(node, name), getattr(usual, name), getattr(val, name)))
                return
        said = [(self.expected[n], getattr(val, n), Site(node, n)) for n in _TYPE if n not in unsaid]
        for bound in match_all(said, state):
            yield from super().bind_arguments(node, bound, _TYPE)


class Made(Wrapper):
    """A tensor that is computed from sizes alone. Layers may share it, and it may have been folded to a constant.

    ``compute`` gives it for the bound sizes: as a fake tensor, or with ``real`` as a real one.
    """

    def __init__(self, calls: Pattern, compute: Callable[[State, bool], torch.Tensor]) -> None:
        super().__init__(calls)
        self.compute = compute

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        stored = isinstance(subject, fx.Node) and subject.op == "get_attr"
        if not stored or not torch.is_tensor(known := constant_of(state.graph, subject)):
            for bound in self.part.match(subject, state, site):
                yield bound.marking(outliving=bound.nodes[len(state.nodes) :])
            return

        def check(final: State) -> bool:
            fits = final.graph.inference is None or self.compute(final, False).shape == known.shape
            return (fits and Constant(self.compute(final, True)).equals(known, final)) or final.miss(
                site.node, lambda: f"expected what the pattern's {self} gives, found {show(subject)}"
            )

        yield state.checking(check)
