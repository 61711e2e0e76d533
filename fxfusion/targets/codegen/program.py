"""The steps of a region, where its buffers lie, and its C source."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxfusion.targets.codegen.loops import EPILOGUE_PARAMETERS, Loop
from fxfusion.targets.codegen.scalars import C_TYPES, Address, Buffer, literal
from fxfusion.targets.codegen.sizes import Size, atom, example

TASK_ELEMENTS = 8192
LINE = 64  # bytes


class Code(str):
    """A field of a job that is C already."""


@dataclass(eq=False)
class Kernel:
    """A step that one of the kernels in C carries out. ``job`` has the fields of its struct in jobs.h."""

    name: str
    job: dict[str, Any]
    flops: Size
    calls: dict[Any, None] = field(default_factory=dict)

    @property
    def buffers(self) -> list[Buffer]:
        return [*_buffers_in(self.job)]


@dataclass(eq=False)
class Loops:
    """A step of loops over the same rows. A thread runs them all on a few rows, while those are in its cache."""

    loops: list[Loop]
    name = "loop"
    flops = 0

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.operands]

    @property
    def calls(self) -> dict[Any, None]:
        return {call: None for loop in self.loops for call in loop.calls}

    def can_take(self, new: Loop) -> bool:
        writers = [loop for loop in self.loops if loop.written in new.operands]
        return new.rows == self.loops[0].rows and (
            new.rows == 1 or all(_stays_in_rows(each, new) for each in writers)
        )


def _stays_in_rows(writer: Loop, reader: Loop) -> bool:
    buffer: Any = writer.written
    return writer.pitches[buffer] is not None and writer.pitches[buffer] == reader.pitches.get(buffer)


def _buffers_in(field: Any) -> Iterator[Buffer]:
    if isinstance(field, (Address, Loop)):
        yield from [field.buffer] if isinstance(field, Address) else field.operands
    elif isinstance(field, (dict, list, tuple)):
        for item in field.values() if isinstance(field, dict) else field:
            yield from _buffers_in(item)


Step = Kernel | Loops


class Source:
    """Only numbers and our own words get into it. The slots of the workspace start at ``s[symbols]`` and so on."""

    def __init__(self, steps: Sequence[Step], symbols: int) -> None:
        self.constants: dict[Buffer, int] = {}
        self.slots: list[list[Size]] = []  # the bytes of each buffer that takes its turn in a slot
        self._symbols = symbols
        self._functions: dict[str, str] = {}
        self._slot_of: dict[Buffer, int] = {}
        self._own: dict[Buffer, str] = {}
        first_use = {buffer: step for step in reversed(steps) for buffer in step.buffers}
        self._last_use = {buffer: step for step in steps for buffer in step.buffers}
        self._free: list[int] = []
        texts = []
        for number, step in enumerate(steps):
            lines = self._kernel(step) if isinstance(step, Kernel) else self._loops(step, first_use)
            texts.append(
                "\n".join([f"STEP step{number}(Worker *worker, Frame *frame, const long *s) {{", *lines, "}"])
            )
            ended = [each for each in dict.fromkeys(step.buffers) if self._last_use[each] is step]
            self._free += [self._slot_of[each] for each in ended if each in self._slot_of]
        functions = [text.replace("NAME", name, 1) for text, name in self._functions.items()]
        table = f"REGION({', '.join(f'step{number}' for number in range(len(steps)))})"
        self.text = _indented("\n\n".join(['#include "region.h"', *functions, *texts, table]))

    def _function(self, loop: Loop, parameters: str = "") -> str:
        """Equal loops share one function."""
        return self._functions.setdefault(loop.source("NAME", parameters), f"loop{len(self._functions)}")

    def _pointer(self, buffer: Buffer) -> str:
        if buffer.data is not None:
            return f"frame->constants[{self.constants.setdefault(buffer, len(self.constants))}]"
        if buffer.place is not None:
            return f"frame->tensors[{buffer.place}]"
        if buffer not in self._slot_of and buffer not in self._own:
            self._give_slot(buffer)
        return self._own.get(buffer) or f"(frame->workspace + s[{self._symbols + self._slot_of[buffer]}])"

    def _give_slot(self, buffer: Buffer) -> None:
        """The slot that was freed last is the most likely to be in a cache. One that has to grow is the last resort."""
        size = buffer.size * buffer.dtype.itemsize
        room = {slot: max(map(example, self.slots[slot])) for slot in reversed(self._free)}
        fitting = [slot for slot in room if example(size) <= room[slot] <= 64 * example(size)]
        smaller = [slot for slot in room if example(size) / 4 <= room[slot] < example(size)]
        if (slot := next(iter(fitting + smaller), None)) is None:
            slot = len(self.slots)
            self.slots.append([])
        else:
            self._free.remove(slot)
        self.slots[slot] += [] if size in self.slots[slot] else [size]
        self._slot_of[buffer] = slot

    def _operands(self, loop: Loop) -> str:
        return f"(void *[]){{{', '.join(map(self._pointer, loop.operands)) or 0}}}"

    def _kernel(self, step: Kernel) -> list[str]:
        job = f"&({step.name.title()}){self._field(step.job)}"
        return [f"((Kernel *)frame->kernels[{step.name.upper()}])(worker, {job});"]

    def _field(self, field: Any) -> str:
        if isinstance(field, dict):
            given = {name: item for name, item in field.items() if item is not None}
            if loop := given.get("epilogue"):
                given["epilogue"] = Code(self._function(loop, EPILOGUE_PARAMETERS))
                given["operands"] = Code(self._operands(loop) if loop.operands or loop.reads_counters else 0)
            if "producer" in given:
                given["producer"] = Code(f"&(Product){self._field(given['producer'])}")
            return f"{{{', '.join(f'.{name} = {self._field(item)}' for name, item in given.items())}}}"
        if isinstance(field, Address):
            return f"({C_TYPES[field.buffer.dtype]} *){self._pointer(field.buffer)} + {field.offset}"
        if isinstance(field, (list, tuple)):
            return f"{{{', '.join(map(self._field, field))}}}"
        if isinstance(field, float):
            return literal(field, torch.float32).text
        return str(int(field) if isinstance(field, bool) else field)

    def _loops(self, step: Loops, first_use: dict[Buffer, Step]) -> list[str]:
        rows, block = step.loops[0].rows, atom("block")
        held = 0
        for writer in step.loops:
            buffer: Any = writer.written
            readers = [loop for loop in step.loops if buffer in loop.operands]
            is_inside = buffer.place is None and first_use[buffer] is self._last_use[buffer]
            if is_inside and writer.extents and all(_stays_in_rows(writer, each) for each in readers):
                pitch = writer.pitches[buffer] * buffer.dtype.itemsize  # type: ignore[operator]
                self._own[buffer] = f"from_row(own + {held}, r0, {pitch})"
                held += (pitch * block + LINE - 1) // LINE * LINE
        calls = [f"{self._function(loop)}(frame, {self._operands(loop)}, r0, r1);" for loop in step.loops]
        return [
            f"const long block = least({rows}, ceil_div({TASK_ELEMENTS}, {sum(loop.work for loop in step.loops)}));",
            f"char *own = scratch(worker, {held});",
            f"for (long r0, r1; own && next_rows(worker, {rows}, block, &r0, &r1);) {{",
            *calls,
            "}",
        ]


def symbol(place: int, value: int) -> Size:
    return atom(f"s[{place}]", example=value, low=1)


def _indented(text: str) -> str:
    lines = text.splitlines()
    depths = itertools.accumulate((line.count("{") - line.count("}") for line in lines), initial=0)
    return "".join(f"{'  ' * (depth - line.startswith('}'))}{line}\n" for line, depth in zip(lines, depths))
