"""Turns a model into steps: settles its optional inputs, then traces both modes."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxfusion.editor.modes import SubnetBranches, merge_modes
from fxfusion.editor.nodes import Step, map_leaves
from fxfusion.editor.runtime import require_default, require_given
from fxfusion.editor.tracing import Findings, named_inputs, trace
from fxfusion.support.errors import CaptureError, first_line

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)


def capture(model: nn.Module, given_inputs: int) -> tuple[list[Step], dict[str, torch.Tensor]]:
    """The steps and the constants that they read. The first `given_inputs` inputs are known to be passed."""
    findings = Findings()
    try:
        inputs = named_inputs(model)
        optional = [parameter for parameter in inputs if parameter.default is not parameter.empty]
        at_default = {parameter.name for parameter in optional if parameter not in inputs[:given_inputs]}
        guards = {}
        for parameter in optional:
            if not _branches_on(model, parameter, at_default, findings):
                at_default.discard(parameter.name)
            else:
                guards[parameter.name] = require_default if parameter.name in at_default else require_given
        steps = _trace_both_modes(model, at_default, findings)
    except Exception as error:
        raise CaptureError(
            f"cannot trace {type(model).__name__}.forward{_source_line(error)}: {first_line(error)}. "
            "Move that code into a submodule: the editor keeps one that it cannot trace as a single layer."
        ) from error
    follows_default = False
    for step in steps[: len(inputs)]:
        step.guard = guards.get(step.target)
        if follows_default and not step.args:  # keyword-only, which fx cannot spell
            step.args, step.guard = (None,), require_given
        follows_default = bool(step.args)
    return steps, findings.constants


def _trace_both_modes(model: nn.Module, at_default: Collection[str], findings: Findings) -> list[Step]:
    while True:
        in_training = trace(model, True, at_default, findings)
        known = len(findings.kept_whole)
        in_eval = trace(model, False, at_default, findings)
        if len(findings.kept_whole) > known:
            continue
        try:
            return merge_modes(in_training, in_eval)
        except SubnetBranches as branch:
            findings.kept_whole[branch.path] = "it runs different ops in training and in eval mode"


def _branches_on(
    model: nn.Module, parameter: inspect.Parameter, at_default: set[str], findings: Findings
) -> bool:
    """`mask is None` is false for a proxy and raises nothing, so only comparing two traces reveals it."""
    name = parameter.name
    for training in (True, False):
        try:
            passed = trace(model, training, at_default - {name}, Findings(dict(findings.kept_whole)))
            if parameter.default is not None and not isinstance(parameter.default, bool):
                continue
            omitted = trace(model, training, at_default | {name}, Findings(dict(findings.kept_whole)))
        except Exception:
            return True  # if the model is untraceable either way, the final trace reports it
        if _outline(passed, parameter) != _outline(omitted, parameter):
            return True
    return False


def _outline(steps: list[Step], parameter: inspect.Parameter) -> list[Any]:
    spellings: dict[Step, Any] = {step: index for index, step in enumerate(steps)}
    for step in steps:
        if step.kind == "input" and step.target == parameter.name:
            spellings[step] = repr(parameter.default)

    def spell(leaf: Any) -> Any:
        return spellings[leaf] if isinstance(leaf, Step) else repr(leaf)

    return [(step.target, map_leaves((step.args, step.kwargs, step.result), spell)) for step in steps]


def _source_line(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            return f" ({frame.filename}:{frame.lineno})"
    return ""
