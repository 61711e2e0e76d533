"""The reasons to refuse an edit. Nothing here changes anything."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxfusion.editor.copying import copy_module
from fxfusion.editor.nodes import Step, producer, steps_in
from fxfusion.editor.program import Program
from fxfusion.errors import EditError, first_line
from fxfusion.support.signatures import signature_of

_LITERALS = (bool, int, float, complex, str, type(None), type(...))
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


def check_module(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not isinstance(module, nn.Module):
        what = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise EditError(f"expected an nn.Module instance, got {what}")
    name = type(module).__name__
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise EditError(f"{name} has no forward method")
    try:
        copy_module(module, convert=lambda tensor: tensor)
    except Exception as error:
        raise EditError(f"{name} cannot be copied: {first_line(error)}") from error
    try:
        signature = signature_of(module.forward)
    except ValueError:  # compiled modules have none
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        call = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
        raise EditError(f"{name}.forward cannot be called with ({call}): {error}") from error


def check_literal(value: Any) -> None:
    if type(value) not in _LITERALS and not isinstance(value, _TORCH_LITERALS):
        advice = " Put it in a module, as a buffer, and insert that." if torch.is_tensor(value) else ""
        raise EditError(f"an argument must be a node or a literal, not a {type(value).__name__}.{advice}")


def check_is_operation(step: Step, verb: str) -> None:
    if step.kind in ("input", "output"):
        raise EditError(f"cannot {verb} {step}: it is the model's {step.kind}")


def check_single_result(step: Step) -> None:
    if step.kind == "subnet" and not isinstance(producer(step), Step):
        raise EditError(f"the sub-network {step} does not return one tensor; edit the nodes inside it")


def only_input(step: Step, verb: str, advice: str) -> Step:
    inputs = step.data_inputs() or step.operands()
    if len({producer(operand) for operand in inputs}) != 1:
        raise EditError(f"cannot {verb} {step}: it has {len(inputs)} inputs {inputs}, not one. {advice}")
    return inputs[0]


def check_self_contained(program: Program, step: Step) -> None:
    """A sub-network can go only if the rest of the model reads nothing but its result."""
    check_single_result(step)
    span = program.span(step)
    members = set(span)
    for member in span[:-1]:
        for other in program.in_order(program.readers(member) - members):
            raise EditError(f"{member} is inside {step} and has an outside user, {other}")


def check_chain(program: Program, chain: list[Step]) -> None:
    for link in chain:
        check_is_operation(link, "replace")
        check_self_contained(program, link)
    for link, following in itertools.pairwise(chain):
        members = set(program.span(following))
        sizes = _ancestry(following.operands(), sizes_only=True)
        for user in program.users(link):
            serves_following = user in sizes and all(
                reader in members or reader in sizes for reader in program.users(user)
            )
            if user not in members and not serves_following:
                raise EditError(f"cannot replace the chain {chain}: {link} has an outside user, {user}")
        for operand in following.data_inputs():
            if producer(operand) is not producer(link):
                raise EditError(f"cannot replace the chain {chain}: {following} also reads {operand}")
        if following.only_when_training != link.only_when_training:
            raise EditError(f"cannot replace the chain {chain}: a part of it runs in one mode only")


def check_available(program: Program, step: Step, value: Any) -> None:
    """Every node in `value` must have been computed when `step` starts."""
    start = program.position(program.span(step)[0])
    for source in steps_in(value):
        if source.kind == "output":
            raise EditError("the output node has no value to pass on")
        if program.position(source) >= start:
            if step in source.inside or step in _ancestry([source]):
                raise EditError(f"passing {source} to {step} would make a cycle")
            raise EditError(f"{source} is computed later than {step}, so it cannot be its argument")
        if source.only_when_training not in (None, step.only_when_training):
            mode = "training" if source.only_when_training else "eval"
            raise EditError(f"{source} is computed in {mode} mode only, and {step} runs in the other")
        check_single_result(source)


def _ancestry(steps: Iterable[Step], sizes_only: bool = False) -> set[Step]:
    seen: set[Step] = set()
    pending = list(steps)
    while pending:
        step = pending.pop()
        if step not in seen and (step.is_size or not sizes_only):
            seen.add(step)
            pending += step.reads()
    return seen
