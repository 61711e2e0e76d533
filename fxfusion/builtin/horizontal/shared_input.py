"""layer(x, w1, b1), layer(x, w2, b2), ... = layer(x, cat(w1, w2, ...), cat(b1, b2, ...)).split(widths)."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Each,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    only_if,
    ops,
    pattern,
)
from fxfusion.builtin.calls import bias_of, example_shape, is_activation, is_typed
from fxfusion.ir.sharing import is_read_elsewhere
from fxfusion.ir.windows import for_each_axis
from fxfusion.pipeline.target_registry import traits_of

# Up to this many output elements, an activation that runs by itself costs less than a call to a conv.
MAX_UNFUSED_ELEMENTS = 1 << 16


class _MergeLayers(PatternFusionPass):
    optional = True
    recursive = True  # other passes may give a merged layer new siblings

    def replacement(self, match: Match) -> Any:
        layers = _alike_together(match.outputs)
        weights = [layer["weight"].constant for layer in layers]
        has_bias = any(layer["bias"] is not None for layer in layers)
        bias = torch.cat([bias_of(layer) for layer in layers]) if has_bias else None
        merged = layers[0].with_args(weight=torch.cat(weights), bias=bias)
        pieces = dict(zip(layers, merged.split([len(weight) for weight in weights], 1 - weights[0].ndim)))
        return [pieces[layer] for layer in match.outputs]


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeLinears")
class MergeLinears(_MergeLayers):
    """Linears that read one input, such as Q, K and V, are one wider linear and a split.

    Their weights are frozen matrices that nothing else uses. They may differ in width, and a missing bias
    counts as zeros. For a target that is lowered, experts and gates, or other sets of two or more with
    different activations, are merged apart, so that each activation can go into its kernel.
    """

    @pattern
    def linears(self, x: Value, weight: Each[Value]) -> Any:
        return only_if(call("linear", x, weight), owns_weights)

    def group_siblings(self, siblings: list[Match]) -> Any:
        if not traits_of(self.context).fuses_activations:
            return [siblings]
        fresh = [sibling for sibling in siblings if not _is_merged(sibling.outputs[0])]
        parts = grouped(fresh, lambda sibling: _activation(sibling.outputs[0]))
        return [*(parts if all(len(part) > 1 for part in parts) else [fresh]), SKIP]


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeConvs")
class MergeConvs(_MergeLayers):
    """Convs that read one input are one conv with all their output channels and a split.

    They have the same kernel size, stride, padding and dilation, one group, and frozen weights that nothing
    else uses. Convs with over 65,536 output elements must also be followed by the same activation, or by
    none, because lowering can fuse only one into the merged conv.
    """

    @pattern
    def convs(self, x: Value, weight: Each[Value]) -> Any:
        why = Reject("a grouped conv reads different input channels for different outputs")
        return only_if(
            call(ops.CONV, x, weight), lambda conv: owns_weights(conv) and (conv["groups"] == 1 or why)
        )

    def group_siblings(self, siblings: list[Match]) -> Any:
        why = Reject(
            "no other conv on its input has its kernel size, stride, padding, dilation and activation"
        )
        return [*grouped(siblings, lambda sibling: _kind_of_conv(sibling.outputs[0])), why]


def owns_weights(layer: Value) -> Any:
    """Whether the layer's weights can move into a tensor that it shares with other layers."""
    weight, bias = layer["weight"], layer["bias"]
    if not layer.node.users or not is_typed(layer):
        return False
    if weight.constant is None or (bias is not None and bias.constant is None):
        return Reject("the weights are not frozen constants")
    if weight.ndim < 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return Reject("it does not have one row of weights and one bias for each output")
    return not is_read_elsewhere(weight) or Reject(
        "the weight is also used elsewhere, and would be stored twice"
    )


def _kind_of_conv(conv: Value) -> Hashable:
    rank = conv["weight"].ndim - 2
    geometry = [conv[name] for name in ("stride", "padding", "dilation")]
    geometry = [each if isinstance(each, str) else for_each_axis(each, rank) for each in geometry]
    large = math.prod(example_shape(conv)) > MAX_UNFUSED_ELEMENTS
    return conv["weight"].shape[1:], repr(geometry), _activation(conv) if large else None


def _is_merged(layer: Value) -> bool:
    origin = layer.node.meta.get("origin")
    return origin is not None and "builtin.MergeLinears" in origin.passes


def _activation(layer: Value) -> str | None:
    user, *others = layer.users
    return repr((user.op, user.args[1:], user.node.kwargs)) if not others and is_activation(user) else None


def _alike_together(layers: list[Value]) -> list[Value]:
    """Only neighbours in the merged result can go on to share their next call."""
    runs = (
        run
        for alike in grouped(layers, _activation)
        for run in grouped(alike, lambda layer: (layer.users[0].op, layer["weight"].shape[0]))
    )
    return [layer for run in runs for layer in run]


def grouped(items: list[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
