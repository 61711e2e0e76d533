"""linear(norm(x) * g + s, w, b) = linear(norm(x), w * g, b + w @ s)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import REG_FUSION_PASS, CustomPassStage, Value
from fxfusion.builtin.folding.base import FoldingPass
from fxfusion.builtin.folding.channels import PerChannel, as_scale, as_shift
from fxfusion.builtin.folding.commuting_ops import called_on, carried, only_moves
from fxfusion.builtin.folding.layers import Layer
from fxfusion.builtin.folding.numerics import CannotFold, exact, frozen, stored

_Affine = tuple[Value, PerChannel, PerChannel]  # a value, and the gain and shift that it holds


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldNormAffine")
class FoldNormAffine(FoldingPass):
    """The gain and shift of a LayerNorm or RMSNorm, its own or written out after it, move into the linears
    that follow: linear(n * g + s, w, b) is linear(n, w * g, b + w @ s).

    The norm is over the last axis, and apart from reshapes, slices and casts on the way all its users are
    linears or matrix products with frozen weights. None of those weights is shared, as a tied embedding is,
    and the new ones neither overflow nor underflow their dtype.
    """

    roots = ("layer_norm", "rms_norm")
    optional = True

    def fold(self, node: Value) -> None:
        gain, shift = node["weight"], node.arguments.get("bias")
        if gain is None and shift is None and not _gain_follows(node):
            return
        if len(node["normalized_shape"]) != 1 or type(width := node.shape[-1]) is not int:
            raise CannotFold("the norm is not over one axis of a fixed size")
        ones = torch.ones(width, dtype=torch.float64)
        tree = _Tree(node)
        tree.follow(
            node,
            PerChannel(ones if gain is None else exact(frozen(gain)), -1),
            PerChannel(0 * ones if shift is None else exact(frozen(shift)), -1),
        )
        for layer, _, _ in tree.layers.values():
            if self.copies.is_shared(layer.weight, [layer.node]):
                raise CannotFold(f"`{layer.weight.name}` is shared, and would have to be copied")
        self.rebuild([node, *tree.moves, *tree.removed, *tree.layers], tree.remake)


@dataclass
class _Tree:
    """Everything between a norm and the layers that it feeds."""

    norm: Value
    moves: set[Value] = field(default_factory=set)
    removed: dict[Value, Value] = field(default_factory=dict)  # multiplies and adds, with their operands
    layers: dict[Value, tuple[Layer, Tensor, Tensor]] = field(default_factory=dict)  # with gain and shift

    def follow(self, value: Value, gain: PerChannel, shift: PerChannel) -> None:
        pending = [(value, gain, shift)]
        while pending:
            pending += self._visit_users(*pending.pop())

    def _visit_users(self, value: Value, gain: PerChannel, shift: PerChannel) -> Iterator[_Affine]:
        """Gives the users that are to be followed in turn."""
        for user in value.users:
            layer = Layer.of(user)
            if layer and not layer.is_conv and layer.input is value and layer.bias is not value:
                self.layers[user] = layer, gain.along(-1, user), shift.along(-1, user)
            elif only_moves(user) or _is_float_cast(user):
                self.moves.add(user)
                yield user, carried(user, gain, forward=True), carried(user, shift, forward=True)
            elif found := as_scale(user):
                self.removed[user] = value
                factor = found[1].along(gain.axis or -1, self.norm)
                yield user, gain.times(factor), shift.times(factor)
            elif found := as_shift(user):
                self.removed[user] = value
                term = found[1].along(gain.axis or -1, self.norm)
                yield user, gain, PerChannel(shift.values + term, shift.axis)
            else:
                reader = "the graph's output" if user.op == "output" else f"`{user.name}`"
                raise CannotFold(f"{reader} uses the norm's result, and is not a linear")

    def remake(self, node: Value, new: Callable[[Any], Any]) -> Any:
        if node is self.norm:
            plain = F.layer_norm if node.op == "layer_norm" else F.rms_norm
            return plain(node["input"], node["normalized_shape"], eps=node["eps"])
        if node in self.removed:
            return new(self.removed[node])
        if node in self.moves:
            return called_on(node, new(node["input"]))
        layer, gain, shift = self.layers[node]
        weight, bias = frozen(layer.weight), new(layer.bias)
        if shift.any():
            wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
            moved = exact((wide if layer.outputs_first else wide.T) @ shift.to(wide))
            bias = stored(moved if layer.bias is None else exact(frozen(layer.bias)) + moved, node)
        return layer.call(new(layer.input), layer.scale_inputs(weight, gain), bias)


def _gain_follows(value: Value) -> bool:
    pending = value.users
    while pending:
        user = pending.pop()
        if only_moves(user) or _is_float_cast(user):
            pending += user.users
        elif as_scale(user) or as_shift(user):
            return True
    return False


def _is_float_cast(node: Value) -> bool:
    if node.op != "to" or not node.is_tensor or len(node.inputs) != 1:
        return False
    # A cast to eight bits rounds on purpose.
    return node.dtype.is_floating_point and node.dtype.itemsize > 1 and node.device == node["input"].device
