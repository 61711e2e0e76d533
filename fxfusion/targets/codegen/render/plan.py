"""The C that checks the shapes of a region's inputs, and works out what kernels/plan.h lists."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import reduce

from fxfusion.targets.codegen.ir.steps import Loops
from fxfusion.targets.codegen.schedule.program import Program

FLOPS_AS_ONE_ELEMENT = 16  # in the measure of a call's work


class Formulas:
    """Each range says where a part lies among the numbers of a plan. Equal parts lie there once."""

    def __init__(self, program: Program) -> None:
        symbols, slots = range(len(program.symbols)), program.buffers.slots
        flops = [step.flops for step in program.steps]
        loops = (loop for step in program.steps if isinstance(step, Loops) for loop in step.loops)
        self._puts = [
            *(f"put(plan, s[{place}]);" for place in symbols),
            *(f"put_slot(plan, {reduce('larger_size({}, {})'.format, slot)});" for slot in slots),
        ]
        self._parts: dict[tuple[object, ...], range] = {}
        work = f"{sum(flops)} / {FLOPS_AS_ONE_ELEMENT} + {sum(loop.rows * loop.work for loop in loops)}"
        self._puts.append(f"put_needs(plan, {work});")
        self.length = len(self._puts) + 1
        self.needs = range(self.length - 2, self.length)
        self.shapes = [self._part(port.shape) for port in program.outputs]
        self.strides = [self._part(port.strides or ()) for port in program.inputs]
        self.flops = [self._part([each]) for each in flops]
        self.text = "\n".join(
            [
                "STEP formulas(SPARE const long *given, Plan *plan) {",
                "IN_DOUBLES;",
                *_checks(program),
                *self._puts,
                "}",
            ]
        )

    def _part(self, sizes: Iterable[object]) -> range:
        if (key := tuple(sizes)) not in self._parts:
            self._puts += [f"put(plan, {size});" for size in key]
            self._parts[key] = range(self.length, self.length + len(key))
            self.length += len(key)
        return self._parts[key]


def _checks(program: Program) -> list[str]:
    firsts = [*itertools.accumulate((len(port.shape) for port in program.inputs), initial=0)]
    symbols = [
        f"floor_div(given[{firsts[place] + axis}] - ({offset}.), {scale})"
        for place, axis, scale, offset in map(program.readings.__getitem__, program.symbols)
    ]
    shapes = [size for port in program.inputs for size in port.shape]
    conditions = [
        *(f"s[{place}] > 0" for place in range(len(symbols))),
        *(f"{need} > 0" for need in program.needs if type(need) is not int or need < 1),
        *(f"given[{place}] == {size}" for place, size in enumerate(shapes)),
    ]
    return [
        f"SPARE const double s[] = {{{', '.join(symbols) or 0}}};",
        *(f"require(plan, {condition});" for condition in dict.fromkeys(conditions)),
    ]
