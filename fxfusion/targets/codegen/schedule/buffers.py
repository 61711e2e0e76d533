"""Finds room for each buffer of a region's steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fxfusion.targets.codegen.ir.memory import Buffer
from fxfusion.targets.codegen.ir.sizes import Size, atom, example
from fxfusion.targets.codegen.ir.steps import Loops, Step

LINE = 64  # bytes


class Buffers:
    """Buffers take turns in the slots of the workspace. One that a step of loops keeps to itself needs none."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.constants: dict[Buffer, int] = {}
        self.slots: list[list[Size]] = []  # the bytes of each buffer that takes its turn in a slot
        self.slot_of: dict[Buffer, int] = {}
        # A thread holds a block of tasks of these: where it starts in the thread's scratch, and the bytes of a task.
        self.in_scratch: dict[Buffer, tuple[Size, Size]] = {}
        self.scratch_bytes: dict[Step, Size] = {}
        self._free: list[int] = []
        used = {step: dict.fromkeys(step.buffers) for step in steps}
        first_use = {buffer: step for step in reversed(steps) for buffer in used[step]}
        last_use = {buffer: step for step in steps for buffer in used[step]}
        for step in steps:
            if isinstance(step, Loops):
                self._give_scratch(step, {each for each in used[step] if first_use[each] is last_use[each]})
            for buffer in (each for each in used[step] if first_use[each] is step):
                if buffer.data is not None:
                    self.constants[buffer] = len(self.constants)
                elif buffer.place is None and buffer not in self.in_scratch:
                    self._give_slot(buffer)
            self._free += [self.slot_of[x] for x in used[step] if last_use[x] is step and x in self.slot_of]

    def _give_scratch(self, step: Loops, own: set[Buffer]) -> None:
        held = 0
        # A loop that reads one has joined the step by its shares.
        read = own & {buffer for loop in step.loops for buffer in loop.operands if buffer is not loop.written}
        for writer in step.loops:
            buffer: Any = writer.written
            if buffer.place is None and buffer in read and step.tasks != 1 and buffer not in self.in_scratch:
                pitch = buffer.size // step.tasks * buffer.dtype.itemsize
                self.in_scratch[buffer] = held, pitch
                held += (pitch * atom("block") + LINE - 1) // LINE * LINE
        self.scratch_bytes[step] = held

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
        self.slot_of[buffer] = slot
