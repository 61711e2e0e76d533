"""The module that calls a region's compiled code."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fxfusion.errors import Refused
from fxfusion.ir.ops import op_name
from fxfusion.runtime.addresses import PLAIN, address_of, extent, readable
from fxfusion.runtime.pickling import check_loaded, self_contained
from fxfusion.support.torch_internals import is_traced, without_autocast, without_dispatch_modes
from fxfusion.targets.codegen.blueprint import Blueprint
from fxfusion.targets.codegen.ir.sizes import FUNCTIONS
from fxfusion.targets.codegen.ir.steps import Loops
from fxfusion.targets.codegen.render.source import source_of
from fxfusion.targets.codegen.runtime.compiler import Compiler, OneWarning, system_compiler
from fxfusion.targets.codegen.runtime.libraries import Warn
from fxfusion.targets.codegen.runtime.memory import Memory, allocator
from fxfusion.targets.codegen.schedule.buffers import LINE
from fxfusion.targets.codegen.schedule.program import Program, is_apart
from fxfusion.targets.codegen.schedule.weights import PlainWeights

MIN_SHARED_WORK = 1 << 16  # with fewer operations, waking another thread takes longer than the work
MAX_PLANS = 256
_POINTER, _LONG = ctypes.c_void_p, ctypes.c_long
_memory: WeakValueDictionary[None, Memory] = WeakValueDictionary()  # gone with the last region


class Plan(NamedTuple):
    """What a call needs for inputs of one size and layout."""

    sizes: bytes
    spans: list[
        tuple[int, int]
    ]  # of each input: the bytes of an element, and those from its first to its last
    copies: list[tuple[int, list[int]]]  # the inputs that must be laid out anew, and their strides
    outputs: list[Callable[[], torch.Tensor]]
    workspace_bytes: int
    flops: list[int]  # of each step
    is_small: bool


class Code:
    """A region, compiled for this machine. It keeps the addresses of its ``tensors``, so nobody else may get those."""

    def __init__(
        self, compiler: Compiler, blueprint: Blueprint, constants: Sequence[torch.Tensor], warn: Warn
    ) -> None:
        with without_autocast():
            program = Program(compiler.cpu, blueprint, constants)
        steps, kernels = program.steps, compiler.kernels(program.kernels, warn)
        self.source = source_of(steps, program.buffers, len(program.symbols))
        self._library = compiler.region(self.source, warn)  # which is unloaded with this
        self.run = self._library.run
        self.run.argtypes, self.run.restype = [*[_POINTER] * 5, _LONG, _LONG, _POINTER], _LONG
        self.kernels = kernels()
        self.tensors: list[Any] = [buffer.data for buffer in program.buffers.constants]
        self.constants = struct.pack(f"{len(self.tensors)}P", *(each.data_ptr() for each in self.tensors))
        self.plain_weights = PlainWeights(program.constants, set(map(id, self.tensors)))
        self.steps = [
            (step.name, [(op_name(call), blueprint.sources[call.name]) for call in step.calls if call])
            for step in steps
        ]
        self.groups_apart = program.groups_apart
        self.readings = [program.readings[each] for each in program.symbols]
        self.dtypes = [port.dtype for port in (*program.inputs, *program.outputs)]
        self._ranks = [len(port.shape) for port in program.inputs]
        self.pack_addresses = struct.Struct(f"{len(self.dtypes)}P").pack
        formulas = (
            [port[:2] for port in program.inputs],
            [port.shape for port in program.outputs],
            program.buffers.slots,
            [step.flops for step in steps],
            [loop.rows * loop.work for step in steps if isinstance(step, Loops) for loop in step.loops],
        )
        # This text holds numbers, and the words of sizes.py.
        self._needs = eval(f"lambda s: {list(dict.fromkeys(program.needs))}", dict(FUNCTIONS))
        self._formulas = eval(f"lambda s: {formulas}", dict(FUNCTIONS))
        self.plan = lru_cache(MAX_PLANS)(self._plan)

    def _plan(self, *inputs: tuple[Any, ...]) -> Plan | None:
        """None for inputs that only torch can take."""
        if [len(shape) for shape, _, _ in inputs] != self._ranks:
            return None
        values = [(inputs[place][0][axis] - offset) // scale for place, axis, scale, offset in self.readings]
        if min(values, default=1) < 1 or min(self._needs(values), default=1) < 1:
            return None
        ports, shapes, slots, flops, elements = self._formulas(values)
        copies = []
        for place, ((shape, strides, dtype), (wanted, wanted_strides)) in enumerate(zip(inputs, ports)):
            if list(shape) != wanted or dtype != self.dtypes[place]:
                return None
            if wanted_strides and any(n > 1 and a != b for n, a, b in zip(shape, strides, wanted_strides)):
                if not is_apart(shape, wanted_strides):
                    return None
                copies.append((place, wanted_strides))
        # An odd number of lines keeps buffers of one size out of each other's cache sets.
        starts = [*itertools.accumulate(((max(slot) // LINE + 1 | 1) * LINE for slot in slots), initial=0)]
        sizes = struct.pack(f"{len(values) + len(starts)}l", *values, *starts)
        outputs = [*map(allocator, shapes, self.dtypes[len(inputs) :])]
        spans = [
            (dtype.itemsize, dtype.itemsize * extent(shape, strides)) for shape, strides, dtype in inputs
        ]
        is_small = sum(flops) // 16 + sum(elements) < MIN_SHARED_WORK
        return Plan(sizes, spans, copies, outputs, starts[-1], flops, is_small)


class CodegenRegion(nn.Module):
    """Saved modules refer to this class by its name. They hold its blueprint, and compile that when they load."""

    def __init__(
        self,
        blueprint: Blueprint,
        constants: Sequence[torch.Tensor],
        warn: OneWarning,
        code: Code | None = None,
    ) -> None:
        super().__init__()
        if code is None:
            for constant in constants:
                check_loaded(constant)
            try:
                code = Code(system_compiler(), blueprint, constants, warn)
            except Refused as refusal:
                warn(f"This module runs op by op in torch, which is slower, because {refusal}")
        self.code, self._warn = code, warn
        self.seconds: Any = None  # an array to which each call adds the time of each step
        self._parts = blueprint, code.plain_weights if code else constants.copy  # type: ignore[attr-defined]
        self._memory = _memory.setdefault(None, Memory())

    @property
    def groups_apart(self) -> dict[Any, list[list[str]]]:
        """For the report."""
        return self.code.groups_apart if self.code else {}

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

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if is_dynamo_compiling():  # which would cut this function up, and free what only an address refers to
            return torch.compiler.disable(self.forward)(*inputs)  # type: ignore[no-any-return]
        plan, code, memory = self.plan_for(inputs), self.code, self._memory
        if plan is None or code is None:
            return self._in_torch(inputs)
        addresses, copies, outputs = [], [], []
        try:
            for x, (itemsize, span) in zip(inputs, plan.spans):
                addresses.append(address_of(x, itemsize, span))
        except RuntimeError:  # it has no storage
            addresses.append(0)
        if 0 in addresses:
            return self._in_torch(inputs)
        for place, strides in plan.copies:
            copies.append(inputs[place].new_empty_strided(inputs[place].shape, strides).copy_(inputs[place]))
            addresses[place] = copies[-1].data_ptr()
        for allocate in plan.outputs:
            outputs.append(output := allocate())
            addresses.append(output.data_ptr())
        pointers = code.pack_addresses(*addresses)
        threads = 1 if plan.is_small else torch.get_num_threads()
        while True:
            scratch = memory.scratch_bytes
            block = memory.take(plan.workspace_bytes + threads * scratch)
            status = code.run(
                plan.sizes,
                code.constants,
                pointers,
                code.kernels,
                block.address,
                threads,
                scratch,
                self.seconds,
            )
            memory.idle.append(block)
            if status <= 0:
                return self._in_torch(inputs) if status else outputs
            memory.scratch_bytes = max(memory.scratch_bytes, (status // 4096 + 1) * 4096)

    __call__ = forward  # a region has no hooks to look for

    def timed_call(self, *inputs: torch.Tensor) -> tuple[list[torch.Tensor], list[tuple[Any, ...]]]:
        """For ``profile``. The last step is the time that is spent outside the compiled code."""
        if (plan := self.plan_for(inputs)) is None or self.code is None:
            return self._in_torch(inputs), []
        self.seconds = seconds = (ctypes.c_double * len(plan.flops))()
        try:
            started = perf_counter()
            results = self.forward(*inputs)
            rest = perf_counter() - started - sum(seconds)
        finally:
            self.seconds = None
        steps = [(name, *cost, calls) for (name, calls), *cost in zip(self.code.steps, seconds, plan.flops)]
        return results, [*steps, ("region call", rest, 0, [])]

    def _in_torch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        blueprint, plain_weights = self._parts
        with without_autocast():
            if is_traced():
                with (
                    without_dispatch_modes()
                ):  # a tracer keeps what it sees, and whoever has that can move it
                    weights = [weight.clone() for weight in plain_weights()]
            else:
                inputs, weights = [*map(readable, inputs)], plain_weights()
            results = blueprint.module.forward(*inputs, *weights)
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    def __reduce__(self) -> tuple[Any, ...]:
        blueprint, plain_weights = self._parts
        return CodegenRegion, (blueprint, [*map(self_contained, plain_weights())], self._warn)

    def __copy__(self) -> CodegenRegion:
        return self  # nothing in it ever changes

    def __deepcopy__(self, memo: dict[int, Any]) -> CodegenRegion:
        return self
