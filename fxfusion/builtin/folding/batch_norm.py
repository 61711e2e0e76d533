"""batch_norm(layer(x, w, b)) = layer(x, w * s, (b - mean) * s + beta), where s = gamma / sqrt(var + eps)."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from fxfusion import (
    REG_FUSION_PASS,
    CustomPassStage,
    Graph,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    chain,
    only_if,
    pattern,
)
from fxfusion.builtin.folding.channels import along, as_affine
from fxfusion.builtin.folding.copies import Copies
from fxfusion.builtin.folding.layers import Layer, any_layer
from fxfusion.builtin.folding.numerics import exact_or, frozen, stored
from fxfusion.ir.literals import exact_key
from fxfusion.support.torch_internals import DisableTorchFunction


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldBatchNorm")
class FoldBatchNorm(PatternFusionPass):
    """BatchNorm joins the conv, transposed conv, linear or matrix product in front of it: with
    s = gamma / sqrt(var + eps), batch_norm(layer(x, w, b)) is layer(x, w * s, (b - mean) * s + beta).

    The norm uses running statistics, its channels are the layer's output channels, and nothing else reads the
    layer's result. All weights are frozen, the new ones fit their dtype, and no big shared weight is copied.
    Weights in 16 bits take only powers of two, which do not round them again.
    Constant scales and shifts between the two join the layer too.
    """

    def __init__(self) -> None:
        self.copies = Copies()

    def applies_to(self, graph: Graph) -> bool:
        # A block that runs several times, as in a Siamese net, keeps one set of weights.
        self.repeated: dict[Hashable, tuple[Tensor, Tensor]] = {}
        return True

    @pattern
    def normed_layer(self) -> Any:
        scaled = chain(any_layer(), lambda y: only_if(call(["mul", "div", "add", "sub"], y), as_affine))
        return call("batch_norm", scaled)

    def meet_requirements(self, match: Match) -> Any:
        first, *_, norm = match.nodes
        if norm["training"] is not False or norm["running_var"] is None:
            return Reject("in training mode the norm uses the batch's own statistics")
        aligned = norm.ndim + Layer(first).axis == 1
        return aligned or Reject("the norm's channel axis is not the layer's output axis")

    def replacement(self, match: Match) -> Any:
        first, *steps, norm = match.nodes
        layer, block = Layer(first), _block(first)
        if (folded := self.repeated.get(block)) is None:
            frozen(layer.weight)
            runs = 1 + sum(
                _block(other) == block for other in layer.weight.users if block and other is not first
            )
            copied = self.copies.cost([layer.weight], readers=runs)
            with DisableTorchFunction():  # arithmetic on real tensors is quicker out of the recorder's sight
                folded = _folded(layer, steps, norm)
            self.copies.copied_bytes += copied
            if runs > 1:
                self.repeated[block] = folded
        return layer.call(layer.input, *folded)


def _folded(layer: Layer, steps: list[Value], norm: Value) -> tuple[Tensor, Tensor]:
    scale = exact_or(norm["weight"], 1) * (exact_or(norm["running_var"], 1) + norm["eps"]).rsqrt()
    bias, gain = exact_or(layer.bias, 0), scale.new_ones(())
    for parts in filter(None, map(as_affine, steps)):  # idle dropout is a step too
        factor, term = (along(part, layer.axis, layer.node).flatten() for part in parts)
        bias, gain = bias * factor + term, gain * factor
    bias = (bias - exact_or(norm["running_mean"], 0)) * scale + exact_or(norm["bias"], 0)
    # Trained norms have channels that decayed to nothing, and those may as well round to zero.
    weight = layer.scale_outputs(frozen(layer.weight), gain * scale, dead_channels=not steps)
    return weight, stored(bias, layer.node)


def _block(node: Value) -> Hashable:
    """Equal for two layers, each read by a norm alone, that fold to the same weights. None for other nodes."""
    if [user.op for user in node.users] != ["batch_norm"] or (layer := Layer.of(node)) is None:
        return None
    weights = [weight.node for weight in (layer.weight, layer.bias) if weight is not None]
    return node.op, node.ndim, layer.groups, exact_key([weights, node.users[0].node.args[1:]])
