"""Frozen weights under torch.compile, which passes weights as inputs and shares a graph between instances."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing.compiled import CompiledGraph, fake_of
from fxfusion.capturing.regions import Autocast
from fxfusion.ir.constants import has_data
from fxfusion.support.torch_internals import storage_id
from fxfusion.torch_compile.isolation import isolated

Compile = Callable[[Sequence[Any], Mapping[int, torch.Tensor]], Callable[..., Any]]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@dataclass
class _Snapshot:
    run: Callable[..., Any]
    live: list[int]
    buffers: dict[int, tuple[weakref.ref[torch.Tensor], int]]  # each frozen buffer, and its version
    parameter_versions: list[int]


class Snapshots:
    """Calls the result that was built from the parameters among the inputs, and builds it on first sight."""

    def __init__(
        self, module: fx.GraphModule, autocast: Autocast, examples: Sequence[Any], compile_with: Compile
    ) -> None:
        self._compile = compile_with
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}
        nodes = module.graph.find_nodes(op="placeholder")
        weights = {i: item for i, item in enumerate(examples) if _is_weight(nodes[i], item)}
        with isolated():
            written = CompiledGraph(module, examples, autocast, weights).capture().graph.written
        unwritten = [i for i, held in weights.items() if storage_id(held) not in written]
        self._parameters = [i for i in unwritten if isinstance(weights[i], nn.Parameter)]
        self._buffers = {i for i in unwritten if not isinstance(weights[i], nn.Parameter)}
        self._snapshot_for(examples)

    def __call__(self, *inputs: Any) -> Any:
        snapshot = self._snapshot_for(inputs)
        return snapshot.run(*[inputs[position] for position in snapshot.live])

    def _snapshot_for(self, inputs: Sequence[Any]) -> _Snapshot:
        key = tuple([id(inputs[position]) for position in self._parameters])
        snapshot = self._snapshots.get(key)
        if snapshot is None:
            for position in self._parameters:
                weakref.finalize(inputs[position], _forget, weakref.ref(self), key)
        elif state := self._state_among_buffers(snapshot, inputs):
            self._buffers -= state
        else:
            return snapshot
        frozen = {position: inputs[position] for position in sorted({*self._parameters, *self._buffers})}
        snapshot = self._snapshots[key] = _Snapshot(
            self._compile(inputs, frozen),
            [position for position in range(len(inputs)) if position not in frozen],
            {i: (weakref.ref(inputs[i]), _version(inputs[i])) for i in self._buffers},
            self._parameter_versions(inputs),
        )
        return snapshot

    def _state_among_buffers(self, snapshot: _Snapshot, inputs: Sequence[Any]) -> set[int]:
        """The buffers that have changed on their own, as one does that ``forward`` updates beyond a graph break."""
        changed = {
            position
            for position, (held, version) in snapshot.buffers.items()
            if held() is not inputs[position] or _version(inputs[position]) != version
        }
        if changed and (versions := self._parameter_versions(inputs)) != snapshot.parameter_versions:
            # The whole model was updated, as by load_state_dict, and a snapshot stays what it was.
            snapshot.parameter_versions = versions
            snapshot.buffers |= {i: (weakref.ref(inputs[i]), _version(inputs[i])) for i in changed}
            return set()
        return changed

    def _parameter_versions(self, inputs: Sequence[Any]) -> list[int]:
        return [_version(inputs[position]) for position in self._parameters]


def _forget(owner: weakref.ref[Snapshots], key: tuple[int, ...]) -> None:
    if (snapshots := owner()) is not None:
        snapshots._snapshots.pop(key, None)


def _is_weight(node: fx.Node, example: Any) -> bool:
    """True for a parameter, buffer or tensor attribute of a module, unless its shape is dynamic."""
    marked = "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    return (
        has_data(example)
        and (isinstance(example, nn.Parameter) or (marked and not example.requires_grad))
        and all(type(size) is int for size in fake_of(node).shape)
    )
