"""Finds the values that all change by one factor when a scale moves into weights."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from fxfusion import Value, same_shape
from fxfusion.builtin.folding.channels import along, as_scale, known_operand
from fxfusion.builtin.folding.commuting_ops import carried, carries_scale, only_picks
from fxfusion.builtin.folding.layers import Layer
from fxfusion.builtin.folding.numerics import exact, frozen, stored
from fxfusion.builtin.folding.span import Span
from fxfusion.errors import Refused

# A number that exceeds the largest float16 by less than this still rounds to it.
FLOAT16_SLACK = 16


class Region(Span):
    """Backward, the scale's operand and all that is tied to it are multiplied by the scale. Forward, its
    result and all that is tied to that are divided by it. The layers at the region's edge make up for the
    change. A ``greedy`` region also takes in the further scales that it meets in its direction.
    """

    def __init__(
        self, start: Value, operand: Value, scale: Tensor, forward: bool, greedy: bool = False
    ) -> None:
        super().__init__()
        self.start, self.forward, self.greedy = start, forward, greedy
        self.scales: dict[Value, Tensor] = {}  # of the values that change
        self.removed[start] = operand
        self.taken: set[Value] = set()  # those of the multiplies that only a greedy region removes
        self._pending: deque[Value] = deque()
        self._join(start if forward else operand, scale)

    def grow(self) -> Region:
        """Raises Refused at the first node that can neither pass the scale on nor absorb it."""
        while self._pending:
            value = self._pending.popleft()
            self._meet_producer(value)
            for user in value.users:
                if user not in self.taken and (user is not self.start or self.forward):
                    self._meet_user(value, user)
        if not self.layers:
            raise Refused("the scale reaches no conv or linear")
        if self.start.dtype == torch.float16 and self._may_overflow():
            raise Refused("the values on the way would grow, and could overflow torch.float16")
        return self

    def _may_overflow(self) -> bool:
        """Nothing is known of the values' size, so none may grow beyond one that the model itself computes."""
        # Backward, a layer that reads the region would see what the picks drop.
        read_aside = not self.forward and any(layer.input in self.scales for layer in self.layers.values())
        if not read_aside and sum(map(self._headroom_needed, self.links)) < FLOAT16_SLACK:
            return False
        return any(bool((self._gain(value).abs() > 1).any()) for value in self.scales)

    def _headroom_needed(self, link: Value) -> float:
        """By how much an element that counts can be larger on one side of the link than on the other."""
        if only_picks(link):
            return 0
        arms = [known_operand(link[name]) for name in ("input", "other")] if link.op in ("add", "sub") else []
        terms = [exact(arm) * self._gain(link) for arm in arms if arm is not None]
        return float(terms[0].abs().max()) if terms and terms[0].numel() and link["alpha"] == 1 else math.inf

    def _join(self, value: Value, scale: Tensor) -> None:
        if value in self.scales:
            if not self.scales[value].equal(scale):
                raise Refused(f"`{value.name}` would need two different scales")
            return
        if value.is_tensor:
            if value.dtype != self.start.dtype or value.device != self.start.device:
                raise Refused(f"`{value.name}` has another dtype or device")
            size = value.shape[-scale.ndim] if 0 < scale.ndim <= value.ndim else None
            if scale.ndim and (size is None or not same_shape([size], [len(scale)])):
                raise Refused(f"`{value.name}` is broadcast along the axis of the scale")
        self.scales[value] = scale
        self._pending.append(value)

    def _meet_producer(self, value: Value) -> None:
        scale = self.scales[value]
        if value in self.links or value in self.taken or (self.forward and value is self.start):
            return
        if layer := Layer.of(value):
            self._absorb(layer, scale)
            if layer.bias is not None and layer.bias.constant is None:
                if layer.is_conv or layer.bias.op == "get_attr":
                    frozen(layer.bias)
                self._join(layer.bias, scale)
        elif self.forward and (found := as_scale(value)):
            if not found[1].equal(scale):
                raise Refused(f"`{value.name}` applies a different scale")
            self.removed[value] = found[0]
        elif self.greedy and (found := as_scale(value)):
            self._take(value, *found, found[0], scale)
        elif value.op in ("add", "sub") and value.is_tensor:
            self._link_sum(value, scale)
        elif carries_scale(value):
            self.links.add(value)
            self._join(value["input"], carried(value, scale, forward=False))
        else:
            raise Refused(f"the scale can neither pass nor enter `{value.name}`")

    def _meet_user(self, value: Value, user: Value) -> None:
        scale = self.scales[value]
        layer = Layer.of(user)
        if layer and layer.weight is not value and not (layer.is_conv and layer.bias is value):
            if layer.input is value:
                self._absorb(layer, scale)
            if layer.bias is value:
                self._join(user, scale)
        elif user.op in ("add", "sub") and user.is_tensor:
            self._link_sum(user, scale)
        elif carries_scale(user) and all(operand is not value for operand in user.args[1:]):
            if user not in self.links:
                self.links.add(user)
                self._join(user, carried(user, scale, forward=True))
        elif self.greedy and self.forward and (found := as_scale(user)):
            self._take(user, *found, user, scale)
        elif user.op == "output":
            raise Refused(f"the graph's output is an outside user of `{value.name}`")
        elif user.users or not user.is_pure or user.op != "getitem":
            raise Refused(f"the scale can neither pass nor enter `{user.name}`, a user of `{value.name}`")

    def _take(self, multiply: Value, operand: Value, factor: Tensor, beyond: Value, scale: Tensor) -> None:
        """Removes a further multiply, whose factor joins the scale on its far side."""
        if len({scale.ndim, factor.ndim} - {0}) > 1:
            raise Refused(f"`{multiply.name}` scales along another axis")
        self.removed[multiply] = operand
        self.taken.add(multiply)
        self._join(beyond, scale * factor)

    def _absorb(self, layer: Layer, scale: Tensor) -> None:
        frozen(layer.weight)
        along(scale, layer.axis, layer.node)
        self.layers[layer.node] = layer

    def _link_sum(self, node: Value, scale: Tensor) -> None:
        self.links.add(node)
        self._join(node, scale)
        for arm in (node["input"], node["other"]):
            if isinstance(arm, Value) and arm.is_tensor and arm.constant is None:
                if arm.op == "get_attr":
                    frozen(arm)
                self._join(arm, scale)
            elif known_operand(arm) is None:
                raise Refused(f"`{node.name}` adds a number that is not known yet")

    def _gain(self, value: Value) -> Tensor:
        return self.scales[value].reciprocal() if self.forward else self.scales[value]

    def constants(self) -> list[Value]:
        """The stored tensors that get new versions."""
        sums = [link for link in self.links if link.op in ("add", "sub")]
        terms = [arm for link in sums for arm in link.inputs if arm.constant is not None]
        return [layer.weight for layer in self.layers.values()] + terms

    def new_arguments(self, link: Value) -> dict[str, Any]:
        if link.op in ("add", "sub"):
            return {name: self._new_term(link[name], link) for name in ("input", "other")}
        return super().new_arguments(link)

    def _new_term(self, term: Any, node: Value) -> Any:
        known = known_operand(term)
        return self.new(term) if known is None else stored(exact(known) * self._gain(node), node)

    def new_weights(self, layer: Layer) -> tuple[Any, Any]:
        weight, bias = frozen(layer.weight), self.new(layer.bias)
        if layer.input in self.scales:
            scale = self.scales[layer.input]
            weight = layer.scale_inputs(weight, scale if self.forward else scale.reciprocal())
        if layer.node in self.scales:
            gain = self._gain(layer.node).flatten()
            weight = layer.scale_outputs(weight, gain)
            if layer.bias is not None and (known := layer.bias.constant) is not None:
                bias = stored(exact(known) * gain, layer.node)
        return weight, bias
