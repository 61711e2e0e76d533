"""Notices a model that carries state from call to call outside its buffers, which torch.export drops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.capturing import trials
from fxfusion.capturing.failures import USE_THE_BACKEND
from fxfusion.capturing.object_writes import ObjectWrites, entries_of
from fxfusion.capturing.replays import Diverged, Replay
from fxfusion.capturing.terms import Store
from fxfusion.capturing.transcript import Transcript
from fxfusion.errors import CaptureError
from fxfusion.ir.literals import leaves
from fxfusion.support.comparison import difference
from fxfusion.support.module_copies import put_parts
from fxfusion.support.object_parts import parts_of
from fxfusion.support.torch_internals import DisableTorchFunction, pytree

_CALLS = 3


def state_refusal(name: str, places: list[str]) -> CaptureError:
    return CaptureError(
        f"{name} keeps state from call to call in {', '.join(places)}, which torch.export drops. "
        f"Keep it in a buffer (register_buffer), or use {USE_THE_BACKEND}."
    )


class _Tally:
    """Stands for a number or a list to which the model may add, and of which it may make no other use."""

    def __add__(self, step: Any) -> _Tally:
        return self

    def __eq__(self, other: object) -> bool:
        raise Diverged

    def __bool__(self) -> bool:
        raise Diverged

    __radd__ = __sub__ = append = extend = __add__


class SecondCall:
    """Replays the model from the state that the traced call has left. Most ``changes`` are only caches or logs."""

    def __init__(
        self, name: str, writes: ObjectWrites, transcript: Transcript, changes: list[tuple[Any, Any]]
    ) -> None:
        self._name, self._writes, self._transcript = name, writes, transcript
        self._left = [(item, parts_of(item)) for item, _ in changes]
        self._entries = [
            (item, key, new[key]) for item, new in changes if isinstance(new, dict) for key in new
        ]
        self._sequences = [item for item, new in changes if not isinstance(new, dict)]
        self._stale: dict[int, tuple[torch.Tensor, str]] = {}

    def doubts(self, replay: Callable[..., Diverged | None]) -> list[str]:
        """Raises if the model reads back a result or a count. Gives what it has changed, if it takes another path."""
        label = self._writes.label
        aged = [(item, key, self._aged(value, label(item, key))) for item, key, value in self._entries]
        diverged = replay(partial(self._set, aged), seen=self._refuse_stale)
        if isinstance(diverged, _ReadsBack):
            raise state_refusal(self._name, [diverged.place])
        counts = [
            (item, key)
            for item, key, value in self._entries
            if type(value) in (int, float, bool) and repr(entries_of(item).get(key)) != repr(value)
        ]
        grown = [item for item, parts in self._left if type(item) is list and len(item) > len(parts.items)]
        counts += [place for item in grown for place in self._writes.holders(item)]
        if counts and replay(partial(self._set, [(item, key, _Tally()) for item, key in counts])):
            raise state_refusal(self._name, [label(item, key) for item, key in counts])
        places = [
            *((item, key) for item, key, _ in self._entries),
            *((item, None) for item in self._sequences),
        ]
        return list(dict.fromkeys(label(*place) for place in places)) if diverged else []

    def _set(self, entries: list[tuple[Any, Any, Any]]) -> None:
        for item, parts in self._left:
            put_parts(item, parts)
        for item, key, value in entries:
            Store("keys" if isinstance(item, dict) else "attributes", None).write(item, {key: value})

    def _aged(self, value: Any, place: str) -> Any:
        """In a replay the same fakes stand for this call's results, so those of the call before need others."""

        def older(tensor: torch.Tensor) -> torch.Tensor:
            if not self._transcript.is_from_inputs(tensor):
                return tensor
            with Replay(self._transcript).alone(), DisableTorchFunction():
                twin = tensor.detach()
            self._stale[id(twin)] = twin, place
            return twin

        is_result = self._writes.holds(value, self._transcript.is_from_inputs)
        return pytree.tree_map_only(torch.Tensor, older, value) if is_result else value

    def _refuse_stale(self, operands: Any) -> None:
        for operand in leaves(operands):
            if id(operand) in self._stale:
                raise _ReadsBack(self._stale[id(operand)][1])


class _ReadsBack(Diverged):
    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place


def check_state(model: nn.Module, program: ExportedProgram, changed: list[str]) -> None:
    """For a model whose second call takes another path than its first. Real calls show if that is only a cache."""
    if not trials.can_run(model, program):
        return
    calls = [
        pytree.tree_map(lambda x, seed=seed: trials.with_noise(x, seed), program.example_inputs)
        for seed in range(_CALLS)
    ]
    try:
        expected, actual = (
            trials.answers(each, calls) for each in (model, program.module(check_guards=False))
        )
    except CaptureError:
        raise
    except Exception:
        return  # the model takes only certain values, or only one call
    first, *later = (difference(own, other[: len(own)]) for own, other in zip(expected, actual))
    if first is None and any(later):
        raise state_refusal(type(model).__name__, changed)
