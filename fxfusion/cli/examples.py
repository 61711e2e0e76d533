"""Applies --input, --dtype and --dynamic to a model's example inputs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from fxfusion.budget.inputs import read_calibration
from fxfusion.capturing.exporting import program_signature
from fxfusion.cli.options import DynamicAxis, InputSpec
from fxfusion.cli.sources import Workload
from fxfusion.errors import InputError, did_you_mean, first_line
from fxfusion.support.paths import shown
from fxfusion.support.signatures import signature_of
from fxfusion.support.torch_internals import pytree


def convert(workload: Workload, dtype_name: str) -> None:
    if isinstance(workload.model, ExportedProgram):
        raise InputError("An exported program keeps the dtypes that it was exported with; leave --dtype out")
    dtype = getattr(torch, dtype_name)
    workload.model.to(dtype)
    workload.args, workload.kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (workload.args, workload.kwargs)
    )


def set_inputs(workload: Workload, specs: Sequence[InputSpec]) -> None:
    """Specs without a name stand for the tensor inputs in order. Each replaces the source's own example."""
    old = by_name(workload)
    tensors = [name for name, example in old.items() if torch.is_tensor(example)]
    named = {spec.name for spec in specs}
    vacant = [name for name in _positional_names(workload, len(old) + len(specs)) if name not in old]
    free = (name for name in (*tensors, *vacant) if name not in named)
    new: dict[str, torch.Tensor] = {}
    for spec in specs:
        name = spec.name or next(free, None)
        if name is None:
            raise InputError(f"--input is given {len(specs)} times, but the model has no more inputs to fill")
        if name in new:
            raise InputError(f"--input gives {name} twice")
        _check_name(workload, name, old)
        new[name] = _random(spec.shape, spec.dtype, old.get(name), workload.model)
    # A mask has to keep the shape of the ids that it goes with.
    reshaped = {old[name].shape: new[name].shape for name in reversed(new) if name in tensors}
    for name in tensors:
        if name not in new and old[name].shape in reshaped:
            new[name] = _random(reshaped[old[name].shape], None, old[name], workload.model)
    merged, by_position = old | new, []
    for name in _positional_names(workload, len(merged)):
        if name not in merged or name in workload.kwargs or (name in named and name not in old):
            break
        by_position.append(merged.pop(name))
    workload.args, workload.kwargs = tuple(by_position), merged


def read_calibration_file(path: Path) -> list[Any]:
    try:
        given = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{shown(path)} is not a list of tensors, or of tuples or dicts of them, that torch.save wrote"
        ) from error
    return read_calibration(given)


def set_dynamic(workload: Workload, axes: Sequence[DynamicAxis]) -> None:
    if isinstance(workload.model, ExportedProgram):
        raise InputError(
            "An exported program keeps the dynamic axes that it was exported with; leave --dynamic out"
        )
    examples = by_name(workload)
    marked: dict[torch.Tensor, dict[int, Any]] = {}
    for name, axis in axes:
        if name is not None and name not in examples:
            raise InputError(f"--dynamic names {name!r}, but the inputs are {', '.join(examples)}")
        leaves = pytree.tree_leaves(examples if name is None else examples[name])
        fitting = [leaf for leaf in leaves if torch.is_tensor(leaf) and -leaf.ndim <= axis < leaf.ndim]
        if not fitting:
            raise InputError(f"--dynamic names axis {axis}, which {name or 'every input'} lacks")
        for tensor in fitting:
            marked.setdefault(tensor, {})[axis % tensor.ndim] = Dim.DYNAMIC
    workload.dynamic_shapes = shapes_for(workload, marked)


def shapes_for(workload: Workload, marked: dict[torch.Tensor, dict[int, Any]]) -> Any:
    """The dynamic_shapes that give each marked example its dims."""
    shapes = ShapesCollection()
    for tensor, dims in marked.items():
        shapes[tensor] = dims
    return shapes.dynamic_shapes(workload.model, workload.args, workload.kwargs) if marked else None


@contextmanager
def named_on_failure(workload: Workload) -> Iterator[None]:
    """The command may have chosen the examples, so where they do not fit it says what they were."""
    try:
        yield
    except InputError as error:
        given = [
            f"{name}={'x'.join(map(str, example.shape))}" if torch.is_tensor(example) else name
            for name, example in by_name(workload).items()
        ]
        raise InputError(
            f"{str(error).rstrip('.')}. The examples were: {', '.join(given) or 'none'}. "
            f"--input changes or adds one{_advice(workload)}."
        ) from error


def _advice(workload: Workload) -> str:
    given = by_name(workload)
    flags = [f"--input {name}={form}" for name, form in workload.usual_inputs.items() if name not in given]
    return f", as in {' '.join(flags)}" if flags else ""


def check_complete(workload: Workload) -> None:
    if workload.usual_inputs and not workload.args and not workload.kwargs:
        raise InputError(f"This kind of model has no default inputs. Give their shapes{_advice(workload)}.")
    try:
        _signature(workload).bind(*workload.args, **workload.kwargs)
    except TypeError as error:
        raise InputError(
            f"The example inputs do not fit the model: {error}. Give shapes, as in --input 1x3x224x224."
        ) from None


def _signature(workload: Workload) -> inspect.Signature:
    model = workload.model
    return program_signature(model) if isinstance(model, ExportedProgram) else signature_of(model.forward)


def _positional_names(workload: Workload, count: int) -> list[str]:
    """The names of the first ``count`` places at most. Those of ``*args`` are args0, args1 and so on."""
    names = []
    for name, parameter in _signature(workload).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{name}{index}" for index in range(count)]
        elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            names.append(name)
    return names[:count]


def by_name(workload: Workload) -> dict[str, Any]:
    names = _positional_names(workload, len(workload.args))
    if len(names) < len(workload.args):
        check_complete(workload)
    return dict(zip(names, workload.args)) | workload.kwargs


def _check_name(workload: Workload, name: str, examples: dict[str, Any]) -> None:
    parameters = _signature(workload).parameters
    known = [*examples, *(key for key, each in parameters.items() if each.kind is not each.VAR_KEYWORD)]
    takes_any = any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values())
    # Hugging Face models take any keyword and ignore it, so a near miss counts as a slip even then.
    if name not in known and (not takes_any or (did_you_mean(name, known) and not name[-1].isdigit())):
        raise InputError(f"--input names {name!r}, which the model does not take.{did_you_mean(name, known)}")


def _random(shape: Sequence[int], dtype_name: str | None, example: Any, model: Any) -> torch.Tensor:
    """Like the example, or else the weights. Integers stay within the example's range, or else 0 to 1."""
    weights = (weight for weight in model.parameters() if weight.is_floating_point())
    like = example if torch.is_tensor(example) else next(weights, torch.empty(0))
    dtype = getattr(torch, dtype_name) if dtype_name else like.dtype
    has_range = like is example and like.dtype == dtype and like.numel()
    try:
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(shape, dtype=dtype, device=like.device)
        low, high = (int(like.min()), int(like.max())) if has_range else (0, 1)
        return torch.randint(low, high + 1, tuple(shape), dtype=dtype, device=like.device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"An input of the shape {list(shape)} cannot be made: {first_line(error)}") from None
