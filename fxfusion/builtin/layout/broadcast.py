"""A product broadcasts by itself, so copies made for it are wasted."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    same_shape,
)
from fxfusion.builtin.calls import is_typed
from fxfusion.builtin.layout.axes import same_size

_REPEATS = ("expand", "broadcast_to", "repeat", "tile")


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.DropBroadcast")
class DropBroadcast(FusionBasePass):
    """repeat(a) @ b is a @ b, and repeat(a) * b is a * b, for expand, repeat and tile, on either operand.

    Only new axes and axes of size 1 are repeated, for a matmul only batch axes, and the other operand has
    their full size. A matmul's constant operand that holds the same matrix throughout counts as repeated.
    """

    recursive = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for product in graph.find("matmul", "mul"):
            for side in ("other", "input"):
                operand = product[side]
                if not isinstance(operand, Value) or not _is_repeated(operand, product):
                    continue
                if rewriter.replace(SubgraphBoundary([product]), partial(_without_repeat, product, side)):
                    break


def _is_repeated(operand: Value, product: Value) -> bool:
    if operand.op in _REPEATS:
        return is_typed(operand) and is_typed(product) and len(product.inputs) == 2 and not operand.is_written
    known = operand.constant if product.op == "matmul" else None
    if known is None or known.ndim < 3 or known.numel() == 0 or not is_typed(product):
        return False
    first, last = known[(0,) * (known.ndim - 2)], known[(-1,) * (known.ndim - 2)]
    # The last matrix rules out nearly every real batch of weights without reading the rest.
    return torch.equal(first, last) and torch.equal(first.expand_as(known), known)


def _without_repeat(product: Value, side: str, *inputs: Value) -> Any:
    repeated = product[side]
    first_matrix = (0,) * (repeated.ndim - 2)
    source = repeated["input"] if repeated.op in _REPEATS else repeated.constant[first_matrix].clone()
    if product.op == "matmul" and (source.ndim < 2 or not same_shape(source.shape[-2:], repeated.shape[-2:])):
        return Reject("rows or columns are repeated, and a matmul broadcasts only its batch axes")
    sizes = zip(source.shape[::-1], repeated.shape[::-1])
    if not all(same_size(before, 1) or same_size(before, after) for before, after in sizes):
        return Reject("an axis longer than 1 is repeated, which broadcasting does not do")
    operands = {"input": product["input"], "other": product["other"], side: source}
    result = (torch.matmul if product.op == "matmul" else torch.mul)(*operands.values())
    return (
        result
        if same_shape(result.shape, product.shape)
        else Reject("the other operand lacks the repeated axes")
    )
