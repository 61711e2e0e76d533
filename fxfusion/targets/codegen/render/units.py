"""A region's source, whole or cut into translation units that cores can compile side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_INCLUDE = '#include "region.h"'
LEAST_UNIT = 7_000  # characters of loops. Less is compiled about as quickly as a compiler starts.
UNOPTIMISED = 8  # so many characters of steps take as long as one of a loop


@dataclass(frozen=True)
class Source:
    loops: Sequence[str]  # each is a function, whose first line is its head
    rest: str  # which calls them

    @cached_property
    def text(self) -> str:
        return _joined(_INCLUDE, *self.loops, self.rest)

    def units(self, most: int) -> list[str]:
        """Each takes about as long as the others. The first has the rest, and the only ``Region``."""
        ends = [*itertools.accumulate(map(len, self.loops), initial=len(self.rest) // UNOPTIMISED)]
        count = max(1, min(most, ends[-1] // LEAST_UNIT))
        shares: list[list[str]] = [[] for _ in range(count)]
        for loop, (start, end) in zip(self.loops, itertools.pairwise(ends)):
            shares[(start + end) * count // (2 * ends[-1])].append(loop)
        if not (others := [*filter(None, shares[1:])]):
            return [self.text]
        heads = (loop.partition(" {")[0] + ";" for loop in itertools.chain(*others))
        return [
            _joined("#define IN_UNITS", _INCLUDE, *heads, *shares[0], self.rest),
            *(_joined("#define IN_UNITS", "#define REGION_NAME region", _INCLUDE, *each) for each in others),
        ]


EMPTY_REGION = Source((), "REGION(0, 0, 0, 0)")


def _joined(*parts: str) -> str:
    """With each line indented."""
    rows = "\n\n".join(parts).splitlines()
    depths = itertools.accumulate((line.count("{") - line.count("}") for line in rows), initial=0)
    return "".join(f"{'  ' * (depth - line.startswith('}'))}{line}\n" for line, depth in zip(rows, depths))
