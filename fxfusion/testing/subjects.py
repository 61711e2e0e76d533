"""The functions that a pass says it rewrites: its patterns, or calls to the ops that it decomposes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfusion.ir import ops
from fxfusion.patterns.traced import TracedPattern
from fxfusion.patterns.tree import Op
from fxfusion.support.torch_internals import OpOverload
from fxfusion.testing.operands import KINDS, SIZE, Operand, Slot

_SCHEMA_KINDS = {
    "Tensor": ("tensor",), "List[Tensor]": ("tensors",), "number": ("float", "int"), "float": ("float",),
    "int": ("int",), "SymInt": ("int",), "bool": ("bool",), "str": ("str",), "List[int]": ("ints",),
    "ScalarType": ("dtype",),
}  # fmt: skip
_GROUPS = (1, 2, SIZE)
_USUAL = {
    "stride": [1],
    "padding": [0],
    "output_padding": [0],
    "dilation": [1],
    "eps": 1e-5,
    "shape": [-1, SIZE],
    "dims": [1, 0],
}


@dataclass
class Subject:
    name: str
    function: Callable[..., Any]  # takes keywords
    slots: dict[str, Slot]
    listing: str = ""  # its calls, where its name does not say what they are
    written: Sequence[str] = ()  # the operands that it writes and does not return


def subject_of_pattern(pattern: TracedPattern) -> Subject:
    starts = {
        part: start
        for output in pattern.outputs
        for call in output.walk()
        if isinstance(call, Op)
        for argument, part in call.expected.items()
        if (start := start_for(call.name, argument))
    }
    slots = {
        name: slot_for_parameter(part, starts.get(part, ())) for name, part in pattern.parameters.items()
    }
    assert pattern.function is not None
    written = [name for name, part in pattern.parameters.items() if part in pattern.written]
    return Subject(pattern.name, pattern.function, slots, written=written)


def slot_for_parameter(part: Any, start: tuple[Any, ...]) -> Slot:
    kinds = sorted((part.kinds or {"tensor", "float"}) & KINDS, key=lambda k: (k != "tensor", k == "none", k))
    return Slot(tuple(kinds or ["none"]), start if _fits(start, kinds) else (), part.constant)


def slot_for_argument(overload: OpOverload, parameter: ops.Parameter) -> Slot | None:
    """None for an argument of a kind that cannot be made up."""
    if parameter.written or not (kinds := _SCHEMA_KINDS.get(parameter.kind, ())):
        return None
    start = start_for(ops.target_name(overload), "input" if parameter.name == "self" else parameter.name)
    if not _fits(start, kinds):
        start = (parameter.default,) if parameter.has_default and kinds != ("tensor",) else ()
    return Slot(kinds + ("none",) * parameter.optional, start)


def _fits(start: tuple[Any, ...], kinds: Sequence[str]) -> bool:
    names = {Operand: "tensor", list: "ints", int: "int", float: "float", bool: "bool"}
    return bool(start) and names[type(start[0])] in kinds


def subjects_of_op(kind: ops.OpType) -> Iterator[Subject]:
    for overload in ops.overloads_named(kind.spelling):
        slots = [(each, slot_for_argument(overload, each)) for each in ops.parameters(overload)]
        if all(slot or (each.has_default and not each.written) for each, slot in slots):
            named = {each.name: slot for each, slot in slots if slot}
            yield Subject(str(overload), functools.partial(_call, overload), named)


def _call(overload: OpOverload, /, **arguments: Any) -> Any:
    declared = ops.parameters(overload)
    args = [arguments.get(p.name, p.default) for p in declared if not p.keyword_only]
    return overload(
        *args, **{p.name: arguments[p.name] for p in declared if p.keyword_only and p.name in arguments}
    )


def start_for(op: str, argument: str) -> tuple[Any, ...]:
    """What usually fits an argument of an op. Chance alone would rarely get all of a layer's arguments right."""
    rank = int(op[-2]) + 2 if op[-2:] in ("1d", "2d", "3d") else None
    is_layer = op.startswith("conv") or op == "linear" or op.endswith("_norm")
    if argument == "input" and rank:
        return (Operand((SIZE,) * rank),)
    if argument == "groups":
        return _GROUPS
    if argument == "weight" and is_layer and rank:
        return tuple(Operand((SIZE, SIZE // groups, *[3] * (rank - 2))) for groups in _GROUPS)
    if argument == "weight" and is_layer:
        return (Operand((SIZE, SIZE) if op == "linear" else (SIZE,)),)
    if argument in ("bias", "running_mean", "running_var") and is_layer:
        return (Operand((SIZE,), values="positive" if argument == "running_var" else "normal"),)
    if argument == "condition" or (op, argument) == ("masked_fill", "mask"):
        return (Operand((SIZE, SIZE), torch.bool),)
    if argument == "padding" and is_layer:
        return ([1],)  # the image keeps its size, so that a residual fits
    usual = _USUAL | {"normalized_shape": [SIZE], "kernel_size": [2], "training": False, "train": False}
    return (usual[argument],) if argument in usual else ()
