"""Attention's two products, whatever the order of their operands and axes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from fxfusion import Value, ops, same_shape
from fxfusion.builtin.axes import order_of
from fxfusion.builtin.products import Labelled, Labels, labelled_product
from fxfusion.builtin.transformer.operands import is_call, number

# The kernel scales after the product. A smaller scale may be what keeps that product from overflowing.
_MIN_SCALE = 2.0**-20


class Product(NamedTuple):
    """``result`` sums ``first * second`` over the one label ``inner``."""

    first: Labelled
    second: Labelled
    result: Labelled
    inner: Hashable


def _both_ways(node: Value) -> Iterator[Product]:
    if (parts := labelled_product(node)) is None:
        return
    left, right, result = parts
    summed = {*left.labels, *right.labels} - {*result.labels}
    sizes = [
        size for value, labels in (left, right) for size, label in zip(value.shape, labels) if label in summed
    ]
    if len(summed) == 1 and same_shape(sizes[:1], sizes[1:]) and min(left.value.ndim, right.value.ndim) > 1:
        yield Product(left, right, result, *summed)
        yield Product(right, left, result, *summed)


def queries_by_keys(node: Value) -> Product | None:
    """The queries, which alone have the rows of the result, and the keys, which alone have its columns."""
    for product in _both_ways(node) if node.ndim > 1 else ():
        *_, row, column = product.result.labels
        if row not in product.second.labels and column not in product.first.labels:
            return product
    return None


def weights_by_values(node: Value, weights: Value, transposed: bool) -> Product | None:
    """The weights, labelled as the softmax gave them, and the values, which have their columns but no rows."""
    for product in _both_ways(node):
        labels = _swapped(product.first.labels) if transposed else product.first.labels
        fits = labels[-1] == product.inner and labels[-2] not in product.second.labels
        if fits and product.first.value is weights and product.second.value is not weights:
            return product._replace(first=Labelled(weights, labels))
    return None


def _swapped(labels: Labels) -> Labels:
    return [*labels[:-2], labels[-1], labels[-2]]


def swaps_last_axes(node: Value) -> bool:
    order = order_of(node) if node.op in ops.TRANSPOSE else None
    return order is not None and len(order) > 1 and order == _swapped(sorted(order))


def unscaled(value: Value, labels: Labels) -> tuple[Labelled, float]:
    """An operand as it was before it was transposed or multiplied by a positive number, and that number."""
    scale = 1.0
    while not any(source.is_written for source in (value, *value.inputs)):
        if swaps_last_axes(value):
            value, labels = value["input"], _swapped(labels)
        elif (found := _multiple(value)) and _MIN_SCALE < scale * found[1] < 1 / _MIN_SCALE:
            value, scale = found[0], scale * found[1]
        else:
            break
    return Labelled(value, labels), scale


def _multiple(value: Value) -> tuple[Value, float] | None:
    """``x`` and ``s`` if the value is ``x * s`` for a positive number ``s``."""
    readings = [value.args, value.args[::-1]] if is_call(value, "mul") else []
    if is_call(value, "div") and value["rounding_mode"] is None:
        readings = [value.args]
    for source, other in readings:
        alike = isinstance(source, Value) and (source.dtype, source.ndim) == (value.dtype, value.ndim)
        if alike and (known := number(other)) is not None and 0 < known < math.inf:
            return source, known if value.op == "mul" else 1 / known
    return None
