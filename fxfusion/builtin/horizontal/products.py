"""Products of several lanes with one tensor, such as gates that mix the same experts, as one matmul.

matmul, einsum and a multiply that is summed are all read as one sum over labelled axes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from fxfusion import Value, same_shape
from fxfusion.builtin.horizontal.side_by_side import Lanes, with_shape

Labels = list[Hashable]
_LANE = "lane"


@dataclass(frozen=True)
class Product:
    """Axes of size 1 have no label, so broadcasting needs no case of its own."""

    nodes: list[Value]
    operands: list[Value]
    labels: list[Labels]
    result_labels: Labels


def product_at(node: Value) -> Product | None:
    nodes, labels = [node], None
    if node.op not in ("matmul", "einsum", "mul") or not node.dtype.is_floating_point:
        return None
    operands = node["tensors"] if node.op == "einsum" else [node["input"], node["other"]]
    if len(operands) != 2 or not all(isinstance(x, Value) and x.dtype == node.dtype for x in operands):
        return None
    if node.op == "matmul":
        labels = _matmul_labels(*(operand.ndim for operand in operands))
    elif node.op == "einsum":
        labels = _einsum_labels(node["equation"], [value.ndim for value in (*operands, node)])
    elif _is_broadcast_and_summed(node):
        nodes.append(total := node.users[0])
        summed = {dim % node.ndim - node.ndim for dim in total["dim"]}
        kept = [axis for axis in _from_end(node.ndim) if total["keepdim"] or axis not in summed]
        labels = [*(_from_end(operand.ndim) for operand in operands), kept]
    if labels is None:
        return None
    a, b, result = (
        [None if same_shape([size], [1]) else label for label, size in zip(each, value.shape)]
        for each, value in zip(labels, (*operands, nodes[-1]))
    )
    # A matmul sums over something, and only over axes that both operands have.
    summed_a, summed_b = (set(each) - {None, *result} for each in (a, b))
    return Product(nodes, list(operands), [a, b], result) if summed_a and summed_a == summed_b else None


def _is_broadcast_and_summed(mul: Value) -> bool:
    """Without a broadcast these would be many tiny dot products, at which a matmul is slower."""
    total, *others = mul.users
    if others or total.op != "sum" or not total.is_tensor or total.dtype != mul.dtype:
        return False
    return bool(total["dim"]) and not same_shape(mul["input"].shape, mul["other"].shape)


def _from_end(count: int) -> Labels:
    return list(range(-count, 0))


def _matmul_labels(left: int, right: int) -> list[Labels]:
    rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
    return [
        [*_from_end(left - 2), *rows, "inner"],
        [*_from_end(right - 2), "inner", *columns],
        [*_from_end(max(left, right) - 2), *rows, *columns],
    ]


def _einsum_labels(equation: str, ranks: list[int]) -> list[Labels] | None:
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    labels: list[Labels] = []
    for term, rank in zip([*given.split(","), result], ranks):
        front, _, back = term.partition("...")
        labels.append([*front, *_from_end(rank - len(front + back)), *back])
    has_diagonal = any(len(set(each)) < len(each) for each in labels)
    return None if has_diagonal else labels


def batched_product(product: Product, operands: list[Any]) -> Lanes:
    """``operands`` are the product's own, with Lanes in place of those that differ from call to call."""
    sides = []
    for operand, labels in zip(operands, product.labels):
        if isinstance(operand, Lanes):
            sides.append((operand.tensor, [*labels[: operand.axis], _LANE, *labels[operand.axis :]]))
        else:
            sides.append((operand, labels))
    # With the lanes as rows, each lane's result is contiguous.
    (a, in_a), (b, in_b) = sides if _LANE in sides[0][1] else sides[::-1]
    sizes = dict(zip(in_a, a.shape)) | dict(zip(in_b, b.shape))
    kept = [_LANE, *(label for label in product.result_labels if label is not None)]
    batch = [label for label in kept if label in in_a and label in in_b]
    rows = [label for label in kept if label not in in_b]
    columns = [label for label in kept if label not in in_a]
    inner = [label for label in in_a if label is not None and label not in kept]

    def arranged(x: Any, labels: Labels, *groups: Labels) -> Any:
        present = [label for label in labels if label is not None]
        x = with_shape(x, [sizes[label] for label in present])
        order = [present.index(label) for group in groups for label in group]
        return x if order == sorted(order) else x.permute(order)

    def matrices(x: Any, labels: Labels, down: Labels, across: Labels) -> Any:
        groups = [batch, down, across] if batch else [down, across]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return with_shape(arranged(x, labels, *groups), shape)

    multiply = torch.bmm if batch else torch.mm
    made = [*batch, *rows, *columns]
    result = multiply(matrices(a, in_a, rows, inner), matrices(b, in_b, inner, columns))
    result, shape = with_shape(result, [sizes[label] for label in made]), product.nodes[-1].shape
    if [label for label in made if label != _LANE] == list(product.result_labels):
        return Lanes(result, made.index(_LANE))
    return Lanes(with_shape(arranged(result, made, kept), [sizes[_LANE], *shape]), 0)
