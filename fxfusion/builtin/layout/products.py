"""Products take in the adds, copies and views around them, so that later passes know a dense layer as linear."""

from typing import Any

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    capture,
    may_outlive,
    one_of,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.axes import order_of, reshaped
from fxfusion.builtin.calls import is_typed
from fxfusion.ir.desc import same_size


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MatMulAdd")
class MatMulAdd(PatternFusionPass):
    """a @ b + c is addmm(c, a, b).

    a and b are matrices, and c has their dtype and broadcasts to their product.
    """

    @pattern
    def matmul_add(self, a: Value, b: Value, c: Value) -> Any:
        return a @ b + c

    def meet_requirements(self, match: Match) -> Any:
        return match["a"].ndim == match["b"].ndim == 2 or Reject("addmm takes matrices")

    def replacement(self, match: Match) -> Any:
        return torch.addmm(match["c"], match["a"], match["b"])


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.DropBroadcast")
class DropBroadcast(PatternFusionPass):
    """repeat(a) @ b is a @ b, and repeat(a) * b is a * b, for expand, repeat and tile, on either operand.

    Only new axes and axes of size 1 are repeated, for a matmul only batch axes, and the other operand has
    their full size. A matmul's constant operand that holds the same matrix throughout counts as repeated.
    """

    recursive = True

    @pattern
    def product(self, a: Value, b: Value) -> Any:
        repeated = capture("copies", may_outlive(call(ops.REPEAT, a)))
        matrices = one_of(repeated, capture("copies", only_if(a, _holds_one_matrix)))
        return only_if(one_of(b @ matrices, capture("on the left", matrices @ b), b * repeated), is_typed)

    def meet_requirements(self, match: Match) -> Any:
        a, copies = match["a"], match["copies"]
        if copies.is_written or copies is match["b"]:
            return SKIP
        if match.outputs[0].op == "matmul" and not same_shape(a.shape[-2:], copies.shape[-2:]):
            return Reject("rows or columns are repeated, and a matmul broadcasts only its batch axes")
        sizes = zip(a.shape[::-1], copies.shape[::-1])
        broadcasts = all(same_size(before, 1) or same_size(before, after) for before, after in sizes)
        return broadcasts or Reject("an axis longer than 1 is repeated, which broadcasting does not do")

    def replacement(self, match: Match) -> Any:
        a, b, product = match["a"], match["b"], match.outputs[0]
        if a is match["copies"]:
            a = a.constant[(0,) * (a.ndim - 2)].clone()
        result = a * b if product.op == "mul" else a @ b if "on the left" in match else b @ a
        fits = same_shape(result.shape, product.shape)
        return result if fits else Reject("the other operand lacks the repeated axes")


def _holds_one_matrix(operand: Value) -> bool:
    known = operand.constant
    if known is None or known.ndim < 3 or known.numel() == 0:
        return False
    first, last = known[(0,) * (known.ndim - 2)], known[(-1,) * (known.ndim - 2)]
    # The last matrix rules out nearly every real batch of weights without reading the rest.
    return torch.equal(first, last) and torch.equal(first.expand_as(known), known)


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MatMulToLinear")
class MatMulToLinear(PatternFusionPass):
    """x @ w + b, for x of any rank, and addmm(b, x, w) are linear(x, w.T, b), and x @ w.T is linear(x, w).

    w is a floating-point matrix, and b has the product's dtype and one element for each of its columns. A
    product without a bias changes only if w is constant or transposed. An addmm changes only if it scales
    nothing and w is a constant or a transposed weight.
    """

    @pattern
    def dense(self, x: Value, w: Value, b: Value) -> Any:
        transposed = only_if(call(ops.TRANSPOSE, w), lambda view: order_of(view) == [1, 0])
        matrix = only_if(one_of(capture("transposed", may_outlive(transposed)), w), _is_float_matrix)
        product = capture("product", x @ matrix)
        return only_if(one_of(product + b, product, call("addmm", b, x, matrix)), is_typed)

    def meet_requirements(self, match: Match) -> Any:
        x, w, b, result = match["x"], match["w"], match.get("b"), match.outputs[0]
        if "product" in match:
            if b is not None and not _is_bias(b, match["product"]):
                return SKIP
            return w.constant is not None or "transposed" in match or (b is not None and x.ndim != 2) or SKIP
        if w.constant is None and not ("transposed" in match and w.op == "get_attr"):
            return SKIP
        if result["alpha"] != 1 or result["beta"] != 1:
            return Reject("linear has no alpha or beta")
        return _is_bias(b, result) or Reject("what is added is not one element for each column")

    def replacement(self, match: Match) -> Any:
        w, b = match["w"], match.get("b")
        # The transpose of a constant stays a view, so a weight that is also used elsewhere is not copied.
        weight = w if "transposed" in match else _known(w).t()
        return F.linear(match["x"], weight, None if b is None else reshaped(_known(b), b.shape[-1:]))


def _is_float_matrix(w: Value) -> bool:
    return w.is_tensor and w.ndim == 2 and w.dtype.is_floating_point


def _is_bias(bias: Value, product: Value) -> bool:
    row = [*[1] * (bias.ndim - 1), *product.shape[-1:]]
    fits = bias.ndim <= product.ndim and same_shape(bias.shape, row)
    return fits and (bias.dtype, bias.device) == (product.dtype, product.device)


def _known(value: Value) -> Any:
    return value if value.constant is None else value.constant


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.UnflattenLinear")
class UnflattenLinear(PatternFusionPass):
    """linear(x.reshape(-1, k), w, b).reshape(*rows, n) is linear(x, w, b), which takes any number of axes.

    Only the reshape reads the linear, and at least one of the two reshapes keeps the last axis. The other one
    stays if it is still needed.
    """

    @pattern
    def flattened(self, x: Value) -> Any:
        rows = may_outlive(only_if(call(ops.RESHAPE, x), is_typed))
        return call(ops.RESHAPE, capture("layer", only_if(call("linear", rows), is_dense_layer)))

    def replacement(self, match: Match) -> Any:
        x, layer, shape = match["x"], match["layer"], match.outputs[0].shape
        features, width = layer["weight"].shape
        if same_shape(shape[-1:], [features]):
            x = reshaped(x, [*shape[:-1], width])
        elif not same_shape(x.shape[-1:], [width]):
            return Reject("neither reshape keeps the last axis")
        return reshaped(layer.with_args(input=x), shape)


def is_dense_layer(layer: Value) -> bool:
    """True for a linear that treats all the rows of its input alike."""
    return is_typed(layer) and layer["weight"].ndim == 2 and (layer["bias"] is None or layer["bias"].ndim < 2)
