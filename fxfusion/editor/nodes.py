"""The editor's picture of `forward`: steps in execution order, and the read-only view that users get."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

Kind = Literal["input", "attribute", "layer", "function", "method", "subnet", "output"]


@dataclass(eq=False, repr=False)
class Step:
    """One operation. A `subnet` step follows the steps of a traced submodule and passes its `result` on."""

    kind: Kind
    name: str
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    module: nn.Module | None = None
    inside: tuple[Step, ...] = ()  # the enclosing subnets, outermost first
    result: Any = None
    only_when_training: bool | None = None  # None: it runs in both modes
    is_size: bool = False  # a Python value read off a tensor, such as x.size(0)
    guard: Callable[..., None] | None = None  # the check on an optional input
    kept_whole: str | None = None  # why a layer was not traced through

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def scope(self) -> str:
        return self.inside[-1].name if self.inside else ""

    def operands(self) -> list[Step]:
        return steps_in((self.args, self.kwargs))

    def reads(self) -> list[Step]:
        return steps_in((self.args, self.kwargs, self.result))

    def data_inputs(self) -> list[Step]:
        """The distinct operands that are neither weights nor sizes."""
        return [step for step in self.operands() if step.kind != "attribute" and not step.is_size]

    def substitute(self, old: Step, new: Any) -> None:
        self.args, self.kwargs, self.result = map_leaves(
            (self.args, self.kwargs, self.result), lambda leaf: new if leaf is old else leaf
        )


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(map_leaves(item, change) for item in value)
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves((value.start, value.stop, value.step), change))
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def steps_in(value: Any) -> list[Step]:
    return list(dict.fromkeys(leaf for leaf in leaves(value) if isinstance(leaf, Step)))


def producer(value: Any) -> Any:
    """Looks through subnets to the step that computes their result."""
    while isinstance(value, Step) and value.kind == "subnet":
        value = value.result
    return value


def join(scope: str, name: str) -> str:
    return f"{scope}.{name}" if scope else name


class Program:
    """The steps of one editor."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self._views: dict[Step, EditorNode] = {}

    def view(self, step: Step) -> EditorNode:
        if step not in self._views:
            self._views[step] = EditorNode(self, step)
        return self._views[step]

    def span(self, step: Step) -> list[Step]:
        """The step, after everything inside it."""
        return [other for other in self.steps if other is step or step in other.inside]

    def users(self, step: Step) -> list[Step]:
        carriers = {step}
        found = []
        for other in self.steps:
            if other.kind == "subnet":
                if isinstance(other.result, Step) and other.result in carriers:
                    carriers.add(other)
            elif not carriers.isdisjoint(other.operands()):
                found.append(other)
        return found

    def redirect(self, old: Step, new: Any) -> None:
        for step in self.steps:
            step.substitute(old, new)

    def remove(self, doomed: list[Step]) -> None:
        """Also removes the weights and sizes that were read only for these steps."""
        while doomed:
            gone = set(doomed)
            self.steps = [step for step in self.steps if step not in gone]
            needed = {read for step in self.steps for read in step.reads()}
            orphans = {read for step in doomed for read in step.reads()} - needed - gone
            doomed = [step for step in orphans if step.is_size or step.kind == "attribute"]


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
