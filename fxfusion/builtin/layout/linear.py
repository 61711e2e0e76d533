"""x @ w + b = linear(x, w.T, b), so that later passes need to know one spelling of a dense layer."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    FusionBasePass,
    Graph,
    Reject,
    SubgraphBoundary,
    SubgraphRewriter,
    Value,
    ops,
    same_shape,
)
from fxfusion.builtin.calls import is_typed
from fxfusion.builtin.layout.axes import order_of, reshaped, same_size


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MatMulToLinear")
class MatMulToLinear(FusionBasePass):
    """x @ w + b, for x of any rank, and addmm(b, x, w) are linear(x, w.T, b), and x @ w.T is linear(x, w).

    w is a floating-point matrix, and b has the product's dtype and one element for each of its columns. A
    product without a bias changes only if w is constant or transposed. An addmm changes only if it scales
    nothing and w is a constant or a transposed weight.
    """

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for product in graph.find("addmm"):
            w = product["mat2"]
            is_weight = w.constant is not None or (_is_transposed(w) and w["input"].op == "get_attr")
            if is_weight and is_typed(product) and w.dtype.is_floating_point:
                rewriter.replace(SubgraphBoundary([product]), partial(_from_addmm, product))
        for product in graph.find("matmul"):
            x, w = product["input"], product["other"]
            if not is_typed(product) or w.ndim != 2 or not w.dtype.is_floating_point:
                continue
            is_weight = w.constant is not None or _is_transposed(w)
            bias = _added_bias(product) if is_weight or x.ndim != 2 else None
            if bias is not None:
                boundary = SubgraphBoundary([product, *product.users])
                if rewriter.replace(boundary, partial(_linear, x, w, bias)):
                    continue
            if is_weight:
                rewriter.replace(SubgraphBoundary([product]), partial(_linear, x, w, None))


def _is_transposed(w: Value) -> bool:
    return w.op in ops.TRANSPOSE and order_of(w) == [1, 0]


def _is_bias(bias: Value, product: Value) -> bool:
    row = [*[1] * (bias.ndim - 1), product.shape[-1]]
    fits = bias.ndim <= product.ndim and same_shape(bias.shape, row)
    return fits and (bias.dtype, bias.device) == (product.dtype, product.device)


def _added_bias(product: Value) -> Value | None:
    if len(product.users) != 1 or (add := product.users[0]).op != "add" or not is_typed(add):
        return None
    others = [operand for operand in add.inputs if operand is not product]
    unscaled = isinstance(add["alpha"], (int, float)) and add["alpha"] == 1
    return others[0] if unscaled and others and _is_bias(others[0], product) else None


def _from_addmm(product: Value, *inputs: Value) -> Any:
    if product["alpha"] != 1 or product["beta"] != 1:
        return Reject("linear has no alpha or beta")
    if not _is_bias(product["input"], product):
        return Reject("what is added is not one element for each column")
    return _linear(product["mat1"], product["mat2"], product["input"])


def _linear(x: Any, w: Any, bias: Any, *inputs: Value) -> Any:
    # The transpose of a constant stays a view, so a weight that is also used elsewhere is not copied.
    weight = w["input"] if _is_transposed(w) else w.t() if w.constant is None else w.constant.t()
    if bias is not None:
        bias = reshaped(bias if bias.constant is None else bias.constant, bias.shape[-1:])
    return F.linear(x, weight, bias)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.UnflattenLinear")
class UnflattenLinear(FusionBasePass):
    """linear(x.reshape(-1, k), w, b).reshape(*rows, n) is linear(x, w, b), which takes any number of axes.

    Only the reshape reads the linear, and at least one of the two reshapes keeps the last axis. The other one
    stays if it is still needed.
    """

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for layer in graph.find("linear"):
            before = layer["input"]
            if before.op not in ops.RESHAPE or len(layer.users) != 1:
                continue
            after = layer.users[0]
            if after.op not in ops.RESHAPE or not all(map(is_typed, (before, layer, after))):
                continue
            if layer["weight"].ndim != 2 or (layer["bias"] is not None and layer["bias"].ndim > 1):
                continue
            x = before["input"]
            if _same_width(after, layer):
                shape = [*after.shape[:-1], before.shape[-1]]
            elif _same_width(x, before):
                shape = x.shape
            else:
                rewriter.reject(layer, "neither reshape keeps the last axis")
                continue
            rewriter.replace(SubgraphBoundary([layer, after]), partial(_unflattened, x, shape, layer, after))


def _same_width(a: Value, b: Value) -> bool:
    return a.ndim > 0 and same_size(a.shape[-1], b.shape[-1])


def _unflattened(x: Value, shape: list[Any], layer: Value, after: Value, *inputs: Value) -> Any:
    return reshaped(F.linear(reshaped(x, shape), layer["weight"], layer["bias"]), after.shape)
