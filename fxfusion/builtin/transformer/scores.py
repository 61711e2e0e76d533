"""Follows attention's scores from the product of queries and keys, through the softmax, to the values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from fxfusion import Value, ops, same_shape
from fxfusion.builtin.transformer.operands import both_orders, is_call, is_cast, number
from fxfusion.builtin.transformer.products import Factor, Product, read_product, swaps_last_axes

_MAX_STEPS = 16  # keeps the work for each softmax bounded
_COPIES = ("contiguous", "clone")


@dataclass
class Step:
    """What one call does to the scores.

    ``mul`` and ``div`` scale them by ``operand``. ``add`` adds ``amount * operand``. ``fill`` puts ``amount``
    where ``operand`` is true, and ``keep`` where it is false. ``copy`` changes nothing that the softmax sees,
    but for the dtype and the way in which the batch axes are grouped.
    """

    node: Value
    kind: Literal["mul", "div", "add", "fill", "keep", "copy"]
    operand: Any = None
    amount: float = 1.0
    helpers: tuple[Value, ...] = ()  # further calls that read the scores only for this one


@dataclass
class Scores:
    product: Product
    query: Factor
    key: Factor
    steps: list[Step]


@dataclass
class Mixture:
    """The product of the softmax's result, as ``weights``, with the values."""

    product: Product
    weights: Factor
    value: Factor
    copies: list[Value]


def read_scores(softmax: Value) -> Scores | None:
    seen: set[Value] = set()

    def search(node: Value, later: list[Step]) -> Scores | None:
        if node in seen or len(later) > _MAX_STEPS:
            return None
        seen.add(node)
        if (product := read_product(node)) is not None:
            return _scores_of(product, later)
        for source, step in _readings(node):
            if (found := search(source, [step, *later])) is not None:
                return found
        return None

    scores = softmax["input"]
    if maximum := _subtracted_maximum(scores):
        return search(scores["input"], [Step(scores, "copy", helpers=maximum)])
    return search(scores, [])


def _subtracted_maximum(node: Value) -> tuple[Value, ...]:
    """The calls that compute m in ``scores - m``, where m is the highest score of each row."""
    if not is_call(node, "sub") or number(node["alpha"]) != 1 or not isinstance(node["other"], Value):
        return ()
    calls = [node["other"]]
    while calls[-1].op == "detach" or (calls[-1].op == "getitem" and calls[-1]["index"] == 0):
        calls.append(calls[-1]["input"])
    given = calls[-1].arguments
    if calls[-1].op not in ("amax", "max") or given["input"] is not node["input"] or not given.get("keepdim"):
        return ()
    axes = given["dim"] if calls[-1].op == "amax" else [given["dim"]]
    return tuple(calls) if [axis % node.ndim for axis in axes] == [node.ndim - 1] else ()


def _scores_of(product: Product, steps: list[Step]) -> Scores | None:
    node = product.node
    if node.op == "baddbmm":
        alpha, beta = number(node["alpha"]), number(node["beta"])
        if alpha is None or beta is None:
            return None
        # With beta=0 the addend is never read, and may be uninitialised.
        steps = [
            Step(node, "mul", alpha),
            *([Step(node, "add", node["input"], beta)] if beta else []),
            *steps,
        ]
    if len(product.labels) < 2:
        return None
    row, column = product.labels[-2:]
    for query, key in ((product.left, product.right), (product.right, product.left)):
        if row not in key.labels and column not in query.labels:
            return Scores(product, query, key, steps)
    return None


def _readings(node: Value) -> Iterator[tuple[Value, Step]]:
    """Each operand that could be the scores, with what the call then does to them."""
    if _is_copy(node):
        yield node["input"], Step(node, "copy")
        return
    for source, step in _elementwise_readings(node):
        if isinstance(source, Value) and same_shape(source.shape, node.shape):
            yield source, step


def _elementwise_readings(node: Value) -> Iterator[tuple[Any, Step]]:
    if is_call(node, "mul"):
        for source, factor in both_orders(node):
            yield source, Step(node, "mul", factor)
    elif is_call(node, "div") and node["rounding_mode"] is None:
        yield node["input"], Step(node, "div", node["other"])
    elif is_call(node, "add", "sub") and (alpha := number(node["alpha"])) is not None:
        yield node["input"], Step(node, "add", node["other"], alpha if node.op == "add" else -alpha)
        if node.op == "add" and alpha == 1:
            yield node["other"], Step(node, "add", node["input"])
    elif is_call(node, "masked_fill") and (fill := number(node["value"])) is not None:
        yield node["input"], Step(node, "fill", node["mask"], fill)
    elif is_call(node, "where"):
        if (fill := number(node["other"])) is not None:
            yield node["input"], Step(node, "keep", node["condition"], fill)
        elif (fill := number(node["input"])) is not None:
            yield node["other"], Step(node, "fill", node["condition"], fill)


def _is_copy(node: Value) -> bool:
    if is_call(node, *ops.RESHAPE):
        return node.ndim >= 2 and same_shape(node.shape[-2:], node["input"].shape[-2:])
    if is_call(node, "expand"):
        return same_shape(node.shape, node["input"].shape)
    return is_call(node, *_COPIES, "dropout") or is_cast(node)


def read_mixture(softmax: Value) -> Mixture | None:
    def search(node: Value, copies: list[Value], transposed: bool) -> Mixture | None:
        for user in node.users if len(copies) < _MAX_STEPS else ():
            found = None
            if user.op != "baddbmm" and (product := read_product(user)) is not None:
                found = _mixture_of(product, node, copies, transposed)
            elif swaps_last_axes(user):
                found = search(user, [*copies, user], not transposed)
            elif _is_copy(user):
                found = search(user, [*copies, user], transposed)
            if found is not None:
                return found
        return None

    return search(softmax, [], False)


def _mixture_of(product: Product, weights: Value, copies: list[Value], transposed: bool) -> Mixture | None:
    for own, other in ((product.left, product.right), (product.right, product.left)):
        if own.value is weights and other.value is not weights:
            own = own.swapped(weights) if transposed else own
            row, column = own.labels[-2:]
            if column == product.inner and row not in other.labels and product.labels:
                return Mixture(product, own, other, copies)
    return None
