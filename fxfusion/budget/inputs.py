"""Checks the settings of a budget, and its calibration inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from fxfusion.capturing.input_checks import input_checks
from fxfusion.capturing.interface import Interface
from fxfusion.capturing.model import Captured
from fxfusion.errors import ConfigError, InputError, brief, did_you_mean
from fxfusion.ir.constants import has_data
from fxfusion.ir.desc import TensorDesc
from fxfusion.pipeline.target_registry import find_target, registered_targets
from fxfusion.support.torch_internals import pytree

MAX_INPUTS = 1024
Call = tuple[tuple[Any, ...], dict[str, Any]]


def check_precision(precision: Any, target: str) -> None:
    if precision is None or precision in find_target(target).cls.precisions:
        return
    offers = {name: info.cls.precisions for name, info in registered_targets().items()}
    if able := [name for name, own in offers.items() if precision in own]:
        raise ConfigError(
            f"target={target!r} does not offer precision={precision!r}. Use target={able[0]!r}."
        )
    known = sorted({each for own in offers.values() for each in own})
    raise ConfigError(
        f"precision must be {', '.join(map(repr, known))} or None, not {brief(precision)}."
        f"{did_you_mean(str(precision).removeprefix('torch.'), known)}"
    )


def check_max_error(max_error: Any) -> None:
    if max_error is not None and (
        isinstance(max_error, bool) or not isinstance(max_error, (int, float)) or not 0 < max_error < math.inf
    ):
        raise ConfigError(f"max_error must be a number above 0, such as 0.05, not {brief(max_error)}")


def read_calibration(given: Any) -> list[Any]:
    """Reads an iterator once. A tensor or a dict alone is one input."""
    if isinstance(given, (torch.Tensor, Mapping)):
        given = [given]
    if not isinstance(given, Iterable) or isinstance(given, (str, bytes)):
        raise ConfigError(f"calibration must be an iterable of example inputs, not {brief(given)}")
    items = list(itertools.islice(given, MAX_INPUTS + 1))
    if not items:
        raise InputError(
            "calibration is empty. Give it some real inputs, or leave it out to use the examples."
        )
    if len(items) > MAX_INPUTS:
        raise InputError(f"calibration has more than {MAX_INPUTS} inputs. A few dozen are usually enough.")
    for number, item in enumerate(items):
        _check_values(f"Calibration input {number}", as_call(item))
    return items


def as_call(item: Any) -> Call:
    if isinstance(item, Mapping):
        return (), dict(item)
    return tuple(item) if isinstance(item, (tuple, list)) else (item,), {}


def _check_values(title: str, nest: Any) -> None:
    for leaf in pytree.tree_leaves(nest):
        if isinstance(leaf, (torch.Tensor, TensorDesc)) and not has_data(leaf):
            raise InputError(f"{title} holds no real values, and an error budget is measured on such")
        if torch.is_tensor(leaf) and leaf.isnan().any():
            raise InputError(f"{title} holds a NaN")


def flat_inputs(captured: Captured, items: Sequence[Any] | None, skips_misfits: bool) -> list[list[Any]]:
    """The leaves of each calibration input. Without any, it is empty."""
    interface, found = Interface(captured.arguments, *input_checks(captured.graph, captured.leaves)), []
    for number, item in enumerate(items or ()):
        try:
            args, kwargs = as_call(item)
            bound = interface.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            flat = pytree.tree_map_only(
                torch.Tensor, torch.detach, interface.flatten([*bound.arguments.values()])
            )
            admitted = iter(interface.check(flat))
            found.append(
                [next(admitted) if check.is_input else x for check, x in zip(interface.checks, flat)]
            )
        except (TypeError, InputError) as error:
            if not skips_misfits:
                raise InputError(
                    f"Calibration input {number} is unlike the example inputs: {error}"
                ) from None
    return found


def check_not_blank(calls: Sequence[Sequence[Any]]) -> None:
    """On such inputs every layer would pass, with ranges that fit no other."""
    tensors = [x for flat in calls for x in flat if torch.is_tensor(x) and x.numel() > 1]
    if tensors and all((x == x.flatten()[0]).all() for x in tensors):
        raise InputError(
            "The inputs on which the error would be measured are blank: each tensor holds one value. "
            "Give real ones as calibration=."
        )


def flat_examples(captured: Captured) -> list[Any]:
    examples = [leaf.example for leaf in captured.leaves]
    _check_values("The example input, which stands in for calibration=,", examples)
    return pytree.tree_map_only(torch.Tensor, torch.detach, examples)  # type: ignore[no-any-return]
