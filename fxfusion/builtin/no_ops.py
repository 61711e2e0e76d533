"""Calls that give their operand back."""

from __future__ import annotations

from typing import Any

from fxfusion import (
    REG_FUSION_PASS,
    FusionBasePass,
    Graph,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    ops,
    same_shape,
)
from fxfusion.ir.observers import zero_sign_is_observed

_KEEP_ORDER = (
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "expand",
    "repeat",
    "tile",
    "slice",
    "to",
    "clone",
)


_FILLS = {0: ("zeros", "zeros_like", "new_zeros"), 1: ("ones", "ones_like", "new_ones")}


def _is_all(operand: Any, number: int) -> bool:
    if not isinstance(operand, Value):
        return type(operand) in (int, float) and operand == number
    if operand.op in _FILLS[number]:
        return not operand.is_written
    known = operand.constant
    # The first element rules out nearly every real weight without reading the rest.
    return (
        known is not None
        and known.numel() > 0
        and bool(known[(0,) * known.ndim] == number and (known == number).all())
    )


def _has_signed_zeros(value: Value) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


def _unchanged_operand(node: Value) -> Any:
    """The operand whose values the node gives, provided that shape and dtype stay as they are."""
    op, given = node.op, node.arguments
    x, other = given.get("input"), given.get("other")
    if op in ("add", "sub"):
        unscaled = type(given["alpha"]) in (int, float) and given["alpha"] == 1
        return x if _is_all(other, 0) else other if op == "add" and unscaled and _is_all(x, 0) else None
    if op == "mul":
        return x if _is_all(other, 1) else other if _is_all(x, 1) else None
    if op == "div":
        return x if given["rounding_mode"] is None and _is_all(other, 1) else None
    if op == "pow":
        return x if _is_all(given["exponent"], 1) else None
    if op in ops.DROPOUT:
        return x if given["train"] is False or _is_all(given["p"], 0) else None
    if op == "permute":
        return x if all(axis % node.ndim == place for place, axis in enumerate(given["dims"])) else None
    if op == "transpose":
        return x if (given["dim0"] - given["dim1"]) % max(node.ndim, 1) == 0 else None
    if op == "cat":
        return given["tensors"][0] if len(given["tensors"]) == 1 else None
    if op in ("pad", "constant_pad_nd"):
        return x if all(type(width) is int and width == 0 for width in given["pad"]) else None
    return x if given.get("memory_format") is None else None


@REG_FUSION_PASS(name="builtin.RemoveNoOps")
class RemoveNoOps(FusionBasePass):
    """x + 0, x - 0, x * 1, x / 1, x ** 1, dropout in eval mode, and views, pads, casts and copies that change
    nothing are x.

    The result has the shape, dtype and device of x. A copy stays if it or x is written to, or if the caller
    would get memory that something else holds. An added zero stays unless every later op is known not to tell
    -0.0 from 0.0.
    """

    cleans_up = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        others = ("add", "sub", "mul", "div", "pow", "permute", "transpose", "cat", "pad", "constant_pad_nd")
        for node in graph.find(*others, *ops.DROPOUT, *_KEEP_ORDER):
            if node.erased or not node.users or not all(value.is_tensor for value in (node, *node.inputs)):
                continue
            x = _unchanged_operand(node)
            if not isinstance(x, Value):
                continue
            if node.op in ("add", "sub") and _has_signed_zeros(node) and zero_sign_is_observed(node):
                rewriter.reject(node, "a later op tells -0.0 from 0.0, or may do so")
            elif same_shape(x.shape, node.shape) and (x.dtype, x.device) == (node.dtype, node.device):
                rewriter.replace(SubgraphBoundary([node]), lambda *inputs, x=x: x)
            elif node.op not in _KEEP_ORDER:
                rewriter.reject(node, "the other operand changes the result's shape or dtype")
