"""A region's compiled code, and what a call of it needs for each size."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from fxfusion.ir.ops import op_name
from fxfusion.runtime.addresses import address_of, extent
from fxfusion.support.openmp import team_functions
from fxfusion.support.torch_internals import without_autocast
from fxfusion.targets.codegen.blueprint import Blueprint
from fxfusion.targets.codegen.render.plan import Formulas
from fxfusion.targets.codegen.render.source import source_of
from fxfusion.targets.codegen.runtime.carried import Carried
from fxfusion.targets.codegen.runtime.compiler import LIBRARIES, Compiler
from fxfusion.targets.codegen.runtime.libraries import Warn
from fxfusion.targets.codegen.runtime.memory import Memory, shared_memory
from fxfusion.targets.codegen.schedule.program import Program, is_apart
from fxfusion.targets.codegen.schedule.weights import PlainWeights

MAX_PLANS = 256


@dataclass(slots=True, eq=False)
class Plan:
    """What a call needs for inputs of one size and layout."""

    sizes: Any  # an array of longs
    run: Callable[[bytes], int]
    pack: Callable[..., bytes]  # gives a Call of from_torch.h, from its fields after the kernels
    memory: Memory
    itemsizes: list[int]  # of each input
    spans: list[int]  # and the bytes from its first element to its last
    copies: list[tuple[int, list[int]]]  # the inputs that must be laid out anew, and their strides
    outputs: list[Callable[[], torch.Tensor]]
    workspace_bytes: int
    flops: list[int]  # of each step
    is_shared: bool  # among threads

    def call(self, inputs: Sequence[torch.Tensor], seconds: int) -> list[torch.Tensor] | None:
        """None if torch must compute the region. ``seconds`` is 0, or the address of each step's time."""
        try:
            if 0 in (addresses := [*map(address_of, inputs, self.itemsizes, self.spans)]):
                return None
        except RuntimeError:  # it has no storage
            return None
        copies, outputs, memory = [], [], self.memory
        for place, strides in self.copies:
            copies.append(inputs[place].new_empty_strided(inputs[place].shape, strides).copy_(inputs[place]))
            addresses[place] = copies[-1].data_ptr()
        for allocate in self.outputs:
            outputs.append(output := allocate())
            addresses.append(output.data_ptr())
        threads = torch.get_num_threads() if self.is_shared else 1
        while True:
            scratch = memory.scratch_bytes
            block = memory.take(self.workspace_bytes + threads * scratch)
            status = self.run(self.pack(block.address, threads, scratch, seconds, *addresses))
            memory.idle.append(block)
            if status <= 0:
                return None if status else outputs
            memory.scratch_bytes = max(memory.scratch_bytes, (status // 4096 + 1) * 4096)


def _array(numbers: Iterable[int]) -> Any:
    given = [*numbers]
    return (ctypes.c_long * len(given))(*given)


class Code:
    """A region, compiled for this machine. It keeps the addresses of its ``tensors``, so nobody else may get those."""

    def __init__(
        self,
        compiler: Compiler | Carried,
        blueprint: Blueprint,
        constants: Sequence[torch.Tensor],
        warn: Warn,
    ) -> None:
        with without_autocast():
            program = Program(compiler.cpu, blueprint, constants)
        steps, kernels = program.steps, compiler.kernels(program.kernels, warn)
        self._formulas = Formulas(program)
        source = source_of(program, self._formulas)
        self.source = source.text
        built = {"region": compiler.region(source, warn), **kernels()}  # which are unloaded with this
        self._built, self._compiler = built, compiler
        if functions := team_functions():
            built["region"].use_openmp(*functions)
        self.run, self._fill_plan = built["region"].run, built["region"].plan
        self.run.restype = ctypes.c_long
        self._kernels = _array(
            ctypes.cast(built[name][name] if name in built else 0, ctypes.c_void_p).value or 0
            for name in LIBRARIES
        )
        self.tensors: list[Any] = [buffer.data for buffer in program.buffers.constants]
        self._constants = _array(each.data_ptr() for each in self.tensors)
        self.plain_weights = PlainWeights(program.constants, set(map(id, self.tensors)))
        self.steps = [
            (
                step.name,
                [(op_name(call), blueprint.sources.get(call.name, "")) for call in step.calls if call],
            )
            for step in steps
        ]
        self.groups_apart = program.groups_apart
        self.dtypes = [port.dtype for port in (*program.inputs, *program.outputs)]
        self._kinds = [(len(port.shape), port.dtype) for port in program.inputs]
        self._itemsizes = [port.dtype.itemsize for port in program.inputs]
        self._call = struct.Struct(f"{7 + len(self.dtypes)}P")
        self.memory = shared_memory()
        self.plan = lru_cache(MAX_PLANS)(self._plan)

    @property
    def kept(self) -> list[torch.Tensor]:
        """Every tensor that it holds."""
        return [*self.tensors, *self.plain_weights.held]

    @property
    def carried(self) -> Carried:
        return Carried.of(self._compiler, self.source, self._built)

    def _plan(self, *inputs: tuple[Any, ...]) -> Plan | None:
        """None for inputs that only torch can take."""
        if [(len(shape), dtype) for shape, _, dtype in inputs] != self._kinds:
            return None
        given, formulas = [size for shape, _, _ in inputs for size in shape], self._formulas
        filled = (ctypes.c_long * formulas.length)()
        if self._fill_plan(struct.pack(f"{len(given)}l", *given), filled):
            return None

        def part(where: range) -> list[int]:
            return filled[where.start : where.stop]

        # Each step of a language model has a new size, and many tensors of one form.
        ports = [*zip(inputs, formulas.strides)]
        spans, copied = dict.fromkeys(ports, 0), set()
        for port in spans:
            (shape, strides, dtype), wanted = port[0], part(port[1])
            spans[port] = dtype.itemsize * extent(shape, strides)
            if any(n > 1 and a != b for n, a, b in zip(shape, strides, wanted)):
                if not is_apart(shape, wanted):
                    return None
                copied.add(port)
        results = [*zip(formulas.shapes, self.dtypes[len(inputs) :])]
        allocators = {each: self.memory.allocator(part(each[0]), each[1]) for each in set(results)}
        workspace_bytes, is_shared = part(formulas.needs)
        return Plan(
            filled,
            self.run,
            partial(self._call.pack, *map(ctypes.addressof, (filled, self._constants, self._kernels))),
            self.memory,
            self._itemsizes,
            [*map(spans.__getitem__, ports)],
            [(place, part(port[1])) for place, port in enumerate(ports if copied else ()) if port in copied],
            [*map(allocators.__getitem__, results)],
            workspace_bytes,
            [filled[where.start] for where in formulas.flops],
            bool(is_shared),
        )
