"""Frozen weights under torch.compile, which passes weights as inputs and shares a graph between instances."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxfusion.capturing.compiled import CompiledGraph, fake_of
from fxfusion.capturing.regions import Autocast
from fxfusion.ir.constants import has_data
from fxfusion.runtime.frozen_gradients import without_backward
from fxfusion.runtime.weight_watch import WeightWatch, can_watch
from fxfusion.support.torch_internals import storage_id
from fxfusion.torch_compile.isolation import isolated

Compile = Callable[[Sequence[Any], Mapping[int, torch.Tensor]], Callable[..., Any]]
# Frozen tensors are compared on every call. For a larger buffer or table that would cost more than freezing saves.
MAX_FROZEN_TABLE_BYTES = 1 << 18
MAX_UPDATES = 2  # of one model's parameters. Those that change after so many are no longer frozen.
_NO_GRADIENTS = (
    "This result came from a graph of the fxfusion backend with freeze=True, which has no gradients for the "
    "weights. Leave freeze out to train them."
)


@dataclass
class _Snapshot:
    run: Callable[..., Any]
    frozen: list[int]  # positions among the inputs
    live: list[int]
    watch: WeightWatch
    updates: int


class Snapshots:
    """Calls the result that was built from the weights among the inputs, and builds it if there is none."""

    def __init__(
        self,
        module: fx.GraphModule,
        autocast: Autocast,
        examples: Sequence[Any],
        compile_with: Compile,
        needs_gradients: Callable[[Sequence[Any]], bool],
    ) -> None:
        self._compile = compile_with
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}
        nodes = module.graph.find_nodes(op="placeholder")
        weights = {i: item for i, item in enumerate(examples) if _is_weight(nodes[i], item)}
        with isolated():
            written = CompiledGraph(module, examples, autocast, weights).capture().graph.written
        # A graph that passes gradients to its inputs passes them to its weights too.
        trains = needs_gradients([item for i, item in enumerate(examples) if i not in weights])
        self._parameters = [i for i, held in weights.items() if isinstance(held, nn.Parameter)]
        self._freezable = [
            i
            for i, held in weights.items()
            if storage_id(held) not in written
            and not (trains and held.requires_grad)
            and not _is_large_table(nodes[i], held)
        ]
        self._trainable = [i for i in self._freezable if weights[i].requires_grad]
        results = module.graph.output_node().args[0]
        self._differentiable = [
            place
            for place, node in enumerate(results if self._trainable else ())  # type: ignore[arg-type]
            if isinstance(node, fx.Node) and torch.is_tensor(fake := fake_of(node)) and fake.requires_grad
        ]
        self._snapshot_for(examples)

    def __call__(self, *inputs: Any) -> Any:
        snapshot = self._snapshot_for(inputs)
        results = snapshot.run(*map(inputs.__getitem__, snapshot.live))
        if self._differentiable and (
            frozen := [inputs[i] for i in self._trainable if i not in snapshot.live]
        ):
            with torch.enable_grad():  # the graph may have switched it itself
                return tuple(without_backward(results, self._differentiable, frozen, _NO_GRADIENTS))
        return results

    def _snapshot_for(self, inputs: Sequence[Any]) -> _Snapshot:
        key = tuple([id(inputs[position]) for position in self._parameters])
        snapshot, frozen, updates = self._snapshots.get(key), self._freezable, 0
        if snapshot is None:
            for position in self._parameters:
                weakref.finalize(inputs[position], _forget, weakref.ref(self), key)
        elif snapshot.watch.holds(tensors := [*map(inputs.__getitem__, snapshot.frozen)]):
            return snapshot
        else:
            watch = WeightWatch(tensors)
            pairs = zip(snapshot.frozen, watch.contents, snapshot.watch.contents)
            if not (changed := {position for position, now, then in pairs if now != then}):
                snapshot.watch = watch
                return snapshot
            # A buffer that changes on its own is state, such as one that forward updates beyond a graph break.
            is_update = snapshot.updates < MAX_UPDATES and not changed.isdisjoint(self._parameters)
            frozen = [position for position in snapshot.frozen if is_update or position not in changed]
            updates = snapshot.updates + is_update
        weights = {position: inputs[position] for position in frozen}
        watch = WeightWatch([*weights.values()])  # first, so that a write during the build shows
        live = [position for position in range(len(inputs)) if position not in weights]
        snapshot = self._snapshots[key] = _Snapshot(
            self._compile(inputs, weights), frozen, live, watch, updates
        )
        return snapshot


def _forget(owner: weakref.ref[Snapshots], key: tuple[int, ...]) -> None:
    if (snapshots := owner()) is not None:
        snapshots._snapshots.pop(key, None)


def _is_weight(node: fx.Node, example: Any) -> bool:
    """True for a parameter, buffer or tensor attribute of a module, unless its shape is dynamic."""
    marked = "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())  # else it is read on every call
    return (
        has_data(example)
        and can_watch(example)
        and (isinstance(example, nn.Parameter) or (marked and not example.requires_grad))
        and all(type(size) is int for size in fake_of(node).shape)
    )


def _is_large_table(node: fx.Node, weight: torch.Tensor) -> bool:
    is_looked_up = all(user.target is F.embedding for user in node.users) and not (
        weight.requires_grad and torch.is_grad_enabled()  # live, it would keep the graph from being lowered
    )
    return weight.nbytes > MAX_FROZEN_TABLE_BYTES and (is_looked_up or not isinstance(weight, nn.Parameter))
