"""Lets the graph for a decoder's steps take its prompts too, on buffers that hold only their lead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfusion.accelerating.adapter.cache_stand_in import Updates
from fxfusion.accelerating.adapter.caches import Shelf
from fxfusion.accelerating.calls import Call
from fxfusion.accelerating.flat_module import Plan

_TRACED_END = 3  # the lead and two states. Export would take fewer for a special case.


class Blanks:
    """Stands for the tensors of an empty cache. It is made from a stack of states for each shelf."""

    def __init__(self, stacks: Sequence[torch.Tensor]) -> None:
        self._shelves = [(x.new_empty(0), x.shape) for x in stacks]

    @staticmethod
    def of(call: Call, plan: Plan, answer: Sequence[Any]) -> Blanks | None:
        """After eager's answer. The plan of a prompt becomes that of the steps which follow it."""
        if call.respelt is None or plan.outputs is None:
            return None
        (form,), (updates,) = plan.caches, plan.outputs.updates
        stacks = answer[len(answer) - len(updates.groups) :]
        if not (form.layers and stacks) or any(shelf.window for shelf in form.shelves):
            return None
        if call.is_prompt:
            shelves = tuple(Shelf(slots, None) for slots in updates.groups)
            plan.caches = [replace(form, shelves=shelves, kinds=tuple((x.dtype, x.device) for x in stacks))]
            updates = Updates(updates.groups, tuple(range(len(shelves))))
            plan.outputs = replace(plan.outputs, updates=(updates,))
        return (
            Blanks(stacks)
            if len(updates.groups) == len(updates.shelves) == len(plan.caches[0].shelves)
            else None
        )

    def after(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A graph's inputs for a prompt."""
        inputs, batch = [*tensors], next(len(x) for x in tensors if x.ndim == 2)
        for like, (slots, _, heads, _, width) in self._shelves:
            inputs += (
                like.new_zeros(slots, batch, heads, _TRACED_END + 1, width),
                like.new_zeros(1, dtype=torch.bool),
            )
        return inputs


def examples_for(call: Call, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies to trace. Those of a respelt call have a past, for which its mask has columns to spare."""
    examples = [x.detach().clone() for x in inputs]
    sizes = [
        place for place in range(len(call.tensors), len(inputs)) if call.respelt and inputs[place].ndim == 1
    ]
    more = max([0, *(_TRACED_END - len(inputs[place]) for place in sizes)])
    for place in sizes:
        examples[place] = inputs[place].new_zeros(len(inputs[place]) + more)
    return examples
