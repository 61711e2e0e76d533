"""Finds the no-grad and autocast regions of a Dynamo graph, which marks them only by a call at each end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode

_set_grad_enabled = torch._C._set_grad_enabled
_ENTRIES = (_enter_autocast, _enter_inference_mode)
_SWITCHES = (*_ENTRIES, _exit_autocast, _exit_inference_mode, _set_grad_enabled)

Autocast = dict[str, torch.dtype]  # the lower precision of each type of device on which autocast is on


@dataclass
class Region:
    entry: fx.Node
    nodes: list[fx.Node]
    exit: fx.Node | None  # None if the setting outlasts the region

    @property
    def is_autocast(self) -> bool:
        return self.entry.target is _enter_autocast

    @property
    def is_inference_mode(self) -> bool:
        return self.entry.target is _enter_inference_mode

    @property
    def grad_enabled(self) -> bool:
        return bool(self.entry.args[0]) != self.is_inference_mode

    @property
    def only_stops_gradients(self) -> bool:
        switches_again = any(node.target in (_set_grad_enabled, _enter_inference_mode) for node in self.nodes)
        return not (self.exit is None or self.is_autocast or self.grad_enabled or switches_again)


def is_switch(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in _SWITCHES


def ambient_autocast() -> Autocast:
    devices = torch._C._autocast_supported_devices()
    return {kind: torch.get_autocast_dtype(kind) for kind in devices if torch.is_autocast_enabled(kind)}


def autocast_settings(entry: fx.Node, around: Autocast) -> tuple[Any, ...]:
    """The device type, dtype, enabled and cache_enabled of a call that enters autocast."""
    given: list[Any] = [*entry.args, *(None, None, True, None)[len(entry.args) :]]
    device_type, dtype, enabled, cache = given
    return (
        device_type,
        dtype or around.get(device_type) or torch.get_autocast_dtype(device_type),
        enabled,
        cache,
    )


def autocast_within(around: Autocast, device_type: str, dtype: torch.dtype, enabled: bool) -> Autocast:
    others = {kind: low for kind, low in around.items() if kind != device_type}
    return others | {device_type: dtype} if enabled else others


def nested(nodes: Sequence[fx.Node]) -> list[fx.Node | Region]:
    """The nodes, with each outermost region among them as one item."""
    items = list(_bracketed(nodes))
    toggles = [i for i, item in enumerate(items) if getattr(item, "target", None) is _set_grad_enabled]
    settings = [items[index].args[0] for index in toggles]  # type: ignore[union-attr]
    # Dynamo records only changes, so the second of two calls restores what held before the first.
    paired = len(toggles) % 2 == 0 and all(a != b for a, b in pairwise(settings))
    spans = zip(toggles[::2], toggles[1::2]) if paired else zip(toggles, [*toggles[1:], len(items)])
    grouped: list[Any] = []
    done = 0
    for start, end in spans:
        inside = [node for item in items[start + 1 : end] for node in _flat(item)]
        grouped += [*items[done:start], Region(items[start], inside, items[end] if paired else None)]  # type: ignore[arg-type]
        done = end + paired
    return grouped + items[done:]


def _bracketed(nodes: Sequence[fx.Node]) -> Iterator[fx.Node | Region]:
    position = {node: index for index, node in enumerate(nodes)}
    index = 0
    while index < len(nodes):
        node = nodes[index]
        if node.op == "call_function" and node.target in _ENTRIES:
            end = next((position[user] for user in node.users if user in position), None)
            yield Region(node, list(nodes[index + 1 : end]), None if end is None else nodes[end])
            index = len(nodes) if end is None else end
        else:
            yield node
        index += 1


def _flat(item: fx.Node | Region) -> list[fx.Node]:
    if isinstance(item, fx.Node):
        return [item]
    return [item.entry, *item.nodes, *([item.exit] if item.exit else [])]


def stretches(nodes: Sequence[fx.Node], ambient: Autocast) -> Iterator[tuple[list[fx.Node], Autocast]]:
    """Each run of nodes between two switches, with the autocast that it runs under."""
    stack, run = [ambient], []
    for node in nodes:
        if not is_switch(node):
            run.append(node)
            continue
        yield run, stack[-1]
        run = []
        if node.target is _enter_autocast:
            stack.append(autocast_within(stack[-1], *autocast_settings(node, stack[-1])[:3]))
        elif node.target is _exit_autocast:
            stack.pop()
    yield run, stack[-1]
