"""Reads ``numerator / sqrt(second moment + eps)`` from a graph, in any of its spellings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fxfusion import Graph, Value, same_shape
from fxfusion.builtin.transformer.operands import both_orders, is_call, number


@dataclass
class Average:
    """The mean of ``operand`` that ``reduction`` takes."""

    operand: Value
    reduction: Value
    nodes: list[Value]


@dataclass
class Quotient:
    """``result = numerator / sqrt(mean(operand ** 2) + eps)``, or with the variance if ``of_variance``."""

    result: Value
    numerator: Value
    operand: Value
    reduction: Value
    of_variance: bool
    eps: float
    eps_is_outside: bool
    nodes: list[Value]


def quotients(graph: Graph) -> Iterator[Quotient]:
    for root in graph.find("rsqrt", "sqrt", "pow"):
        if root.erased or not is_call(root, root.op) or not root.is_floating_point():
            continue
        power = number(root["exponent"]) if root.op == "pow" else 0.5 if root.op == "sqrt" else -0.5
        if power not in (0.5, -0.5) or not isinstance(root["input"], Value):
            continue
        shifted = _plus_number(root["input"])
        statistic, eps = shifted or (root["input"], 0.0)
        if (moment := _second_moment(statistic)) is None or (division := _division(root, power)) is None:
            continue
        steps, numerator = division
        yield Quotient(
            result=steps[-1],
            numerator=numerator,
            operand=moment.operand,
            reduction=moment.reduction,
            of_variance=moment.reduction.op in ("var", "var_mean"),
            eps=eps,
            eps_is_outside=any(step.op == "add" for step in steps),
            nodes=[*moment.nodes, root["input"], root, *steps],
        )


def _plus_number(value: Value) -> tuple[Value, float] | None:
    if is_call(value, "add") and number(value["alpha"]) == 1:
        for term, other in both_orders(value):
            if isinstance(term, Value) and (eps := number(other)) is not None:
                return term, eps
    return None


def _division(root: Value, power: float) -> tuple[list[Value], Value] | None:
    """The calls from the root to the quotient, and the numerator."""
    steps: list[Value] = []
    value = root
    while len(value.users) == 1 and is_call(user := value.users[0], "add", "reciprocal", "mul", "div"):
        steps.append(user)
        other = next((b for a, b in both_orders(user) if a is value), None) if len(user.args) > 1 else None
        if user.op == "reciprocal":
            power = -power
        elif not (_plus_number(user) or (user.op == "mul" and number(other) == 1)):
            divides = user.op == "div" and user["other"] is value and user["rounding_mode"] is None
            fits = divides if power > 0 else user.op == "mul"
            return (steps, other) if fits and isinstance(other, Value) else None
        value = user
    return None


def _second_moment(value: Value) -> Average | None:
    if is_call(value, "var"):
        return Average(value["input"], value, [value])
    if (both := _item_of_var_mean(value, 0)) is not None:
        return both
    if (mean := average(value)) is None:
        return None
    square = mean.operand
    is_power = is_call(square, "pow") and number(square["exponent"]) == 2
    if is_power or (is_call(square, "mul") and _same_value(square["input"], square["other"])):
        return Average(square["input"], mean.reduction, [square, *mean.nodes])
    return None


def _same_value(first: Any, second: Any) -> bool:
    if first is second:
        return True
    # (x - mean) * (x - mean) computes its factor twice.
    return is_call(first, "sub") and is_call(second, "sub") and first.call_key == second.call_key


def _item_of_var_mean(value: Value, index: int) -> Average | None:
    if value.op == "getitem" and value.is_tensor and value["index"] == index:
        call = value["input"]
        if call.op == "var_mean" and call["input"].is_tensor:
            return Average(call["input"], call, [call, value])
    return None


def average(value: Any) -> Average | None:
    if not isinstance(value, Value):
        return None
    if is_call(value, "mean") and value.dtype == value["input"].dtype:
        return Average(value["input"], value, [value])
    if is_call(value, "div") and value["rounding_mode"] is None and is_call(total := value["input"], "sum"):
        operand, count = total["input"], value["other"]
        summed = math.prod(operand.shape[axis] for axis in reduced_axes(total))
        if type(count) is int and same_shape([count], [summed]) and value.dtype == operand.dtype:
            return Average(operand, total, [total, value])
    return _item_of_var_mean(value, 1)


def reduced_axes(reduction: Value) -> list[int]:
    rank = reduction["input"].ndim
    return sorted(axis % rank for axis in reduction["dim"] or range(rank)) if rank else []
