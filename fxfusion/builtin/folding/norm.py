"""linear(norm(x) * g + s, w, b) = linear(norm(x), w * g, b + w @ s)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, FusionBasePass, Graph, SubgraphRewriter, Value
from fxfusion.builtin.folding.channels import along, as_affine
from fxfusion.builtin.folding.commuting_ops import carried, only_moves
from fxfusion.builtin.folding.layers import Layer
from fxfusion.builtin.folding.numerics import exact, exact_or, frozen, stored
from fxfusion.builtin.folding.span import Span, fold_each
from fxfusion.errors import Refused
from fxfusion.ir.sharing import is_read_elsewhere

MIN_WORTH_16_BITS = 1 << 16  # elements


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldNormAffine")
class FoldNormAffine(FusionBasePass):
    """The gain and shift of a LayerNorm or RMSNorm, its own or written out after it, move into the linears
    that follow: linear(n * g + s, w, b) is linear(n, w * g, b + w @ s).

    The norm is over the last axis, and apart from reshapes, slices and casts on the way all its users are
    linears or matrix products with frozen weights. None of those weights is shared, as a tied embedding is,
    or is large and exact in 16 bits, in which a target may keep it. The new ones neither overflow nor underflow
    their dtype. Weights in 16 bits take only powers of two, which do not round them again.
    """

    optional = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        norms = graph.find("layer_norm", "rms_norm")
        fold_each(rewriter, norms, lambda norm: _has_affine(norm) and _Tree(norm).replace(rewriter))


class _Tree(Span):
    """Everything between a norm and the layers that it feeds."""

    def __init__(self, norm: Value) -> None:
        super().__init__()
        if len(norm["normalized_shape"]) != 1 or type(width := norm.shape[-1]) is not int:
            raise Refused("the norm is not over one axis of a fixed size")
        self.norm, ones = norm, torch.ones(width, dtype=torch.float64)
        self.links.add(norm)
        own = exact_or(norm["weight"], 1), exact_or(norm.arguments.get("bias"), 0)
        # The gain and the shift that each value holds.
        self.held = {norm: tuple(ones * part for part in own)}
        pending = [norm]
        for value in pending:
            pending += [user for user in value.users if self._passes_on(value, user)]
        for layer in self.layers.values():
            if _is_large_in_16_bits(frozen(layer.weight)):
                raise Refused(f"`{layer.weight.name}` is exact in 16 bits, and would no longer be")
            if is_read_elsewhere(layer.weight):
                raise Refused(f"`{layer.weight.name}` is shared, and would have to be copied")

    def _passes_on(self, value: Value, user: Value) -> bool:
        gain, shift = self.held[value]
        layer = Layer.of(user)
        if layer and not layer.is_conv and layer.input is value and layer.bias is not value:
            along(gain, -1, user)
            self.layers[user] = layer
        elif _keeps_values(user):
            self.links.add(user)
            self.held[user] = carried(user, gain, forward=True), carried(user, shift, forward=True)
        elif parts := as_affine(user):
            self.removed[user] = value
            factor, term = (along(part, -gain.ndim, self.norm) for part in parts)
            self.held[user] = gain * factor, shift * factor + term
        else:
            reader = "the graph's output" if user.op == "output" else f"`{user.name}`"
            raise Refused(f"{reader} uses the norm's result, and is not a linear")
        return user in self.held

    def new_arguments(self, link: Value) -> dict[str, Any]:
        if link is self.norm:
            return dict.fromkeys(link.arguments.keys() & {"weight", "bias"})
        return super().new_arguments(link)

    def new_weights(self, layer: Layer) -> tuple[Tensor, Any]:
        gain, shift = self.held[layer.input]
        weight, bias = frozen(layer.weight), self.new(layer.bias)
        if shift.any():
            wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
            moved = exact((wide if layer.outputs_first else wide.T) @ shift.to(wide))
            bias = stored(exact_or(layer.bias, 0) + moved, layer.node)
        return layer.scale_inputs(weight, gain), bias


def _is_large_in_16_bits(weight: Tensor) -> bool:
    """True for a 16-bit checkpoint, also one that was loaded in float32. One row is evidence enough to go by."""
    if weight.itemsize > 4 or weight.numel() < MIN_WORTH_16_BITS:
        return False
    if weight.itemsize == 2:
        return True
    row = weight[0]
    return bool(row.any()) and any(
        row.to(dtype).float().equal(row) for dtype in (torch.bfloat16, torch.float16)
    )


def _has_affine(norm: Value) -> bool:
    """Of its own, or written out after it."""
    users = norm.users
    for user in users:
        users += user.users if _keeps_values(user) else []
    return norm["weight"] is not None or norm.arguments.get("bias") is not None or any(map(as_affine, users))


def _keeps_values(node: Value) -> bool:
    if node.op != "to" or not node.is_tensor or len(node.inputs) != 1:
        return only_moves(node)
    # A cast to eight bits rounds on purpose.
    return node.dtype.is_floating_point and node.dtype.itemsize > 1 and node.device == node["input"].device
