"""layer(x, w1, b1), layer(x, w2, b2), ... = layer(x, cat(w1, w2, ...), cat(b1, b2, ...)).split(widths)."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar

import torch

from fxfusion import REG_FUSION_PASS, CustomPassStage, FusionBasePass, Graph, SubgraphBoundary, Value, ops
from fxfusion.builtin.calls import bias_of, example_shape, is_activation, is_typed
from fxfusion.builtin.horizontal.siblings import Siblings
from fxfusion.pipeline.target_registry import traits_of

# Up to this many output elements, an activation that runs by itself costs less than a call to a conv.
MAX_UNFUSED_ELEMENTS = 1 << 16


class _MergeLayers(FusionBasePass):
    optional = True
    layers: ClassVar[Any]

    def kind(self, layer: Value) -> Hashable:
        """Equal for the layers on one input that may be merged. None for a layer that never is."""
        raise NotImplementedError

    def why_alone(self, layer: Value) -> str:
        raise NotImplementedError

    def parts(self, layers: list[Value]) -> list[list[Value]]:
        """Layers of one kind, as the sets that are to be merged."""
        return [layers]

    def run(self, graph: Graph) -> None:
        siblings = Siblings(graph)
        readers = defaultdict(list)
        for layer in graph.find(*self.layers):
            if layer.users and is_typed(layer):
                readers[layer["input"]].append(layer)
        for layers in readers.values():
            if len(layers) < 2:
                continue
            kinds = defaultdict(list)
            for layer in (usable := siblings.with_own_weights(layers)):
                kinds[self.kind(layer)].append(layer)
            for kind, alike in kinds.items():
                if kind is not None and len(alike) > 1:
                    groups = (group for part in self.parts(alike) for group in siblings.groups(part))
                    for group in map(_alike_together, groups):
                        siblings.rewriter.replace(SubgraphBoundary(group), partial(_merged, group))
                elif len(usable) > 1:
                    for layer in alike:
                        siblings.rewriter.reject(layer, self.why_alone(layer))


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeLinears")
class MergeLinears(_MergeLayers):
    """Linears that read one input, such as Q, K and V, are one wider linear and a split.

    Their weights are frozen matrices that nothing else uses. They may differ in width, and a missing bias
    counts as zeros. For a target that is lowered, experts and gates, or other sets of two or more with
    different activations, are merged apart, so that each activation can go into its kernel.
    """

    layers = ("linear",)

    def kind(self, layer: Value) -> Hashable:
        return layer.dtype if layer["weight"].ndim == 2 else None

    def parts(self, layers: list[Value]) -> list[list[Value]]:
        if not traits_of(self.context).fuses_activations:
            return [layers]
        by_activation = defaultdict(list)
        for layer in layers:
            if not _is_merged(layer):
                by_activation[_activation(layer)].append(layer)
        parts = list(by_activation.values())
        return parts if all(len(part) > 1 for part in parts) else [[x for x in layers if not _is_merged(x)]]

    def why_alone(self, layer: Value) -> str:
        return "no other linear on its input has a weight matrix of its kind"


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.MergeConvs")
class MergeConvs(_MergeLayers):
    """Convs that read one input are one conv with all their output channels and a split.

    They have the same kernel size, stride, padding and dilation, one group, and frozen weights that nothing
    else uses. Convs with over 65,536 output elements must also be followed by the same activation, or by
    none, because lowering can fuse only one into the merged conv.
    """

    layers = ops.CONV

    def kind(self, layer: Value) -> Hashable:
        if layer["groups"] != 1:
            return None
        rank = layer["weight"].ndim - 2
        geometry = [layer[name] for name in ("stride", "padding", "dilation")]
        geometry = [each if isinstance(each, str) else list(each) * (rank // len(each)) for each in geometry]
        large = math.prod(example_shape(layer)) > MAX_UNFUSED_ELEMENTS
        return layer["weight"].shape[1:], repr(geometry), _activation(layer) if large else None

    def why_alone(self, layer: Value) -> str:
        if layer["groups"] != 1:
            return "a grouped conv reads different input channels for different outputs"
        return "no other conv on its input has its kernel size, stride, padding, dilation and activation"


def _is_merged(layer: Value) -> bool:
    origin = layer.node.meta.get("origin")
    return origin is not None and "builtin.MergeLinears" in origin.passes


def _activation(layer: Value) -> str | None:
    user, *others = layer.users
    return repr((user.op, user.args[1:], user.node.kwargs)) if not others and is_activation(user) else None


def _alike_together(layers: list[Value]) -> list[Value]:
    """Only neighbours in the merged result can go on to share their next call."""
    runs: dict[Hashable, dict[Hashable, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        runs[_activation(layer)][layer.users[0].op, layer["weight"].shape[0]].append(layer)
    return [layer for by_width in runs.values() for run in by_width.values() for layer in run]


def _merged(layers: list[Value], *inputs: Value) -> Any:
    first: Any = layers[0]
    weights = [layer["weight"].constant for layer in layers]
    has_bias = any(layer["bias"] is not None for layer in layers)
    bias = torch.cat([bias_of(layer) for layer in layers]) if has_bias else None
    merged = first.node.target(first["input"], torch.cat(weights), bias, *first.args[3:])
    return merged.split([len(weight) for weight in weights], 1 - weights[0].ndim)
