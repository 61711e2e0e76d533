"""Gives steps that differ only in some numbers one C function, and each its own row of those numbers.

The compiler's time goes with the length of the source, which so hardly grows with the number of a model's layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

_MARK = "@"  # which C has no use for


def varying(number: int) -> str:
    """In the text of a step, a number that need not be known when it is compiled."""
    return f"{_MARK}{number:d}{_MARK}"


def step_table(bodies: Sequence[str]) -> list[str]:
    """The functions, and then ``steps``, which is the array that steps.h runs."""
    alike: dict[tuple[str, ...], dict[int, list[str]]] = defaultdict(dict)
    for place, body in enumerate(bodies):
        parts = body.split(_MARK)
        alike[tuple(parts[::2])][place] = parts[1::2]
    functions: list[str] = []
    rows = [""] * len(bodies)
    for texts, steps in alike.items():
        name, columns = f"step{len(functions)}", [*zip(*steps.values())]
        differing = [*dict.fromkeys(column for column in columns if len(set(column)) > 1)]
        functions.append("".join(_function(name, texts, columns, differing)))
        for row, place in enumerate(steps):
            numbers = ", ".join(column[row] for column in differing)
            rows[place] = f"{{{name}, {f'(const long[]){{{numbers}}}' if numbers else 0}}},"
    return [*functions, "\n".join(["static const Step steps[] = {", *rows, "{0, 0},", "};"])]


def _function(
    name: str, texts: Sequence[str], columns: Sequence[tuple[str, ...]], differing: list[tuple[str, ...]]
) -> Iterator[str]:
    yield f"STEP {name}(Worker *worker, Frame *frame, SPARE const long *s, SPARE const long *n) {{\n"
    for text, column in zip(texts, columns):
        yield text + (f"n[{differing.index(column)}]" if column in differing else column[0])
    yield f"{texts[-1]}\n}}"
