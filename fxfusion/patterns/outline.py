"""A quick test by op names alone, which rules out most nodes before a pattern is bound to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

from torch import fx

from fxfusion.ir import effects
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops

DEPTH = 3  # how many calls up from a node the test looks

# For each op that a node can have, the ways to be that op. Each lists outlines that some operand must fit.
# None stands for the outline that everything fits.
Outline = Mapping[str, Sequence[Sequence["Outline"]]]


def passes_through(node: Any) -> bool:
    """True for a node that gives its operand's values unchanged, which a pattern need not mention."""
    if not isinstance(node, fx.Node):
        return False
    name = op_name(node)
    return name == "contiguous" or (name in ops.DROPOUT and not effects.is_random(node))


def of_call(names: Iterable[str], operands: Iterable[Outline | None]) -> Outline:
    return dict.fromkeys(names, ([each for each in operands if each is not None],))


def of_any(outlines: Iterable[Outline | None]) -> Outline | None:
    ways: dict[str, dict[int, Sequence[Outline]]] = {}
    for outline in outlines:
        if outline is None:
            return None
        for name, own in outline.items():
            ways.setdefault(name, {}).update((id(way), way) for way in own)
    return {name: [*own.values()] for name, own in ways.items()}


def fits(subject: Any, outline: Outline | None) -> bool:
    """False only if the pattern is sure not to match."""
    if outline is None or not isinstance(subject, fx.Node):
        return outline is None
    for way in outline.get(op_name(subject), ()):
        for wanted in way:
            if not any(map(fits, subject.all_input_nodes, repeat(wanted))):
                break
        else:
            return True
    return passes_through(subject)
