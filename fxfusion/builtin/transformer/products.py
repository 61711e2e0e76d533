"""matmul, baddbmm and einsum in one form: two operands with a label on each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxfusion import Value, same_shape
from fxfusion.builtin.transformer.operands import is_call

Labels = list[str]


@dataclass
class Factor:
    value: Value
    labels: Labels

    def size(self, label: str) -> Any:
        return self.value.shape[self.labels.index(label)]

    def swapped(self, value: Value) -> Factor:
        """The same factor, read from a value whose last two axes are the other way round."""
        return Factor(value, [*self.labels[:-2], self.labels[-1], self.labels[-2]])


@dataclass
class Product:
    """``node`` sums ``left * right`` over the one label ``inner``."""

    node: Value
    left: Factor
    right: Factor
    labels: Labels
    inner: str


def read_product(node: Value) -> Product | None:
    """Of baddbmm, it reads only the product."""
    if is_call(node, "einsum"):
        operands, equation = node["tensors"], node["equation"].replace(" ", "")
    elif is_call(node, "matmul"):
        operands, equation = [node["input"], node["other"]], "...ik,...kj->...ij"
    elif is_call(node, "baddbmm"):
        operands, equation = [node["batch1"], node["batch2"]], "bik,bkj->bij"
    else:
        return None
    if len(operands) != 2 or "->" not in equation or any(operand.ndim < 2 for operand in operands):
        return None
    terms = equation.replace("->", ",").split(",")
    first, second, labels = (_labels(term, value.ndim) for term, value in zip(terms, (*operands, node)))
    summed = {*first, *second} - {*labels}
    if len(summed) != 1 or any(len(set(each)) < len(each) for each in (first, second)):
        return None
    left, right, inner = Factor(operands[0], first), Factor(operands[1], second), summed.pop()
    if inner not in first or inner not in second or not same_shape([left.size(inner)], [right.size(inner)]):
        return None
    return Product(node, left, right, labels, inner)


def _labels(term: str, rank: int) -> Labels:
    before, _, after = term.partition("...")
    # Broadcast axes line up from the end.
    hidden = [str(place) for place in range(rank - len(before) - len(after), 0, -1)]
    return [*before, *hidden, *after]


def arranged(value: Any, labels: Sequence[str], wanted: Sequence[str]) -> Any:
    """The value with its axes in the wanted order, and an axis of size 1 for each label that it lacks."""
    order = [labels.index(label) for label in wanted if label in labels]
    if order != sorted(order):
        value = value.permute(order)
    for axis, label in enumerate(wanted):
        if label not in labels:
            value = value.unsqueeze(axis)
    return value


def swaps_last_axes(node: Value) -> bool:
    if not is_call(node, "transpose", "permute", "mT", "t", "numpy_T") or (rank := node.ndim) < 2:
        return False
    if node.op == "transpose":
        return {node["dim0"] % rank, node["dim1"] % rank} == {rank - 2, rank - 1}
    if node.op == "permute":
        return [axis % rank for axis in node["dims"]] == [*range(rank - 2), rank - 1, rank - 2]
    return node.op == "mT" or rank == 2
