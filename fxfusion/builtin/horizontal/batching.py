"""linear(x1, w1, b1), linear(x2, w2, b2), ... = baddbmm(stack(b), stack(x), stack(w).mT).unbind()."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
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
)
from fxfusion.builtin.calls import bias_of, example_shape, is_activation, is_typed
from fxfusion.builtin.horizontal.shared_input import grouped, owns_weights
from fxfusion.builtin.horizontal.side_by_side import are_neighbours, cut_of, lanes_of
from fxfusion.pipeline.target_registry import traits_of

# Batching saves the overhead of calls. Beyond these sizes that is small next to the copy of the inputs.
MAX_WEIGHT_ELEMENTS = 1 << 18
MAX_ROWS = 1 << 10
MAX_MULTIPLIES = 1 << 24
MIN_NARROWED_ELEMENTS = 1 << 12  # a smaller weight gains more from stacking than from a lower precision


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.BatchLinears")
class BatchLinears(FusionBasePass):
    """Linears of one shape on different inputs, such as experts or towers, are one baddbmm and an unbind.

    None is computed from another, and their weights are frozen matrices that nothing else uses. For the
    example inputs each has at most 262,144 weights, 1,024 rows and 16,777,216 multiplications. A mere pair
    whose inputs must be stacked and flattened stays if its results go separate ways at once, and for
    ONNX Runtime every pair stays. Under precision=, a linear with 4,096 weights or more stays, to be narrowed.
    """

    optional = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        layers = [layer for layer in graph.find("linear") if layer.users and is_typed(layer)]
        kinds: dict[Value, str] = {}
        for alike in (alike for alike in grouped(layers, _kind) if len(alike) > 1):
            usable = []
            for layer in alike:
                if verdict := _is_small(layer, self.context.precision) and owns_weights(layer):
                    usable.append(layer)
                else:
                    rewriter.reject(layer, verdict.reason)
            kinds |= dict.fromkeys(usable, _kind(alike[0])) if len(usable) > 1 else {}
        for level in _levels(graph, kinds) if kinds else ():
            if len(level) == 1:
                rewriter.reject(level[0], "the other linears of its shape depend on it, or it on them")
            elif len(level) == 2 and not traits_of(self.context).batches_pairs:
                rewriter.reject(level[0], "the target runs a pair faster apart, on packed weights")
            elif len({layer["input"] for layer in level}) > 1:
                for group in map(_in_order_of_inputs, rewriter.groups(level, SubgraphBoundary)):
                    rewriter.replace(SubgraphBoundary(group), partial(_batched, group))


def _kind(layer: Value) -> str:
    return repr((layer.shape, layer["weight"].shape, layer.dtype, layer.device))


def _is_small(layer: Value, precision: str | None) -> Any:
    weights, rows = layer["weight"].numel(), math.prod(example_shape(layer)[:-1])
    if precision and weights >= MIN_NARROWED_ELEMENTS:
        return Reject(f"stacked, it could not be offered in {precision}")
    if weights <= MAX_WEIGHT_ELEMENTS and rows <= MAX_ROWS and rows * weights <= MAX_MULTIPLIES:
        return True
    return Reject(f"with {rows} rows and {weights} weights it is too large to gain from stacking")


def _levels(graph: Graph, kinds: dict[Value, str]) -> list[list[Value]]:
    """Groups layers by kind and by the longest chain of that kind behind them, so none feeds its group."""
    levels: dict[Hashable, list[Value]] = defaultdict(list)
    chains: dict[Value, dict[str, int]] = {}
    for node in graph.nodes:
        longest: dict[str, int] = {}
        for operand in node.inputs:
            other = chains.get(operand, longest)
            if not longest:
                longest = other
            elif other is not longest:
                longest = longest | {kind: n for kind, n in other.items() if n > longest.get(kind, 0)}
        if kind := kinds.get(node):
            longest = longest | {kind: longest.get(kind, 0) + 1}
            levels[kind, longest[kind]].append(node)
        chains[node] = longest
    return list(levels.values())


def _in_order_of_inputs(layers: list[Value]) -> list[Value]:
    """Pieces of one tensor are stacked for free only in the order in which they lie."""
    if all(cut_of(layer["input"]) is not None for layer in layers):
        return sorted(layers, key=lambda layer: (layer["input"]["input"].node, layer["input"]["index"]))
    return layers


def _is_stray_pair(layers: list[Value]) -> bool:
    """Such as the first layers of an encoder and its decoder, which are alike and independent by chance."""
    if len(layers) > 2 or layers[0].ndim <= 2 or are_neighbours([layer["input"] for layer in layers]):
        return False
    users = (user for layer in layers for user in layer.users)
    return not any(is_activation(user) or user.op in ("linear", "stack", "cat", "output") for user in users)


def _batched(layers: list[Value], *inputs: Value) -> Any:
    if _is_stray_pair(layers):
        return Reject("stacking and reshaping for one pair would cost more calls than it saves")
    x = lanes_of([layer["input"] for layer in layers]).at(0)
    rows = x.unsqueeze(1) if x.ndim == 2 else x.flatten(1, -2) if x.ndim > 3 else x
    weight = torch.stack([layer["weight"].constant.t() for layer in layers])
    if any(layer["bias"] is not None for layer in layers):
        result = torch.baddbmm(torch.stack([bias_of(layer)[None] for layer in layers]), rows, weight)
    else:
        result = torch.bmm(rows, weight)
    return (result if x.ndim == 3 else result.reshape(len(layers), *layers[0].shape)).unbind()
