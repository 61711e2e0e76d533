"""Calls a module, records all that a caller can observe, and leaves no trace of the call."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import nn

from fxfusion.capturing.rehearsal import in_mode
from fxfusion.capturing.terms import Autograd
from fxfusion.diagnostics.dry_run import DryRun
from fxfusion.diagnostics.gradients import Gradients, weighted_gradients
from fxfusion.ir.constants import has_data
from fxfusion.ir.desc import has_order, same_strides
from fxfusion.shapes.layouts import axis_order
from fxfusion.support.module_copies import named_tensors
from fxfusion.support.nests import named_leaves
from fxfusion.support.torch_internals import pytree, storage_id

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the positional and the keyword arguments
T = TypeVar("T")


class Stage(NamedTuple):
    """A module that may be called freely."""

    module: nn.Module
    mode: DryRun  # to call it in
    own: Callable[[Call], Call]  # gives inputs that it may write to
    has_changed: Callable[[torch.Tensor], bool]  # for one of its tensors


class Subject(Protocol):
    """A Checkpoint or a Twin."""

    module: nn.Module

    def run(self, work: Callable[[Stage], T], seed: int = 0) -> T: ...


@dataclass
class Observation:
    outputs: list[Any]  # a copy of those of each call
    returned: Any  # those of the first call themselves
    inputs: Call  # as the first call left them
    state: dict[str, torch.Tensor]  # as the last call left it
    changed: set[str]  # the names in ``state`` that a call wrote to
    draws: list[bytes] | None  # where the calls left the random generators, if they drew

    @property
    def overlaps(self) -> set[str]:
        tensors = labelled(self.inputs) | tensors_in("output", self.returned)
        return {
            f"{name} and {other_name}"
            for (name, tensor), (other_name, other) in itertools.combinations(tensors.items(), 2)
            if has_data(tensor) and has_data(other) and storage_id(tensor) == storage_id(other)
            if torch.isin(_places(tensor), _places(other)).any()
        }


def observe(
    subject: Subject,
    inputs: Call,
    calls: int | None = None,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    seed: int = 0,
    autograd: Autograd | None = None,
) -> Observation:
    """A module that updates its state is called twice, since only the second call shows the update."""

    def work(stage: Stage) -> Observation:
        def call(given: Call) -> Any:
            with in_mode(autograd) if autograd else nullcontext(), stage.mode, around():
                return stage.module(*given[0], **given[1])

        def written() -> dict[str, torch.Tensor]:
            return {
                name: tensor for name, tensor in _state(stage.module).items() if stage.has_changed(tensor)
            }

        given = stage.own(inputs)
        returned = call(given)
        outputs, changed = [copied(returned)], written()
        if calls == 2 or (calls is None and changed):
            outputs.append(copied(call(stage.own(inputs))))
            changed = written()
        state = _state(subject.module) | copied(changed)
        return Observation(outputs, returned, given, state, set(changed), stage.mode.progress)

    with torch.no_grad():
        return subject.run(work, seed)


def observe_gradients(
    subject: Subject, inputs: Call, around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> tuple[Gradients, list[bytes] | None]:
    """Those of each input and parameter that needs one, and where the call left the random generators."""

    def work(stage: Stage) -> tuple[Gradients, list[bytes] | None]:
        given = stage.own(inputs)
        held = labelled(given) | dict(stage.module.named_parameters(remove_duplicate=False))
        sources = {name: tensor for name, tensor in held.items() if tensor.requires_grad}
        with stage.mode, around():
            outputs = tensors_in("", stage.module(*given[0], **given[1])).values()
            return weighted_gradients(outputs, sources), stage.mode.progress

    with torch.inference_mode(False), torch.enable_grad():
        return subject.run(work)


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in named_tensors(module) if has_data(tensor)}


def copied(nest: Any) -> Any:
    """Unlike clones, these copies keep their strides and the memory that they share."""
    memo: dict[Any, Any] = {}
    return pytree.tree_map_only(torch.Tensor, lambda tensor: copy.deepcopy(tensor.detach(), memo), nest)


def leaves_in(prefix: str, nest: Any) -> dict[str, Any]:
    return dict(named_leaves(prefix, nest))


def tensors_in(prefix: str, nest: Any) -> dict[str, torch.Tensor]:
    return {name: item for name, item in leaves_in(prefix, nest).items() if torch.is_tensor(item)}


def labelled(inputs: Call) -> dict[str, torch.Tensor]:
    return tensors_in("input", inputs[0]) | tensors_in("input", inputs[1])


def overlap_difference(expected: Observation, actual: Observation) -> str | None:
    wanted = expected.overlaps
    for pair in sorted(wanted ^ actual.overlaps):
        return f"{pair} {'no longer' if pair in wanted else 'now'} share memory"
    return None


def stride_difference(expected: Observation, actual: Observation) -> str | None:
    """Of the outputs that are dense in ``expected``."""
    results = tensors_in("", actual.outputs[0]).values()
    for (name, wanted), found in zip(tensors_in("output", expected.outputs[0]).items(), results):
        is_dense = has_data(wanted) and wanted.numel() and has_order(wanted, axis_order(wanted))
        if is_dense and not same_strides(wanted, found):
            return f"{name} has the strides {found.stride()}, not {wanted.stride()}"
    return None


def _places(tensor: torch.Tensor) -> torch.Tensor:
    """The byte at which each element starts. Two slices of one buffer need not overlap."""
    starts = torch.arange(0, tensor.untyped_storage().nbytes(), tensor.element_size())
    return starts.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).flatten()
