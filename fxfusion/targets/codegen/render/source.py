"""The C source of a region. Only numbers and our own words get into it."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import Any

import torch

from fxfusion.targets.codegen.ir.expressions import Expression, literal
from fxfusion.targets.codegen.ir.jobs import Format
from fxfusion.targets.codegen.ir.loops import Loop
from fxfusion.targets.codegen.ir.memory import Address, Buffer
from fxfusion.targets.codegen.ir.sizes import Polynomial, atom, ceil_div, most, unravel
from fxfusion.targets.codegen.ir.steps import Kernel, Loops, Member, RowKernel, Step
from fxfusion.targets.codegen.render.expressions import C_TYPES, expression, lines
from fxfusion.targets.codegen.render.plan import Formulas
from fxfusion.targets.codegen.render.step_table import step_table, varying
from fxfusion.targets.codegen.render.units import Source
from fxfusion.targets.codegen.schedule.buffers import Buffers
from fxfusion.targets.codegen.schedule.program import Program

TASK_ELEMENTS = 8192


def source_of(program: Program, formulas: Formulas) -> Source:
    """After the dynamic sizes, ``s`` holds where each slot of the workspace starts."""
    writer = _Writer(program.buffers, len(program.symbols))
    steps = step_table(["\n".join(writer.step(step)) for step in program.steps])
    functions = [text.replace("NAME", name, 1) for text, name in writer.functions.items()]
    region = f"REGION(formulas, {formulas.needs.start}, {formulas.length}, steps)"
    return Source(functions, "\n\n".join([*steps, formulas.text, region]))


class _Writer:
    def __init__(self, buffers: Buffers, symbols: int) -> None:
        self._buffers, self._symbols = buffers, symbols
        self.functions: dict[str, str] = {}  # equal loops share one

    def step(self, step: Step) -> list[str]:
        if isinstance(step, Kernel):
            return [f"((Kernel *)frame->kernels[{step.name.upper()}])(worker, {self._pointed_at(step.job)});"]
        return self._loops(step)

    def _loops(self, step: Loops) -> list[str]:
        shares = {loop: loop.rows // step.tasks for loop in step.loops}
        work = sum(loop.work * rows for loop, rows in shares.items())
        block = reduce(
            most,
            (ceil_div(each.least_rows, shares[each]) for each in step.kernels),
            ceil_div(TASK_ELEMENTS, work),
        )
        return [
            f"const long block = least({step.tasks}, {block});",
            f"char *own = scratch(worker, {self._buffers.scratch_bytes[step]});",
            f"for (long r0, r1; own && next_rows(worker, {step.tasks}, block, &r0, &r1);) {{",
            *(f"{self._opening(loop)}, r0 * {rows}, r1 * {rows});" for loop, rows in shares.items()),
            "}",
        ]

    def _opening(self, loop: Member) -> str:
        if isinstance(loop, RowKernel):
            return f"((RowKernel *)frame->kernels[{loop.name.upper()}])(frame, {self._pointed_at(loop.job)}"
        return f"{self._function(loop)}(frame, {self._operands(loop)}"

    def _function(self, loop: Loop) -> str:
        return self.functions.setdefault(_function_of(loop), f"loop{len(self.functions)}")

    def _pointer(self, buffer: Buffer) -> str:
        buffers = self._buffers
        if buffer.data is not None:
            return f"frame->constants[{varying(buffers.constants[buffer])}]"
        if buffer.place is not None:
            return f"frame->tensors[{varying(buffer.place)}]"
        if buffer in buffers.in_scratch:
            return "from_row(own + {}, r0, {})".format(*buffers.in_scratch[buffer])
        return f"(frame->workspace + s[{varying(self._symbols + buffers.slot_of[buffer])}])"

    def _operands(self, loop: Loop) -> str:
        pointers = (
            self._value(Address(each, loop.start))
            if each is loop.written and loop.start != 0
            else self._pointer(each)
            for each in loop.operands
        )
        return f"(void *[]){{{', '.join(pointers) or 0}}}"

    def _pointed_at(self, job: Any) -> str:
        return f"&({type(job).__name__}){self._value(job)}"

    def _value(self, item: Any) -> str:
        if isinstance(item, int):
            return varying(item)
        if isinstance(item, Polynomial):
            return (
                f"({' + '.join('*'.join([varying(n), *atoms]) for atoms, n in sorted(item.terms.items()))})"
            )
        if isinstance(item, Address):
            return (
                f"({C_TYPES[item.buffer.dtype]} *){self._pointer(item.buffer)} + {self._value(item.offset)}"
            )
        if isinstance(item, (float, Expression)):
            return expression(item if isinstance(item, Expression) else literal(item, torch.float32))
        if isinstance(item, Format):
            return item.name
        if isinstance(item, list):
            return f"{{{', '.join(map(self._value, item))}}}"
        # C gives a zero to each field that is left out.
        given = {
            name: x for name, x in vars(item).items() if x is not None and not (isinstance(x, int) and x == 0)
        }
        return f"{{{', '.join(itertools.starmap(self._field, given.items()))}}}"

    def _field(self, name: str, item: Any) -> str:
        if isinstance(item, Loop):
            operands = f", .operands = {self._operands(item)}" if item.operands or item.reads_counters else ""
            return f".{name} = {self._function(item)}{operands}"
        return f".{name} = {self._pointed_at(item) if name == 'producer' else self._value(item)}"


def _function_of(loop: Loop) -> str:
    is_epilogue = loop.written is None
    parameters = ", float *block, long stride, long j0, long j1" * is_epilogue
    index = unravel(atom("r", is_index=True), loop.extents) if loop.reads_counters or loop.operands else []
    return "\n".join(
        [
            f"LOOP NAME(Frame *frame, SPARE void *const *operands, long r0, long r1{parameters}) {{",
            "SPARE const long *s = frame->sizes;",
            *(
                f"{C_TYPES[each.dtype]} *p{place} = operands[{place}];"
                for each, place in loop.operands.items()
            ),
            "for (long r = r0; r < r1; r++) {",
            *(f"SPARE const long i{place} = {i};" for place, i in enumerate(index)),
            *["float *row = block + (r - r0) * stride;"] * is_epilogue,
            *lines(loop.statements),
            "}",
            "}",
        ]
    )
