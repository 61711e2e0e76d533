"""The module that calls a region's compiled code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fxfusion.errors import FxFusionError, InputError, Refused
from fxfusion.runtime.addresses import PLAIN, readable
from fxfusion.runtime.pickling import check_loaded, self_contained
from fxfusion.support.torch_internals import is_traced, likeness, untraced, without_autocast
from fxfusion.targets.codegen.blueprint import Blueprint
from fxfusion.targets.codegen.runtime.carried import Carried
from fxfusion.targets.codegen.runtime.code import Code, Plan
from fxfusion.targets.codegen.runtime.compiler import OneWarning, system_compiler, torch_lanes
from fxfusion.targets.codegen.runtime.handles import handle_of
from fxfusion.targets.codegen.runtime.stand_in import on_native


def _never(*inputs: torch.Tensor) -> bool:
    return False


class CodegenRegion(nn.Module):
    """Saved modules refer to this class by its name. They hold its blueprint, its weights and its code."""

    def __init__(
        self,
        blueprint: Blueprint,
        constants: Sequence[torch.Tensor],
        warn: OneWarning,
        code: Code | None = None,
        carried: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._warn, self._carried, self._handle = warn, carried, handle_of(self)
        self._weight_types = [(each.shape, each.dtype) for each in constants]
        self._native: list[nn.Module] = []  # in a list, so that it is no child
        self.code = code or self._loaded(blueprint, constants)
        self._parts = blueprint, self.code.plain_weights if self.code else [*constants].copy
        self._last: list[tuple[Callable[..., bool], Plan | None]] = [(_never, None)]

    def _loaded(self, blueprint: Blueprint, constants: Sequence[torch.Tensor]) -> Code | None:
        for constant in constants:
            check_loaded(constant)
        toolchains: list[Callable[[], Any]] = [system_compiler]
        if self._carried:  # it comes second if this CPU has wider vectors than it uses
            carried = Carried(self._carried)
            toolchains.insert(carried.cpu.lanes < torch_lanes(), lambda: carried)
        reasons = []
        for toolchain in toolchains:
            try:
                return Code(toolchain(), blueprint, constants, self._warn)
            except Refused as refusal:
                reasons.append(str(refusal).rstrip("."))
        self._warn(
            f"This module runs on PyTorch's own kernels, which are slower, because {', and '.join(reasons)}."
        )
        with suppress(FxFusionError):
            self._native.append(on_native(blueprint, constants))
        return None

    @property
    def groups_apart(self) -> dict[Any, list[list[str]]]:
        """For the report."""
        return self.code.groups_apart if self.code else {}

    def weights(self) -> list[torch.Tensor]:
        """For ``state_dict``. They are copies, since the code keeps the addresses of its own."""
        return [weight.clone() for weight in self._parts[1]()]

    def parts(self) -> tuple[Blueprint, list[torch.Tensor]]:
        """For a library. Nobody may write to these weights."""
        return self._parts[0], self._parts[1]()

    def with_weights(self, weights: Sequence[torch.Tensor]) -> CodegenRegion:
        return CodegenRegion(self._parts[0], weights, self._warn, None, self._code_to_carry())

    def plan_for(self, inputs: Sequence[torch.Tensor]) -> Plan | None:
        if self.code is None or is_traced():
            return None
        forms = []
        try:
            for x in inputs:
                if (
                    type(x) not in PLAIN
                    or not x.is_cpu
                    or x.is_neg()
                    or (x.requires_grad and torch.is_grad_enabled())
                ):
                    return None
                forms.append((x.shape, x.stride(), x.dtype))
        except RuntimeError:  # it has no strides
            return None
        return self.code.plan(*forms)

    def _planned(self, inputs: Sequence[torch.Tensor]) -> Plan | None:
        """Inputs that come twice in a row are known by one quick test from then on."""
        if plan := self.plan_for(inputs):
            is_steady = plan is self._last[0][1] and not any(x.requires_grad for x in inputs)
            self._last[0] = likeness(inputs) if is_steady else _never, plan
        return plan

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if is_dynamo_compiling():  # which would cut this function up, and free what only an address refers to
            if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                return torch.compiler.disable(self.forward)(*inputs)  # type: ignore[no-any-return]
            return torch.ops.fxfusion.call_region(self._handle, [*inputs])  # type: ignore[no-any-return]
        is_like_last, plan = self._last[0]
        if not is_like_last(*inputs) or is_traced():
            plan = self._planned(inputs)
        return (plan and plan.call(inputs, 0)) or self._in_torch(inputs)

    __call__ = forward  # a region has no hooks to look for

    def timed_call(self, *inputs: torch.Tensor) -> tuple[list[torch.Tensor], list[tuple[Any, ...]]]:
        """For ``profile``. The last step is the time that is spent outside the compiled code."""
        if (plan := self.plan_for(inputs)) is None or self.code is None:
            return self._in_torch(inputs), []
        seconds, started = (ctypes.c_double * len(plan.flops))(), perf_counter()
        results = plan.call(inputs, ctypes.addressof(seconds)) or self._in_torch(inputs)
        rest = perf_counter() - started - sum(seconds)
        steps = [(name, *cost, calls) for (name, calls), *cost in zip(self.code.steps, seconds, plan.flops)]
        return results, [*steps, ("region call", rest, 0, [])]

    def fake_results(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        weights = (torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self._weight_types)
        with without_autocast():
            return [x.new_empty(x.shape) for x in self._parts[0].module.forward(*inputs, *weights)]

    def _in_torch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        blueprint, plain_weights = self._parts
        with without_autocast():
            for native in () if is_traced() else self._native:
                with suppress(InputError):  # it may take fewer sizes than the region, and no gradient
                    results = native([*map(readable, inputs)])
                    return [result.clone(memory_format=torch.contiguous_format) for result in results]
            if is_traced():
                with untraced():  # a tracer keeps what it sees, and whoever has that can move it
                    weights = [weight.clone() for weight in plain_weights()]
            else:
                inputs, weights = [readable(x).contiguous() for x in inputs], plain_weights()
            results = blueprint.module.forward(*inputs, *weights)
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    def __reduce__(self) -> tuple[Any, ...]:
        blueprint, plain_weights = self._parts
        weights = [*map(self_contained, plain_weights())]
        return CodegenRegion, (
            replace(blueprint, sources={}),
            weights,
            self._warn,
            None,
            self._code_to_carry(),
        )

    def _code_to_carry(self) -> Mapping[str, Any] | None:
        return self.code.carried.saved if self.code else self._carried

    def __copy__(self) -> CodegenRegion:
        return self  # nothing in it ever changes

    def __deepcopy__(self, memo: dict[int, Any]) -> CodegenRegion:
        return self
