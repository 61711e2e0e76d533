"""A part as ``optimize`` can take it: a module from flat tensors to flat tensors, without side effects."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxfusion.accelerating.adapter.cache_stand_in import CacheStandIn, Updates
from fxfusion.accelerating.adapter.decoders import with_mask_cut
from fxfusion.accelerating.adapter.masks import InputReads
from fxfusion.accelerating.calls import Call, Result
from fxfusion.accelerating.nests import Assembly, KeepsState, Unfit, fill
from fxfusion.accelerating.watching import NOT_FOR_FORWARD, Readable
from fxfusion.accelerating.wrapping import unwrap
from fxfusion.capturing.exporting import InferenceOnly
from fxfusion.support.module_copies import structural_copy
from fxfusion.support.object_parts import Parts, parts_of


@dataclass(frozen=True)
class Outputs:
    """How to get from a graph's flat outputs to the call's result and its effects on the arguments."""

    form: tuple[Any, ...]
    tensors: int
    numbers: int
    updates: tuple[Updates, ...]
    is_one_tensor: bool  # and the call has no effect

    def deliver(self, call: Call, flat: Sequence[Any]) -> Any:
        if self.is_one_tensor:
            return flat[0]
        stacks = iter(flat[self.tensors + self.numbers :])
        for (cache, store), updates in zip(call.caches, self.updates):
            updates.apply(cache, store, stacks)
        result, changes = self.assembled(call, flat)
        for item, attributes, items in changes:
            fill(item, Parts(dict(attributes), list(items)))
        return result

    def assembled(self, call: Call, flat: Sequence[Any]) -> Any:
        """The result, and the changes that are to be made to the arguments."""
        return Assembly(self.form, flat, flat[self.tensors :], call.objects).make()


class Plan:
    """What a flat module knows of its call. Copies of the module share it, so it also takes what they find."""

    def __init__(self, call: Call) -> None:
        self.form, self.numbers, self.tensors = call.key, call.numbers, len(call.tensors)
        self.caches, self.lead = call.cache_forms, call.lead
        self.outputs: Outputs | None = None
        self.batch_axes: Sequence[tuple[int, int]] = ()  # inputs and their axes, all of one size
        self.reference: Call | None = None  # set while the module stands for eager on that call
        self.input_reads = InputReads()  # of that run, if the call was given a mask of ones
        self.grad_enabled = False


class FlatModule(InferenceOnly):
    def __init__(self, module: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.training = False
        self.model = plain_copy(module)
        self.plan = plan
        for each in self.model.modules():
            vars(each).pop(NOT_FOR_FORWARD, None)
            if isinstance(each, nn.TransformerEncoder) and each.use_nested_tensor:
                vars(each)["forward"] = _without_padding(each)

    def forward(self, inputs: list[torch.Tensor]) -> tuple[Any, ...]:
        plan, real = self.plan, self.plan.reference is not None
        for index, axis in plan.batch_axes[1:]:
            torch._check(
                inputs[index].shape[axis] == inputs[plan.batch_axes[0][0]].shape[plan.batch_axes[0][1]]
            )
        held = iter(inputs[plan.tensors :])
        stand_ins = [CacheStandIn(form, plan.lead, held, real) for form in plan.caches]
        given = Assembly(plan.form, inputs, plan.numbers, opaque=[each.cache for each in stand_ins])
        args, kwargs = given.make()
        if plan.lead:
            kwargs = with_mask_cut(kwargs)
            if plan.reference is not None and plan.reference.respelt:
                kwargs = plan.reference.respelt.undone(kwargs)
                plan.input_reads.watch(kwargs)
        opaque = [kwargs, *(each.cache for each in stand_ins)]
        before = [
            (item, parts_of(item))
            for item in given.objects
            if not torch.is_tensor(item) and not any(item is other for other in opaque)
        ]
        returned = self._call(args, kwargs, plan.grad_enabled if real else torch.is_grad_enabled())
        changed = [(item, parts_of(item)) for item, parts in before if not parts_of(item).is_same(parts)]
        result = Result(given.objects)
        result.take(
            (returned, tuple((item, (*now.attributes.items(),), (*now.items,)) for item, now in changed))
        )
        finished = [each.finish() for each in stand_ins]
        updates = tuple(each for each, _ in finished)
        is_one_tensor = torch.is_tensor(returned) and not (changed or updates)
        found = Outputs(tuple(result.form), len(result.tensors), len(result.numbers), updates, is_one_tensor)
        if not result.tensors:
            raise Unfit("it gives no new tensor")
        if plan.outputs not in (None, found):
            raise Unfit("its results have another form when it is traced")
        plan.outputs = found
        return (*result.tensors, *result.numbers, *(x for _, states in finished for x in states))

    def _call(self, args: Any, kwargs: Any, grad_enabled: bool) -> Any:
        model: Any = self._modules["model"]  # as an attribute, export may give a new proxy each time
        readable, call = Readable(model), self.plan.reference
        structure = readable.structure()
        switches = grad_enabled != torch.is_grad_enabled()
        with torch.set_grad_enabled(grad_enabled) if switches else nullcontext():
            if call is None:
                returned = self.model.forward(*args, **kwargs)
            else:
                with call.reads.following(readable.objects.values()):
                    returned = self.model.forward(*args, **kwargs)
        if (after := Readable(model)).structure() != structure:
            raise KeepsState(f"it changes {after.change_from(readable)} each time it is called")
        return returned


def plain_copy(module: nn.Module) -> nn.Module:
    """The module as it would be without ``accelerate``, on the same memory."""
    twin = structural_copy(module, lambda tensor: tensor)
    unwrap(twin)
    return twin


def _without_padding(encoder: nn.Module) -> Any:
    def forward(
        src: Any, mask: Any = None, src_key_padding_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if src_key_padding_mask is not None and mask is None:
            raise Unfit("its nn.TransformerEncoder gives zeros for padding, which a graph would not")
        return type(encoder).forward(encoder, src, mask, src_key_padding_mask, *args, **kwargs)

    return forward
