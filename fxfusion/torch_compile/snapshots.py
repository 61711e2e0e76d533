"""Frozen weights under torch.compile, which passes weights as inputs and shares a graph between instances."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing.compiled import CompiledGraph, fake_of
from fxfusion.capturing.regions import Autocast
from fxfusion.ir.constants import has_data
from fxfusion.support.torch_internals import flatten_dense_tensors, storage_id
from fxfusion.torch_compile.isolation import isolated

Compile = Callable[[Sequence[Any], Mapping[int, torch.Tensor]], Callable[..., Any]]
# A frozen buffer is compared on every call. For a larger one that would cost more than freezing it saves.
MAX_FROZEN_BUFFER_BYTES = 1 << 18


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Contents:
    """The bytes of some tensors. No counter sees a write through ``.data`` or NumPy, or to an inference tensor."""

    def __init__(self, inputs: Sequence[Any], positions: Iterable[int]) -> None:
        groups = defaultdict(list)
        for position in positions:
            groups[inputs[position].dtype, inputs[position].device].append(position)
        self._groups = [(group, _bytes(inputs, group).clone()) for group in groups.values()]

    def changed(self, inputs: Sequence[Any]) -> set[int]:
        found = set()
        for group, before in self._groups:
            if not torch.equal(now := _bytes(inputs, group), before):
                sizes = [inputs[position].nbytes for position in group]
                pieces = zip(group, now.split(sizes), before.split(sizes))
                found |= {position for position, new, old in pieces if not torch.equal(new, old)}
        return found


def _bytes(inputs: Sequence[Any], positions: list[int]) -> torch.Tensor:
    # Unlike numbers, bytes are equal where they are NaN, and tell -0.0 from 0.0.
    joined = flatten_dense_tensors([inputs[position] for position in positions])
    return joined.resolve_conj().as_strided(joined.shape, (1,)).view(torch.uint8)


@dataclass
class _Snapshot:
    run: Callable[..., Any]
    live: list[int]
    buffers: _Contents
    parameter_versions: list[int]
    large_buffers: list[tuple[int, int]]  # the id and the version of each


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
        buffers = [i for i in unwritten if not isinstance(weights[i], nn.Parameter)]
        self._buffers = {i for i in buffers if weights[i].nbytes <= MAX_FROZEN_BUFFER_BYTES}
        self._large_buffers = [i for i in buffers if i not in self._buffers]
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
        elif self._still_holds(snapshot, inputs):
            return snapshot
        frozen = {position: inputs[position] for position in sorted({*self._parameters, *self._buffers})}
        snapshot = self._snapshots[key] = _Snapshot(
            self._compile(inputs, frozen),
            [position for position in range(len(inputs)) if position not in frozen],
            _Contents(inputs, self._buffers),
            self._parameter_versions(inputs),
            self._large_buffer_versions(inputs),
        )
        return snapshot

    def _still_holds(self, snapshot: _Snapshot, inputs: Sequence[Any]) -> bool:
        changed, large = snapshot.buffers.changed(inputs), self._large_buffer_versions(inputs)
        if not changed and large == snapshot.large_buffers:
            return True
        large_changed, snapshot.large_buffers = large != snapshot.large_buffers, large
        if (versions := self._parameter_versions(inputs)) == snapshot.parameter_versions:
            # A buffer that changes on its own is state, such as one that forward updates beyond a graph break.
            self._buffers -= changed
            return not changed
        # The whole model was updated, as by load_state_dict. A snapshot stays what it was, if all of it can.
        snapshot.parameter_versions = versions
        snapshot.buffers = _Contents(inputs, set(range(len(inputs))) - {*snapshot.live, *self._parameters})
        return not large_changed

    def _large_buffer_versions(self, inputs: Sequence[Any]) -> list[tuple[int, int]]:
        return [(id(inputs[position]), _version(inputs[position])) for position in self._large_buffers]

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
