"""The steps of one editor in execution order, and the read-only view that users get of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from torch import nn

from fxfusion.editor.nodes import Step, map_leaves, producer, steps_in


class Program:
    """Knows who reads each step, so that an edit costs what it touches. All changes go through it."""

    def __init__(self, steps: list[Step]) -> None:
        self._positions: dict[Step, Fraction | int] = {step: index for index, step in enumerate(steps)}
        self._before: dict[Step, Step | None] = dict(zip(steps, [None, *steps]))
        self._after: dict[Step | None, Step] = dict(zip([None, *steps], steps))
        self._reads: defaultdict[Step, set[Step]] = defaultdict(set)
        self._readers: defaultdict[Step, set[Step]] = defaultdict(set)
        self._members: defaultdict[Step, set[Step]] = defaultdict(set)
        self._views: dict[Step, EditorNode] = {}
        self.inputs = [step for step in steps if step.kind == "input"]
        for step in steps:
            self._index(step)

    @property
    def steps(self) -> list[Step]:
        return self.in_order(self._positions)

    def __contains__(self, step: Step) -> bool:
        return step in self._positions

    def position(self, step: Step) -> Fraction | int:
        return self._positions[step]

    def in_order(self, steps: Iterable[Step]) -> list[Step]:
        return sorted(steps, key=self.position)

    def view(self, step: Step) -> EditorNode:
        if step not in self._views:
            self._views[step] = EditorNode(self, step)
        return self._views[step]

    def span(self, step: Step) -> list[Step]:
        """The step, after everything inside it."""
        return [*self.in_order(self._members[step]), step]

    def readers(self, step: Step) -> set[Step]:
        """The steps that name it, the subnets that take it or pass it on among them."""
        return self._readers[step]

    def receivers(self, step: Step) -> list[Step]:
        """The readers of the step, and those of each subnet that passes it on."""
        found: set[Step] = set()
        carriers = [step]
        for carrier in carriers:
            found |= self._readers[carrier]
            carriers += [r for r in self._readers[carrier] if r.kind == "subnet" and r.result is carrier]
        return self.in_order(found)

    def users(self, step: Step) -> list[Step]:
        return [other for other in self.receivers(step) if other.kind != "subnet"]

    def insert_before(self, following: Step, step: Step) -> None:
        previous, end = self._before[following], self._positions[following]
        start = end - 1 if previous is None else self._positions[previous]
        self._positions[step] = Fraction(start + end, 2)
        self._before[step], self._after[step] = previous, following
        self._after[previous] = self._before[following] = step
        self._index(step)

    def insert_after(self, previous: Step, step: Step) -> None:
        self.insert_before(self._after[previous], step)

    def redirect(self, old: Step, new: Any, within: Iterable[Step] | None = None) -> None:
        readers = self._readers[old]
        for reader in list(readers) if within is None else readers.intersection(within):
            reader.substitute(old, new)
            self._unlink(reader, [old])
            self._link(reader, steps_in(new))

    def assign(self, step: Step, index: int | str, value: Any) -> None:
        if isinstance(index, str):
            step.kwargs[index] = value
        else:
            args = list(step.args)
            args[index] = value
            step.args = tuple(args)
        self._unlink(step, list(self._reads[step]))
        self._link(step, step.reads())

    def remove(self, doomed: list[Step]) -> list[Step]:
        """Also removes the weights and sizes that were read only for these steps. Gives all that went."""
        gone = list(doomed)
        for step in gone:
            if step not in self:
                continue
            previous, following = self._before.pop(step), self._after.pop(step)
            self._after[previous], self._before[following] = following, previous
            del self._positions[step]
            for subnet in step.inside:
                self._members[subnet].discard(step)
            reads = list(self._reads[step])
            self._unlink(step, reads)
            gone += [r for r in reads if (r.is_size or r.kind == "attribute") and not self._readers[r]]
        return list(dict.fromkeys(gone))

    def _index(self, step: Step) -> None:
        self._link(step, step.reads())
        for subnet in step.inside:
            self._members[subnet].add(step)

    def _link(self, reader: Step, sources: list[Step]) -> None:
        self._reads[reader].update(sources)
        for source in sources:
            self._readers[source].add(reader)

    def _unlink(self, reader: Step, sources: list[Step]) -> None:
        self._reads[reader].difference_update(sources)
        for source in sources:
            self._readers[source].discard(reader)


class EditorNode:
    """An input, a layer, a functional op, a weight, a sub-network or the output. It follows later edits."""

    def __init__(self, program: Program, step: Step) -> None:
        self._program = program
        self._step = step

    @property
    def name(self) -> str:
        """The dotted name. Two calls of one layer have the same name."""
        return self._step.name

    @property
    def module(self) -> nn.Module | None:
        """The editor's own copy of the layer, or None if this node is not a module call."""
        return self._step.module

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments: nodes and literals."""
        return self._viewed(self._step.args)

    @property
    def kwargs(self) -> dict[str, Any]:
        """The keyword arguments: nodes and literals."""
        return self._viewed(self._step.kwargs)

    @property
    def users(self) -> list[EditorNode]:
        """The nodes that read this one, in execution order."""
        return [self._program.view(step) for step in self._program.users(self._step)]

    def _viewed(self, value: Any) -> Any:
        def view(leaf: Any) -> Any:
            source = producer(leaf)
            return self._program.view(source) if isinstance(source, Step) else source

        return map_leaves(value, view)

    def __repr__(self) -> str:
        what = self._step.kind if self.module is None else type(self.module).__name__
        return f"<{self.name}: {what}>"
