"""Notices a model that carries state from call to call outside its buffers, which torch.export drops."""

from __future__ import annotations

from torch import nn
from torch.export import ExportedProgram

from fxfusion.capturing import trials
from fxfusion.capturing.failures import USE_THE_BACKEND
from fxfusion.support.comparison import difference
from fxfusion.support.errors import CaptureError
from fxfusion.support.torch_internals import pytree

_CALLS = 3


def state_refusal(name: str, places: list[str]) -> CaptureError:
    return CaptureError(
        f"{name} keeps state from call to call in {', '.join(places)}, which torch.export drops. "
        f"Keep it in a buffer (register_buffer), or use {USE_THE_BACKEND}."
    )


def check_state(model: nn.Module, program: ExportedProgram, changed: list[str]) -> None:
    """For a model whose second call takes another path than its first. Real calls show if that is only a cache."""
    if not trials.can_run(model, program):
        return
    calls = [
        pytree.tree_map(lambda x, seed=seed: trials.with_noise(x, seed), program.example_inputs)
        for seed in range(_CALLS)
    ]
    try:
        expected, actual = (
            trials.answers(each, calls) for each in (model, program.module(check_guards=False))
        )
    except CaptureError:
        raise
    except Exception:
        return  # the model takes only certain values, or only one call
    first, *later = (difference(own, other[: len(own)]) for own, other in zip(expected, actual))
    if first is None and any(later):
        raise state_refusal(type(model).__name__, changed)
