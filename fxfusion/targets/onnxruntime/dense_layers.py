"""A linear is a 1x1 conv on an image of its rows, and a batch of linears is a grouped one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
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
from fxfusion.builtin.calls import call_like, is_activation, is_typed, only_user
from fxfusion.builtin.layout.axes import order_of, reshaped
from fxfusion.targets.onnxruntime.support import BLOCK, CONFLICTING_WIDTH, unfit

# Between two layers that are narrower than this, the convs do not win back the cost of changing the layout.
MIN_HIDDEN_WIDTH = 1024
_OPERANDS = {
    "linear": ("input", "weight", "bias"),
    "baddbmm": ("batch1", "batch2", "input"),
    "matmul": ("input", "other"),
}


@dataclass
class _Layer:
    """A linear on [..., width], or a batch of them on [groups, rows, width]."""

    call: Value
    x: Value
    weight: Value
    bias: Value | None = None

    @property
    def is_batched(self) -> bool:
        return self.call.op != "linear"

    @property
    def groups(self) -> int:
        return self.weight.shape[0] if self.is_batched else 1

    def as_conv(self, image: Any) -> Any:
        weight: Any = self.weight.constant
        bias = None if self.bias is None else self.bias.constant
        if self.is_batched:
            bias = None if bias is None else bias.expand(self.groups, 1, weight.shape[2]).flatten()
            weight = weight.mT.flatten(0, 1)
        return F.conv2d(image, weight[..., None, None], bias, groups=self.groups)


def _layer(call: Value) -> _Layer | None:
    return _Layer(call, *(call[name] for name in _OPERANDS[call.op])) if call.op in _OPERANDS else None


def _unfit(layer: _Layer) -> str | None:
    """Why ONNX Runtime's blocked conv cannot take the layer, or None if it can."""
    call, x, weight, bias = layer.call, layer.x, layer.weight, layer.bias
    if problem := unfit(call, x, weight, bias):
        return problem
    if len(weight.users) > 1:
        return "its weight is shared, and would have to be copied"
    if any(size % BLOCK for size in weight.shape[-2:]):
        return f"its widths are not multiples of {BLOCK}"
    if not layer.is_batched:
        fits = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    else:
        fits = x.ndim == weight.ndim == 3 and same_shape(x.shape[:1], weight.shape[:1])
        fits &= bias is None or (call["alpha"] == call["beta"] == 1 and bias.shape[-2:-1] in ((), (1,)))
    return None if fits else "it is not a plain product with one bias for each output"


def _regrouping(rows: Value) -> list[Value]:
    """The views that cut [rows, groups * width] into [groups, rows, width], if they follow."""
    cut = only_user(rows)
    if rows.ndim != 2 or cut is None or cut.op not in ops.RESHAPE or not is_typed(cut) or cut.ndim != 3:
        return []
    swap = only_user(cut)
    fits = swap is not None and order_of(swap) == [1, 0, 2] and same_shape(cut.shape[:1], rows.shape[:1])
    return [cut, swap] if swap is not None and fits else []


def _chain(first: _Layer) -> tuple[list[_Layer], list[Value]]:
    """The layers that each feed only the next, and all the calls from the first to the last one's activation."""
    layers, nodes = [first], [first.call]
    while True:
        while (
            (user := only_user(nodes[-1])) is not None and is_activation(user) and user.dtype == first.x.dtype
        ):
            nodes.append(user)
        views = [] if layers[-1].is_batched else _regrouping(nodes[-1])
        source = (views or nodes)[-1]
        following = None if (user := only_user(source)) is None else _layer(user)
        if following is None or following.x is not source or _unfit(following):
            return layers, nodes
        if following.is_batched != (layers[-1].is_batched or bool(views)):
            return layers, nodes
        layers.append(following)
        nodes += [*views, following.call]


def _gains(layers: list[_Layer]) -> bool:
    widths = [layer.x.shape[-1] for layer in layers]
    if len(layers) > 1 and (layers[-1].is_batched or min(widths[1:]) >= MIN_HIDDEN_WIDTH):
        return True
    return any(width % CONFLICTING_WIDTH == 0 for width in widths)


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, name="builtin.LinearsAsConvs")
class LinearsAsConvs(FusionBasePass):
    """For ONNX Runtime, a chain of linears and activations becomes 1x1 convs on an image of the rows, and batched
    linears, such as experts, become grouped convs. Its conv kernels pack every weight once, add the bias
    themselves, and lose no time on wide rows.

    The layers are in float32 on an x86 CPU, their widths are multiples of 16, and their weights are frozen and
    not shared. Either a layer reads a multiple of 1,024 features, or there are several layers that are batched
    or have at least 1,024 features between them.
    """

    def run(self, graph: Graph) -> Reject | None:
        if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            return Reject("its gain has been measured only on x86 CPUs with AVX")
        rewriter = SubgraphRewriter(graph)
        for call in graph.find(*_OPERANDS):
            if call.erased or (first := _layer(call)) is None or first.weight.constant is None:
                continue
            if problem := _unfit(first):
                rewriter.reject(call, problem)
                continue
            layers, nodes = _chain(first)
            if _gains(layers):
                rewriter.replace(
                    SubgraphBoundary(nodes, outputs=nodes[-1:]), partial(_as_convs, layers, nodes)
                )
            else:
                rewriter.reject(call, "at these widths a conv is no faster than a matmul")
        return None


def _as_convs(layers: list[_Layer], nodes: list[Value], *inputs: Value) -> Any:
    first, last, shape = layers[0], layers[-1], nodes[-1].shape
    rows: Any = first.x.transpose(0, 1) if first.is_batched else first.x
    image = rows.reshape(1, -1, 1, first.groups * first.x.shape[-1]).permute(0, 3, 1, 2)
    by_call = {layer.call: layer for layer in layers}
    for node in nodes:
        if node in by_call:
            image = by_call[node].as_conv(image)
        elif is_activation(node):
            image = call_like(node, image, *node.args[1:])
    rows = image.permute(0, 2, 3, 1)
    return (
        rows.reshape(-1, last.groups, shape[-1]).transpose(0, 1) if last.is_batched else reshaped(rows, shape)
    )
