"""Products of several lanes with one tensor, such as gates that mix the same experts, as one matmul.

matmul, einsum and a multiply that is summed are all read as one sum over labelled axes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from fxfusion import Value, same_shape
from fxfusion.builtin.axes import reshaped
from fxfusion.builtin.horizontal.side_by_side import Lanes
from fxfusion.builtin.products import Labelled, Labels, arranged, from_end, labelled_product

_LANE = "lane"


@dataclass(frozen=True)
class Product:
    """Axes of size 1 have no label, so broadcasting needs no case of its own."""

    nodes: list[Value]
    operands: list[Value]
    labels: list[Labels]
    result_labels: Labels


def product_at(node: Value) -> Product | None:
    if node.op not in ("matmul", "einsum", "mul") or not node.dtype.is_floating_point:
        return None
    parts = _summed_multiply(node) if node.op == "mul" else labelled_product(node)
    if parts is None or any(value.dtype != node.dtype for value, _ in parts):
        return None
    a, b, result = (
        [None if same_shape([size], [1]) else label for label, size in zip(labels, value.shape)]
        for value, labels in parts
    )
    *operands, last = (value for value, _ in parts)
    nodes = [node] if last is node else [node, last]
    # A matmul sums over something, and only over axes that both operands have.
    summed_a, summed_b = (set(each) - {None, *result} for each in (a, b))
    return Product(nodes, operands, [a, b], result) if summed_a and summed_a == summed_b else None


def _summed_multiply(mul: Value) -> list[Labelled] | None:
    (total, *others), (a, b) = mul.users, mul.args
    if others or total.op != "sum" or not total.is_tensor or not total["dim"]:
        return None
    # Without a broadcast these would be many tiny dot products, at which a matmul is slower.
    if not (isinstance(a, Value) and isinstance(b, Value)) or same_shape(a.shape, b.shape):
        return None
    summed = {dim % mul.ndim - mul.ndim for dim in total["dim"]}
    kept = [axis for axis in from_end(mul.ndim) if total["keepdim"] or axis not in summed]
    return [Labelled(a, from_end(a.ndim)), Labelled(b, from_end(b.ndim)), Labelled(total, kept)]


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

    def matrices(x: Any, labels: Labels, down: Labels, across: Labels) -> Any:
        groups = [batch, down, across] if batch else [down, across]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        present = [label for label in labels if label is not None]
        x = reshaped(x, [sizes[label] for label in present])
        return reshaped(arranged(x, present, [*batch, *down, *across]), shape)

    multiply = torch.bmm if batch else torch.mm
    made = [*batch, *rows, *columns]
    result = multiply(matrices(a, in_a, rows, inner), matrices(b, in_b, inner, columns))
    result, shape = reshaped(result, [sizes[label] for label in made]), product.nodes[-1].shape
    if [label for label in made if label != _LANE] == list(product.result_labels):
        return Lanes(result, made.index(_LANE))
    return Lanes(reshaped(arranged(result, made, kept), [sizes[_LANE], *shape]), 0)
