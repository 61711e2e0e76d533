"""A slice in a pattern matches the same piece of a split, and a piece of a split the same slice."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fxfusion.errors import InferShapeError
from fxfusion.ir.desc import same_size
from fxfusion.ir.ops import op_name
from fxfusion.ir.pieces import Piece, piece_of, pieces_of
from fxfusion.ir.traits import ops
from fxfusion.patterns.agreement import val_of
from fxfusion.patterns.state import Site, State
from fxfusion.patterns.tree import Op, Parameter, Pattern, match_all, show

_CUTTING = ("getitem", "slice", "narrow", "select")


def _read(subject: Any, state: State) -> tuple[Piece, fx.Node, State] | None:
    """The piece that the subject is, the call that cuts it, and the state with both nodes in the match."""
    if not isinstance(subject, fx.Node) or not state.config.match_attrs:
        return None
    if (piece := piece_of(state.graph.value(subject))) is None:
        return None
    if op_name(subject) != "getitem":
        return piece, subject, state.taking(subject)
    # Its other pieces may have readers of their own.
    cut = subject.all_input_nodes[0]
    taken = state.taking(subject)
    return piece, cut, taken if cut in state.nodes else taken.taking(cut).marking(outliving=[cut])


class Slice(Op):
    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        yield from super().bind(subject, state, site)
        if (read := _read(subject, state)) is None:
            return
        piece, cut, taken = read
        whole = val_of(piece.whole.node)
        if val_of(subject).ndim != whole.ndim:
            return
        size, end = whole.shape[piece.axis], piece.start + piece.length
        starts = self._spellings(
            "start", piece.start, [] if same_size(piece.start, 0) else [piece.start - size]
        )
        ends = self._spellings("end", end, [sys.maxsize if same_size(end, size) else end - size])
        for start, stop in itertools.product(starts, ends):
            if op_name(subject) == "slice" and all(map(_is_written_as, subject.args[2:4], (start, stop))):
                continue
            found = {"input": piece.whole.node, "dim": piece.axis, "start": start, "end": stop, "step": 1}
            yield from match_all(
                [(self.expected[name], found[name], Site(cut, name)) for name in found], taken
            )

    def _spellings(self, argument: str, plain: Any, others: list[Any]) -> list[Any]:
        return [plain] if isinstance(self.expected[argument], Parameter) else [plain, *others]

    def root_ops(self) -> Sequence[str] | None:
        return ["slice", "narrow", "getitem"]


def _is_written_as(given: Any, bound: Any) -> bool:
    return given is not None and same_size(given, bound)


class PieceOfSplit(Op):
    """``apply`` cuts a fake tensor as the pattern does, and gives the axis and the results."""

    def __init__(
        self,
        expected: dict[str, Pattern],
        index: int,
        apply: Callable[[State, torch.Tensor], tuple[int, Any]],
    ) -> None:
        super().__init__("getitem", expected)
        self.index = index
        self.apply = apply

    def bind(self, subject: Any, state: State, site: Site) -> Iterator[State]:
        if (read := _read(subject, state)) is None:
            yield from super().bind(subject, state, site)
            return
        piece, cut, taken = read
        split = self.expected["input"]
        assert isinstance(split, Op)

        def check(final: State) -> bool:
            return self._is_cut(subject, piece, final) or final.miss(
                subject,
                lambda: f"expected piece {self.index} of {split} with its sizes, found {show(subject)}",
            )

        if op_name(cut) in ops.SPLIT and split not in state.bound:
            taken = taken.binding(split, cut)
        yield from split.expected["input"].match(piece.whole.node, taken.checking(check), Site(cut, "input"))

    def _is_cut(self, subject: fx.Node, piece: Piece, state: State) -> bool:
        try:
            dim, results = self.apply(state, val_of(piece.whole.node))
            wanted = pieces_of(piece.whole, dim, results)[self.index]
        except (InferShapeError, IndexError):
            return False
        alike = wanted.axis == piece.axis and results[self.index].ndim == val_of(subject).ndim
        return alike and same_size(wanted.start, piece.start) and same_size(wanted.length, piece.length)

    def root_ops(self) -> Sequence[str] | None:
        return _CUTTING
