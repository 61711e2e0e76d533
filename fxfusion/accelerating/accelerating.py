"""``accelerate`` and ``acceleration_report``."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from fxfusion.accelerating.adapter.methods import methods_for
from fxfusion.accelerating.graphs import PureRunner
from fxfusion.accelerating.parts import Part
from fxfusion.accelerating.report import AccelerationReport, PartReport
from fxfusion.accelerating.shared import Shared
from fxfusion.accelerating.snapshot import Snapshot
from fxfusion.accelerating.wrapping import part_of, unwrap, wrap
from fxfusion.budget.inputs import as_call
from fxfusion.driver.runner import PassRunner
from fxfusion.errors import CaptureError, ConfigError, InputError, did_you_mean, first_line
from fxfusion.support.module_copies import structural_copy

M = TypeVar("M", bound=nn.Module)


def accelerate(model: M, *, dynamic: bool = False, progress: bool = True, **settings: Any) -> M:
    """A second model, on a snapshot of the weights, whose forward passes are optimised when they are called.

    With ``dynamic``, sizes vary from the first call on. Takes the keywords of PassRunner too.
    """
    known = inspect.signature(PassRunner).parameters
    for name in settings.keys() - known.keys():
        raise ConfigError(
            f"accelerate has no setting {name!r}.{did_you_mean(name, [*known, 'dynamic', 'progress'])}"
        )
    if not isinstance(dynamic, bool):
        raise ConfigError(f"dynamic must be True or False, not {dynamic!r}")
    runner = PureRunner(**settings)
    runner.check_installed()
    _check_model(model)
    with torch.inference_mode(False), torch.no_grad():
        twin = structural_copy(model, Snapshot(model))
    unwrap(twin)
    kept = {name: x for name, x in settings.items() if name != "calibration"}
    shared = Shared(object(), kept, runner, progress, dynamic)
    for path, module in twin.named_modules():
        if _is_part(module, is_root=module is twin):
            wrap(module, Part(module, path, shared), methods_for(module))
    if runner.budget and runner.budget.calibration:
        _show_calibration(twin, runner.budget.calibration, shared)
    return twin


def _show_calibration(twin: nn.Module, items: Sequence[Any], shared: Shared) -> None:
    if twin.training:
        raise ConfigError("An error budget is for inference. Call model.eval() first.")
    shared.wholly_eager = shared.calibrating = True
    try:
        for number, (args, kwargs) in enumerate(map(as_call, items)):
            try:
                with torch.no_grad():
                    twin(*args, **kwargs)
            except Exception as error:
                raise InputError(
                    f"Calibration input {number} is no input of {type(twin).__name__}.forward: {first_line(error)}"
                ) from error
    finally:
        shared.wholly_eager = shared.calibrating = False


def _check_model(model: Any) -> None:
    name = type(model).__name__
    if isinstance(model, torch.jit.ScriptModule):
        raise CaptureError("The model is TorchScript. Pass the nn.Module that it was made from.")
    if not isinstance(model, nn.Module):
        held = [key for key, item in getattr(model, "__dict__", {}).items() if isinstance(item, nn.Module)]
        hint = f" Give it each module that this holds: x.{held[0]} = accelerate(x.{held[0]})." if held else ""
        raise CaptureError(f"accelerate takes an nn.Module, not {name}.{hint}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise CaptureError(f"{name} has lazy layers that hold no weights yet. Call it once first.")


def _is_part(module: nn.Module, is_root: bool) -> bool:
    """One of torch's own layers is a single kernel already. A ``forward`` of the instance is someone else's."""
    if isinstance(module, torch.jit.ScriptModule) or "forward" in vars(module):
        return False
    forward = type(module).forward
    is_layer = not module._modules and str(getattr(forward, "__module__", "")).startswith("torch.nn.")
    return is_root or not (is_layer or forward is nn.Module.forward)


def parts_in(model: Any) -> dict[str, Part]:
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return {path: part for path, module in modules if (part := part_of(module)) is not None}


def acceleration_report(model: nn.Module) -> AccelerationReport:
    """Which parts of an accelerated model were optimised so far, their reports, and why others were not."""
    if not (parts := parts_in(model)):
        raise InputError(
            f"This {type(model).__name__} is not a result of accelerate. A copy of one is a plain model."
        )
    return AccelerationReport(
        (path, PartReport(each.name, [*map(dataclasses.replace, each.graphs)], each.eager.copy()))
        for path, part in parts.items()
        if (each := part.report).graphs or each.eager
    )
