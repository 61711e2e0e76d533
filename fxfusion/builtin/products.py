"""matmul, baddbmm and einsum in one form: two operands and a result, with a label on each axis."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from fxfusion import Value
from fxfusion.builtin.axes import permuted

Labels = list[Hashable]


class Labelled(NamedTuple):
    value: Value
    labels: Labels


def labelled_product(node: Value) -> list[Labelled] | None:
    """The two operands, then the result. The labels that it lacks are summed over. baddbmm's addend is left out."""
    operands = node["tensors"] if node.op == "einsum" else node.args[-2:]
    if len(operands) != 2:
        return None
    values = [*operands, node]
    equation = node["equation"] if node.op == "einsum" else _matmul_equation(*operands)
    labelled = [*map(Labelled, values, einsum_labels(equation, [value.ndim for value in values]))]
    has_diagonal = any(len(set(labels)) < len(labels) for _, labels in labelled)
    return None if has_diagonal else labelled


def from_end(count: int) -> Labels:
    """Labels for axes that broadcast, and so line up from the end."""
    return list(range(-count, 0))


def _matmul_equation(left: Value, right: Value) -> str:
    row, column = "i" * (left.ndim > 1), "j" * (right.ndim > 1)
    return f"...{row}k,...k{column}->...{row}{column}"


def einsum_labels(equation: str, ranks: Sequence[int]) -> list[Labels]:
    """For each operand and then the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    terms = (term.partition("...") for term in [*given.split(","), result])
    return [
        [*front, *from_end(rank - len(front + back)), *back] for (front, _, back), rank in zip(terms, ranks)
    ]


def arranged(value: Any, labels: Labels, wanted: Labels) -> Any:
    """The value with its axes in the wanted order, and an axis of size 1 for each label that it lacks."""
    value = permuted(value, [labels.index(label) for label in wanted if label in labels])
    for axis, label in enumerate(wanted):
        if label not in labels:
            value = value.unsqueeze(axis)
    return value
