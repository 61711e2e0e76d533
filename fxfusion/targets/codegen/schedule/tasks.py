"""Joins loops into one step, so that what one writes is still in the cache when the next reads it.

A step is cut into tasks, and each task takes the same share of every loop's rows. That is right if, in each buffer
that one loop writes and another reads, a task touches only its own share.
"""

from __future__ import annotations

import math

from fxfusion.targets.codegen.ir.sizes import Size, common_factor, example, terms_of
from fxfusion.targets.codegen.ir.steps import Loops, Member, Step

CACHED_BYTES = 3 << 20  # of one buffer in one task
TINY_WORK = 1 << 14  # elements, which are not worth a second thread


def are_enough(tasks: Size, threads: int) -> bool:
    """To keep the threads busy, whatever the dynamic sizes are."""
    fewest = math.gcd(*terms_of(tasks).values())
    return fewest >= 8 * threads or (fewest >= 4 and fewest % threads == 0)


def add_loop(steps: list[Step], new: Member, threads: int) -> None:
    last = steps[-1] if steps else None
    if isinstance(last, Loops) and (tasks := _shared_tasks(last, new, threads)) is not None:
        last.loops.append(new)
        last.tasks = tasks
    elif isinstance(last, Loops) and last.kernels and not _writers(last, new):
        steps.pop()  # the kernel stays last, for its own readers to join
        add_loop(steps, new, threads)
        steps.append(last)
    else:
        steps.append(Loops([new], new.rows))


def _writers(step: Loops, new: Member) -> list[Member]:
    return [each for each in step.loops if each.written in new.operands and each.written is not new.written]


def _shared_tasks(step: Loops, new: Member, threads: int) -> Size | None:
    tasks, writers = common_factor(step.tasks, new.rows), _writers(step, new)
    for writer in writers:
        assert writer.written
        tasks = common_factor(tasks, common_factor(writer.grain(writer.written), new.grain(writer.written)))
    if tasks == step.tasks == new.rows:
        return tasks
    written = (each.written for each in (*step.loops, new) if each.written)
    largest = max(example(buffer.size) * buffer.dtype.itemsize for buffer in written)
    if not writers and tasks != step.tasks:
        return None
    work = sum(each.rows * each.work for each in (*step.loops, new))
    is_tiny = type(work) is int and work <= TINY_WORK
    # A step that keeps nothing to itself yet has nothing to lose, and the last cache may still hold a larger share.
    fits = largest <= CACHED_BYTES * example(tasks) * (3 if step.loops == step.kernels == writers else 1)
    return tasks if is_tiny or (fits and are_enough(tasks, threads)) else None
