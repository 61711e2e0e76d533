"""Example inputs: binding them to a signature, and making the placeholders that stand for them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from fxfusion.capturing.interface import Argument
from fxfusion.capturing.recorder import Recorder
from fxfusion.errors import InputError, did_you_mean
from fxfusion.ir.desc import TensorDesc, channels_last_order, parse_size
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.shapes.inference import ShapeInference
from fxfusion.shapes.symbols import evaluate
from fxfusion.support.torch_internals import FakeTensor, pytree

UNKNOWN = object()  # stands for an input when there are no examples


@dataclass
class Leaf:
    """One tensor or literal among the example inputs."""

    label: str
    example: Any
    dims: Any = None  # what dynamic_shapes says about it
    val: Any = None
    is_input: bool = False  # False for a literal, which is built into the graph
    layout_matters: bool = False  # True once export may have dropped a .contiguous() on it
    layout_is_read: bool = False  # the model's Python has branched on strides


def as_arguments(example_inputs: Any) -> tuple[Any, ...]:
    if isinstance(example_inputs, (torch.Tensor, TensorDesc)):
        return (example_inputs,)
    if isinstance(example_inputs, (tuple, list)):
        return tuple(example_inputs)
    if example_inputs is None:
        return ()
    hint = "; pass keyword inputs as example_kwargs" if isinstance(example_inputs, Mapping) else ""
    raise InputError(
        f"example_inputs must be a tensor or a tuple of arguments, not {type(example_inputs).__name__}{hint}"
    )


def bind_examples(signature: inspect.Signature, args: Any, kwargs: Any) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"The example inputs do not fit forward({names}): {error}") from None


def flatten_examples(
    signature: inspect.Signature, given: Mapping[str, Any], dynamic_shapes: Any = None
) -> tuple[list[Argument], list[Leaf]]:
    if isinstance(dynamic_shapes, Mapping):
        for name in dynamic_shapes:
            if name not in given:
                raise InputError(
                    f"dynamic_shapes names {name!r}, which is not an input.{did_you_mean(str(name), given)}"
                )
    elif dynamic_shapes is not None:
        if not isinstance(dynamic_shapes, (tuple, list)) or len(dynamic_shapes) > len(given):
            raise InputError(
                "dynamic_shapes must be a dict by argument name, or a tuple with an item for each input"
            )
        dynamic_shapes = dict(zip(given, dynamic_shapes))
    arguments, found = [], []
    for name, parameter in signature.parameters.items():
        if name not in given:
            arguments.append(Argument(name, parameter.kind.name, parameter.default, None))
            continue
        paths, spec = pytree.tree_flatten_with_path(given[name])
        arguments.append(Argument(name, parameter.kind.name, parameter.default, spec))
        for path, example in paths:
            dims = (dynamic_shapes or {}).get(name)
            for key in path:
                dims = None if dims is None else key.get(dims)
            found.append(Leaf(name + pytree.keystr(path), example, dims))
    return arguments, found


def nest(arguments: list[Argument], flat: list[Any]) -> dict[str, Any]:
    """The inverse of flatten_examples."""
    remaining = iter(flat)
    return {
        argument.name: pytree.tree_unflatten(
            [next(remaining) for _ in range(argument.spec.num_leaves)], argument.spec
        )
        for argument in arguments
        if argument.spec is not None
    }


def inference_for(found: list[Leaf]) -> ShapeInference:
    """Symbolic fake examples, such as torch.compile has, bring their own fake mode."""
    for leaf in found:
        if isinstance(leaf.example, FakeTensor) and leaf.example.fake_mode.shape_env is not None:
            return ShapeInference(leaf.example.fake_mode)
    return ShapeInference()


def identifier(label: str) -> str:
    return re.sub(r"\W+", "_", label).strip("_") or "input"


def fake_like(inference: ShapeInference, example: torch.Tensor, shape: list[Any]) -> torch.Tensor | None:
    if all(type(size) is int for size in shape) and tuple(shape) == example.shape:
        return inference.fake(example)
    order = sorted(range(example.ndim), key=lambda axis: -example.stride()[axis])
    return inference.dense(
        shape, range(example.ndim) if example.is_contiguous() else order, example.dtype, example.device
    )


def infer_leaf(inference: ShapeInference, leaf: Leaf) -> Any:
    """The fake tensor or symbolic size for an example, given what dynamic_shapes says about it."""
    example = leaf.example
    if isinstance(example, TensorDesc):
        order = (
            range(example.ndim)
            if example.memory_format == torch.contiguous_format
            else channels_last_order(example.ndim)
        )
        return inference.dense(
            [_named_size(inference, size) for size in example.shape], order, example.dtype, example.device
        )
    if type(example) is int:
        return _declared_size(inference, leaf.dims, example, identifier(leaf.label))
    if not isinstance(example, torch.Tensor) or leaf.dims is None:
        return inference.fake(example)
    dims = leaf.dims if isinstance(leaf.dims, Mapping) else dict(enumerate(leaf.dims))
    shape: list[Any] = list(example.shape)
    for axis, dim in dims.items():
        if not isinstance(axis, int) or not -example.ndim <= axis < example.ndim:
            raise InputError(
                f"dynamic_shapes names axis {axis!r} of {leaf.label}, which has {example.ndim} axes"
            )
        shape[axis] = _declared_size(
            inference, dim, shape[axis], f"{identifier(leaf.label)}_{axis % example.ndim}"
        )
    return fake_like(inference, example, shape)


def _named_size(inference: ShapeInference, size: int | str) -> Any:
    if isinstance(size, int):
        return size
    expression = parse_size(size)
    symbols = inference.symbols
    # Each name gets its own large example, so that no two are taken for equal and every window fits.
    sizes = {
        s: symbols.declare(s.name, 64 * (5 + len(symbols.sizes)))
        for s in sorted(expression.free_symbols, key=str)
    }
    return evaluate(expression, sizes)


def _declared_size(inference: ShapeInference, dim: Any, example: int, fallback_name: str) -> Any:
    if dim is None or isinstance(dim, int) or getattr(getattr(dim, "type", None), "name", None) == "STATIC":
        return example
    if hasattr(dim, "root"):
        offset = dim.fn(0)
        return dim.fn(
            _declared_size(inference, dim.root, (example - offset) // (dim.fn(1) - offset), fallback_name)
        )
    if not hasattr(dim, "min"):
        raise InputError(f"dynamic_shapes holds {dim!r} where a torch.export.Dim is expected")
    low, high = 1 if dim.min is None else dim.min, dim.max if isinstance(dim.max, int) else None
    example = max(low, 1, min(example, high or example))  # a misfit is reported by the input check
    return inference.symbols.declare(getattr(dim, "__name__", fallback_name), example, low, high)


def add_placeholders(recorder: Recorder, found: list[Leaf]) -> list[Any]:
    """What the graph sees for each leaf: a value, a symbolic size or the literal itself."""
    seen = []
    for leaf in found:
        is_tensor = isinstance(leaf.example, (torch.Tensor, TensorDesc))
        leaf.is_input = is_tensor or leaf.example is UNKNOWN or isinstance(leaf.val, SYMBOLIC)
        if not leaf.is_input:
            seen.append(leaf.example)
            continue
        value = recorder.placeholder(identifier(leaf.label), leaf.val, "tensor" if is_tensor else "any")
        seen.append(leaf.val if isinstance(leaf.val, SYMBOLIC) else value)
    return seen


_TYPED: WeakKeyDictionary[fx.GraphModule, tuple[list[str], Any, Any]] = WeakKeyDictionary()


def note_typed(module: fx.GraphModule, args: Any, kwargs: Any) -> None:
    _TYPED[module] = [node.name for node in module.graph.find_nodes(op="placeholder")], args, kwargs


def inputs_of_typed(model: Any) -> tuple[Any, Any] | None:
    """What ``infer_graph`` was last given for this graph, unless the graph has other inputs by now."""
    if not isinstance(model, fx.GraphModule) or model not in _TYPED:
        return None
    names, args, kwargs = _TYPED[model]
    return (
        (args, kwargs) if names == [node.name for node in model.graph.find_nodes(op="placeholder")] else None
    )
