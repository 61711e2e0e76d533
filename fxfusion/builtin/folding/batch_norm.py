"""batch_norm(layer(x, w, b)) = layer(x, w * s, (b - mean) * s + beta), where s = gamma / sqrt(var + eps)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, Graph, SubgraphBoundary, Value
from fxfusion.builtin.folding.base import FoldingPass
from fxfusion.builtin.folding.channels import as_scale, as_shift
from fxfusion.builtin.folding.layers import Layer
from fxfusion.builtin.folding.numerics import CannotFold, exact, frozen, stored

_STATE = ("weight", "bias", "running_mean", "running_var")


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldBatchNorm")
class FoldBatchNorm(FoldingPass):
    """BatchNorm joins the conv, transposed conv, linear or matrix product in front of it: with
    s = gamma / sqrt(var + eps), batch_norm(layer(x, w, b)) is layer(x, w * s, (b - mean) * s + beta).

    The norm uses running statistics, its channels are the layer's output channels, and nothing else reads the
    layer's result. All weights are frozen, the new ones fit their dtype, and no big shared weight is copied.
    Constant scales and shifts between two such norms join the layer too.
    """

    roots = ("batch_norm",)

    def begin(self, graph: Graph) -> None:
        super().begin(graph)
        self.made: set[Value] = set()  # the layers that have taken in a norm in this sweep

    def fold(self, node: Value) -> None:
        if (layer := Layer.of(node["input"]) or self._absorb_affine(node["input"])) is None:
            return
        if node["training"] is not False or node["running_var"] is None:
            raise CannotFold("in training mode the norm uses the batch's own statistics")
        if node.ndim + layer.axis != 1:
            raise CannotFold("the norm's channel axis is not the layer's output axis")
        if len(layer.node.users) > 1:
            raise CannotFold(f"`{layer.node.name}` has an outside user besides the norm")
        # A block that runs several times, as in a Siamese net, keeps one set of weights.
        repeats, key = [], _key(layer, node)
        for reader in layer.weight.users:
            other, norms = Layer.of(reader), reader.users
            if other and len(norms) == 1 and norms[0].op == "batch_norm" and _key(other, norms[0]) == key:
                repeats.append((other, norms[0]))
        copied = self.copies.cost([(layer.weight, [other.node for other, _ in repeats])])
        weight, bias = _folded(layer, node)
        done = [
            self.rewriter.replace(
                SubgraphBoundary([other.node, norm], outputs=[norm]),
                lambda *inputs, other=other: other.call(other.input, weight, bias),
            )
            for other, norm in repeats
        ]
        self.copies.copied_bytes += copied if any(done) else 0
        self.made.update(result[0] for result in done if isinstance(result, tuple))

    def _absorb_affine(self, value: Value) -> Layer | None:
        """Folds the scales and shifts between one norm and the next.

        Left to their own passes, a run of norms with such steps between them would take a round for each norm.
        """
        steps = []
        while value not in self.made:
            if len(value.users) > 1 or (found := as_scale(value) or as_shift(value)) is None:
                return None
            steps.append((value, found[1]))
            value = found[0]
        if (layer := Layer.of(value)) is None or layer.bias is None or len(layer.weight.users) > 1:
            return None
        scale, bias = torch.ones((), dtype=torch.float64), exact(frozen(layer.bias))
        for step, constant in reversed(steps):
            numbers = constant.along(layer.axis, value)
            scale, bias = (
                (scale * numbers, bias * numbers) if step.op in ("mul", "div") else (scale, bias + numbers)
            )
        weight, bias = layer.scale_outputs(frozen(layer.weight), scale), stored(bias, value)
        nodes = [value, *(step for step, _ in reversed(steps))]
        done = self.rewriter.replace(
            SubgraphBoundary(nodes, outputs=nodes[-1:]), lambda *inputs: layer.call(layer.input, weight, bias)
        )
        return Layer.of(done[0]) if isinstance(done, tuple) else None


def _key(layer: Layer, norm: Value) -> tuple[Any, ...]:
    """Equal for two layers and norms that fold to the same weights."""
    own = layer.node.op, layer.node.ndim, layer.groups, layer.weight, layer.bias, norm["input"] is layer.node
    return *own, *(norm[name] for name in (*_STATE, "training", "eps"))


def _folded(layer: Layer, norm: Value) -> tuple[Tensor, Tensor]:
    given = layer.bias, *(norm[name] for name in _STATE)
    bias, gamma, beta, mean, var = (
        absent if value is None else exact(frozen(value)) for value, absent in zip(given, (0, 1, 0, 0, 1))
    )
    scale = torch.rsqrt(var + norm["eps"]) * gamma
    # Trained nets have channels that decayed to nothing, and those may as well round to zero.
    weight = layer.scale_outputs(frozen(layer.weight), scale, dead_channels=True)
    return weight, stored((bias - mean) * scale + beta, layer.node)
