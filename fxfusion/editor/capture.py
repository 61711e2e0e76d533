"""Turns a model into steps: settles its optional inputs, then traces both modes."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxfusion.editor.modes import SubnetBranches, merge_modes
from fxfusion.editor.nodes import Step, map_leaves
from fxfusion.editor.runtime import require_default, require_given, require_value
from fxfusion.editor.tracing import Findings, has_own_call, named_inputs, trace
from fxfusion.errors import CaptureError, first_line

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)


def capture(model: nn.Module, examples: Sequence[Any]) -> tuple[list[Step], dict[str, torch.Tensor]]:
    """The steps and the constants that they read. `examples` says which inputs are passed, and which as None."""
    if has_own_call(model):
        raise CaptureError(
            f"{type(model).__name__} has a __call__ of its own, which the result would lose. Move it into forward."
        )
    findings = Findings()
    try:
        inputs = named_inputs(model)
        fixed, guards = _settle_inputs(model, inputs, examples, findings)
        steps = _trace_both_modes(model, fixed, findings)
    except Exception as error:
        raise CaptureError(
            f"cannot trace {type(model).__name__}.forward{_source_line(error)}: {first_line(error)}. "
            "Move that code into a submodule: the editor keeps one that it cannot trace as a single layer."
        ) from error
    follows_default = False
    for step in steps[: len(inputs)]:
        step.guards = (*guards[step.target], *step.guards)
        if follows_default and not step.args:  # keyword-only, which fx cannot spell
            step.args = (None,)
            step.guards = step.guards if step.target in fixed else ((require_given, None), *step.guards)
        follows_default = bool(step.args)
    return steps, findings.constants


def _settle_inputs(
    model: nn.Module, inputs: list[inspect.Parameter], examples: Sequence[Any], findings: Findings
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The inputs that are built in because forward branches on them, and the checks on each input."""
    fixed = {p.name: p.default for p in inputs[len(examples) :] if p.default is not p.empty}
    fixed |= {parameter.name: None for parameter, example in zip(inputs, examples) if example is None}
    guards: dict[str, list[Any]] = {parameter.name: [] for parameter in inputs}
    for parameter in inputs:
        name, default = parameter.name, parameter.default
        if name in fixed and _branches_on(model, name, fixed[name], fixed, findings):
            guards[name].append((require_default, fixed[name]))
            continue
        tried = [fixed.pop(name)] if name in fixed else []
        if (
            default is not parameter.empty
            and not tried
            and _branches_on(model, name, default, fixed, findings)
        ):
            guards[name].append((require_given, default))
        may_be_none = len(inputs) > 1 and all(each is not None for each in (default, *tried))
        if may_be_none and _branches_on(model, name, None, fixed, findings):
            guards[name].append((require_value, None))
    return fixed, guards


def _trace_both_modes(model: nn.Module, fixed: dict[str, Any], findings: Findings) -> list[Step]:
    while True:
        in_training = trace(model, True, fixed, findings)
        known = len(findings.kept_whole)
        in_eval = trace(model, False, fixed, findings)
        if len(findings.kept_whole) > known:
            continue
        try:
            return merge_modes(in_training, in_eval)
        except SubnetBranches as branch:
            findings.kept_whole[branch.path] = "it runs different ops in training and in eval mode"


def _branches_on(model: nn.Module, name: str, value: Any, fixed: dict[str, Any], findings: Findings) -> bool:
    """`mask is None` is false for a proxy and raises nothing, so only comparing two traces reveals it."""
    others = {other: held for other, held in fixed.items() if other != name}
    for training in (True, False):
        try:
            passed = trace(model, training, others, Findings(dict(findings.kept_whole)))
            if value is not None and not isinstance(value, bool):
                continue
            omitted = trace(model, training, others | {name: value}, Findings(dict(findings.kept_whole)))
        except Exception:
            return True  # if the model is untraceable either way, the final trace reports it
        if _outline(passed, name, value) != _outline(omitted, name, value):
            return True
    return False


def _outline(steps: list[Step], name: str, value: Any) -> list[Any]:
    spellings: dict[Step, Any] = {step: index for index, step in enumerate(steps)}
    for step in steps:
        if step.kind == "input" and step.target == name:
            spellings[step] = repr(value)

    def spell(leaf: Any) -> Any:
        return spellings[leaf] if isinstance(leaf, Step) else repr(leaf)

    return [(step.target, map_leaves((step.args, step.kwargs, step.result), spell)) for step in steps]


def _source_line(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            return f" ({frame.filename}:{frame.lineno})"
    return ""
