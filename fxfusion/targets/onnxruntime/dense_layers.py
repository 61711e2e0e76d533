"""A linear is a 1x1 conv on an image of its rows, and a batch of linears is a grouped one."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Graph,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    chain,
    one_of,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.builtin.axes import order_of, reshaped
from fxfusion.builtin.calls import call_like, is_activation, is_typed, only_user
from fxfusion.targets.onnxruntime.support import BLOCK, CONFLICTING_WIDTH, unfit

# Between two layers that are narrower than this, the convs do not win back the cost of changing the layout.
MIN_HIDDEN_WIDTH = 1024
# A chain is looked for behind every call, so a bound on its length keeps the search linear.
MAX_LINKS = 32
# A linear is on [..., width]. The others are batches of linears on [groups, rows, width].
_OPERANDS = {
    "linear": ("input", "weight", "bias"),
    "baddbmm": ("batch1", "batch2", "input"),
    "matmul": ("input", "other", None),
}


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.LinearsAsConvs")
class LinearsAsConvs(PatternFusionPass):
    """For ONNX Runtime, a chain of linears and activations becomes 1x1 convs on an image of the rows, and batched
    linears, such as experts, become grouped convs. Its conv kernels pack every weight once, add the bias
    themselves, and lose no time on wide rows.

    The layers are in float32 on an x86 CPU, their widths are multiples of 16, and their weights are frozen and
    not shared. Either a layer reads a multiple of 1,024 features, or there are several layers that are batched
    or have at least 1,024 features between them.
    """

    def applies_to(self, graph: Graph) -> Any:
        measured = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return measured or Reject("its gain has been measured only on x86 CPUs with AVX")

    @pattern
    def layers(self, x: Value) -> Any:
        linears = _chain_of(x, lambda y: call("linear", y))
        regrouped = only_if(call(ops.TRANSPOSE | ops.RESHAPE, call(ops.RESHAPE, linears)), _cuts_into_groups)
        return one_of(
            linears,
            _chain_of(one_of(regrouped, x), lambda y: one_of(call("baddbmm", batch1=y), call("matmul", y))),
        )

    def meet_requirements(self, match: Match) -> Any:
        layers = [node for node in match.nodes if node.op in _OPERANDS]
        is_batched, user = layers[-1].op != "linear", only_user(match.outputs[0])
        if user is not None and user.op in _OPERANDS and (user.op != "linear") == is_batched and _fits(user):
            return SKIP  # a chain is judged whole, at its end
        if user is not None and _is_float_activation(user):
            return SKIP
        widths = [_operands(layer)[0].shape[-1] for layer in layers]
        gains = len(layers) > 1 and (is_batched or min(widths[1:]) >= MIN_HIDDEN_WIDTH)
        gains = gains or any(width % CONFLICTING_WIDTH == 0 for width in widths)
        return gains or Reject("at these widths a conv is no faster than a matmul")

    def replacement(self, match: Match) -> Any:
        x, shape = match["x"], match.outputs[0].shape
        layers = [node for node in match.nodes if node.op in _OPERANDS]
        first, last = layers[0], layers[-1]
        rows, groups = (x, 1) if first.op == "linear" else (x.transpose(0, 1), first.shape[0])
        image = rows.reshape(1, -1, 1, groups * x.shape[-1]).permute(0, 3, 1, 2)
        for node in match.nodes:
            if node.op in _OPERANDS:
                image = _as_conv(node, image)
            elif is_activation(node):
                image = call_like(node, image, *node.args[1:])
        rows = image.permute(0, 2, 3, 1)
        return (
            reshaped(rows, shape)
            if last.op == "linear"
            else rows.reshape(-1, shape[0], shape[-1]).transpose(0, 1)
        )


def _chain_of(x: Any, layer: Any) -> Any:
    """One or more layers, each with the activations after it."""

    def activation(y: Any) -> Any:
        return only_if(one_of(call(ops.POINTWISE, y), call("sub", other=y)), _is_float_activation)

    return chain(x, lambda y: chain(only_if(layer(y), _fits), activation, 0, MAX_LINKS), 1, MAX_LINKS)


def _is_float_activation(node: Value) -> bool:
    alike = node.op in ops.POINTWISE and is_typed(node) and node.dtype == node.inputs[0].dtype
    return alike and is_activation(node)


def _cuts_into_groups(swap: Value) -> bool:
    """[rows, groups * width] becomes [groups, rows, width]."""
    cut = swap["input"]
    rows = cut["input"]
    return order_of(swap) == [1, 0, 2] and rows.ndim == 2 and same_shape(cut.shape[:1], rows.shape[:1])


def _operands(layer: Value) -> list[Any]:
    """The input, the weight and the bias."""
    return [name and layer[name] for name in _OPERANDS[layer.op]]


def _fits(layer: Value) -> Any:
    """Whether ONNX Runtime's blocked conv can take the layer."""
    x, weight, bias = _operands(layer)
    if weight.constant is None:
        return False
    if problem := unfit(layer, x, weight, bias):
        return Reject(problem)
    if len(weight.users) > 1:
        return Reject("its weight is shared, and would have to be copied")
    if any(size % BLOCK for size in weight.shape[-2:]):
        return Reject(f"its widths are not multiples of {BLOCK}")
    if layer.op == "linear":
        plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    else:
        plain = x.ndim == weight.ndim == 3 and same_shape(x.shape[:1], weight.shape[:1])
        plain &= bias is None or (layer["alpha"] == layer["beta"] == 1 and bias.shape[-2:-1] in ((), (1,)))
    return plain or Reject("it is not a plain product with one bias for each output")


def _as_conv(layer: Value, image: Any) -> Any:
    _, weight, bias = _operands(layer)
    weight, bias = weight.constant, None if bias is None else bias.constant
    if layer.op == "linear":
        return F.conv2d(image, weight[..., None, None], bias)
    groups, _, width = weight.shape
    bias = None if bias is None else bias.expand(groups, 1, width).flatten()
    return F.conv2d(image, weight.mT.flatten(0, 1)[..., None, None], bias, groups=groups)
