"""Merges a training trace and an eval trace into one program that follows `train()` and `eval()`."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable
from typing import Any

from fxfusion.editor.nodes import Step, join, map_leaves, steps_in
from fxfusion.editor.runtime import by_mode


class SubnetBranches(Exception):
    """A sub-network runs different ops in the two modes, so it has to stay one layer."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path


def merge_modes(in_training: list[Step], in_eval: list[Step]) -> list[Step]:
    """Takes both lists apart. Each mode's steps keep their order, so any alignment is correct."""
    ours, theirs = _top_level_calls(in_training), _top_level_calls(in_eval)
    our_keys, their_keys = ([_key(call[-1]) for call in calls] for calls in (ours[:-1], theirs[:-1]))
    merger = _Merger()
    for tag, our_start, our_end, their_start, their_end in _alignment(our_keys, their_keys):
        if tag == "equal":
            for our_call, their_call in zip(ours[our_start:our_end], theirs[their_start:their_end]):
                merger.add_to_both(our_call, their_call)
        else:
            merger.add_to_one(ours[our_start:our_end], training=True)
            merger.add_to_one(theirs[their_start:their_end], training=False)
    merger.add_to_both(ours[-1], theirs[-1])
    return merger.steps


def _alignment(ours: list[Any], theirs: list[Any]) -> list[tuple[str, int, int, int, int]]:
    """difflib is quadratic in a key that repeats, so it gets only the part in which the modes differ."""

    def agreeing(pairs: Iterable[tuple[Any, Any]]) -> int:
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    head = agreeing(zip(ours, theirs))
    tail = agreeing(zip(reversed(ours[head:]), reversed(theirs[head:])))
    our_end, their_end = len(ours) - tail, len(theirs) - tail
    matcher = difflib.SequenceMatcher(None, ours[head:our_end], theirs[head:their_end], autojunk=False)
    middle = [(tag, head + a, head + b, head + c, head + d) for tag, a, b, c, d in matcher.get_opcodes()]
    return [("equal", 0, head, 0, head), *middle, ("equal", our_end, len(ours), their_end, len(theirs))]


def _top_level_calls(steps: list[Step]) -> list[list[Step]]:
    calls: list[list[Step]] = [[]]
    for step in steps:
        calls[-1].append(step)
        if not step.inside:
            calls.append([])
    return calls[:-1]


def _key(step: Step) -> tuple[Any, ...]:
    return step.kind, step.target, step.scope, len(step.args), tuple(step.kwargs)


def _same(ours: Any, theirs: Any) -> bool:
    # repr tells 1 from 1.0 and True, and makes NaN equal to itself.
    def spelled(value: Any) -> Any:
        return map_leaves(value, lambda leaf: leaf if isinstance(leaf, Step) else repr(leaf))

    return spelled(ours) == spelled(theirs)


def _common_scope(ours: Step, theirs: Step) -> str:
    def scopes(step: Step) -> list[str]:
        return [subnet.name for subnet in (*step.inside, step) if subnet.kind == "subnet"]

    return [mine for mine, other in zip(scopes(ours), scopes(theirs)) if mine == other][-1]


class _Merger:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.twins: dict[Step, Step] = {}  # an eval step -> the training step that stands for both
        self.choices: list[Step] = []

    def translated(self, value: Any) -> Any:
        return map_leaves(value, lambda leaf: self.twins.get(leaf, leaf) if isinstance(leaf, Step) else leaf)

    def add_to_one(self, calls: list[list[Step]], training: bool) -> None:
        for call in calls:
            for step in call:
                step.args, step.kwargs, step.result = self.translated((step.args, step.kwargs, step.result))
                step.only_when_training = training
                self.steps.append(step)

    def add_to_both(self, our_call: list[Step], their_call: list[Step]) -> None:
        for ours, theirs in zip(our_call, their_call):
            if _key(ours) != _key(theirs):
                raise SubnetBranches(_common_scope(ours, theirs))
            self.twins[theirs] = ours
            ours.guards = tuple(dict.fromkeys(ours.guards + theirs.guards))
            args, kwargs, result = self.translated((theirs.args, theirs.kwargs, theirs.result))
            ours.args = tuple(self.either(*pair, ours) for pair in zip(ours.args, args))
            ours.kwargs = {key: self.either(ours.kwargs[key], kwargs[key], ours) for key in kwargs}
            if not _same(ours.result, result):
                raise SubnetBranches(ours.name)
            self.steps.append(ours)

    def either(self, ours: Any, theirs: Any, user: Step) -> Any:
        if _same(ours, theirs):
            return ours
        operands = steps_in((ours, theirs))
        if not operands:  # training=self.training, or `p if self.training else 0.0`
            return self.choose(ours, theirs, user.inside, len(self.steps))
        call_start = self._top_level_end()
        if not set(operands).isdisjoint(self.steps[call_start:]):
            raise SubnetBranches(user.scope or user.name)
        for choice in self.choices:
            if _same(choice.args[1:], (ours, theirs)):
                return choice
        # The values come from the model's own forward, so the choice goes in front of the whole call.
        self.choices.append(self.choose(ours, theirs, (), call_start))
        return self.choices[-1]

    def _top_level_end(self) -> int:
        position = len(self.steps)
        while position and self.steps[position - 1].inside:
            position -= 1
        return position

    def choose(self, ours: Any, theirs: Any, inside: tuple[Step, ...], position: int) -> Step:
        scope = inside[-1].name if inside else ""
        flag = Step("attribute", join(scope, "training"), join(scope, "training"), inside=inside)
        if ours is True and theirs is False:
            self.steps.insert(position, flag)
            return flag
        choice = Step("function", join(scope, "by_mode"), by_mode, (flag, ours, theirs), inside=inside)
        choice.is_size = not steps_in((ours, theirs))
        self.steps[position:position] = [flag, choice]
        return choice
