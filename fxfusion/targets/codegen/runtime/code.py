"""A region's compiled code, and what a call of it needs for each size."""

from __future__ import annotations

import ctypes
import itertools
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
from fxfusion.targets.codegen.ir.sizes import FUNCTIONS
from fxfusion.targets.codegen.ir.steps import Loops
from fxfusion.targets.codegen.render.source import source_of
from fxfusion.targets.codegen.runtime.carried import Carried
from fxfusion.targets.codegen.runtime.compiler import LIBRARIES, Compiler
from fxfusion.targets.codegen.runtime.libraries import Warn
from fxfusion.targets.codegen.runtime.memory import Memory, shared_memory
from fxfusion.targets.codegen.schedule.buffers import LINE
from fxfusion.targets.codegen.schedule.program import Program, is_apart
from fxfusion.targets.codegen.schedule.weights import PlainWeights

MIN_SHARED_WORK = 1 << 16  # with fewer operations, waking another thread takes longer than the work
MAX_PLANS = 256


@dataclass(slots=True, eq=False)
class Plan:
    """What a call needs for inputs of one size and layout."""

    sizes: Any  # an array of longs
    run: Callable[[bytes], int]
    pack: Callable[..., bytes]  # gives a Call of region.h, from its fields after the kernels
    memory: Memory
    itemsizes: list[int]  # of each input
    spans: list[int]  # and the bytes from its first element to its last
    copies: list[tuple[int, list[int]]]  # the inputs that must be laid out anew, and their strides
    outputs: list[Callable[[], torch.Tensor]]
    workspace_bytes: int
    flops: list[int]  # of each step
    is_small: bool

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
        threads = 1 if self.is_small else torch.get_num_threads()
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
        self.source = source_of(steps, program.buffers, len(program.symbols))
        built = {"region": compiler.region(self.source, warn), **kernels()}  # which are unloaded with this
        self._built, self._compiler = built, compiler
        if functions := team_functions():
            built["region"].use_openmp(*functions)
        self.run = built["region"].run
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
        self.readings = [program.readings[each] for each in program.symbols]
        self.dtypes = [port.dtype for port in (*program.inputs, *program.outputs)]
        self._ranks = [len(port.shape) for port in program.inputs]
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
        self.memory = shared_memory()
        self.plan = lru_cache(MAX_PLANS)(self._plan)

    @property
    def carried(self) -> Carried:
        return Carried.of(self._compiler, self.source, self._built)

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
        sizes = _array([*values, *starts])
        tables = map(ctypes.addressof, (sizes, self._constants, self._kernels))
        pack = partial(struct.Struct(f"{7 + len(self.dtypes)}P").pack, *tables)
        outputs = [*map(self.memory.allocator, shapes, self.dtypes[len(inputs) :])]
        itemsizes = [dtype.itemsize for _, _, dtype in inputs]
        spans = [dtype.itemsize * extent(shape, strides) for shape, strides, dtype in inputs]
        is_small = sum(flops) // 16 + sum(elements) < MIN_SHARED_WORK
        return Plan(
            sizes, self.run, pack, self.memory, itemsizes, spans, copies, outputs, starts[-1], flops, is_small
        )
