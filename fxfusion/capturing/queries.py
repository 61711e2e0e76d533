"""Questions about a value's shape and type: answered at once where they can be, recorded where they cannot."""

from __future__ import annotations

import math
import operator
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfusion.capturing import spellings
from fxfusion.capturing.binding import NUMBERS, kind_of
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.value import NotKnown, Value
from fxfusion.shapes.symbols import example_value
from fxfusion.support.torch_internals import OpOverload

if TYPE_CHECKING:
    from fxfusion.capturing.recorder import Recorder

aten = torch.ops.aten
NO_SHORTCUT = object()
METHODS = {
    "size": "int", "dim": "int", "ndimension": "int", "numel": "int", "nelement": "int", "element_size": "int",
    "is_floating_point": "bool", "is_complex": "bool", "is_contiguous": "bool", "stride": "any", "tolist": "any",
}  # fmt: skip
_ATTRIBUTES = {
    "shape": "ints", "dtype": "dtype", "device": "device", "ndim": "int", "layout": "layout", "itemsize": "int",
    **{f"is_{what}": "bool" for what in ("cpu", "cuda", "meta", "nested", "sparse", "quantized", "mkldnn")},
}  # fmt: skip
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def _known(recorder: Recorder, value: Value) -> torch.Tensor | None:
    if recorder.role == "replacement":
        if not value.is_tensor and recorder.inside_torch:
            return None
        if value.graph is not recorder.graph and value.node not in recorder.lifted:
            return value.fake()
        return recorder.graph.value(recorder.unwrap(value)).fake()
    meta = recorder.unwrap(value).meta
    known = meta.get("val", meta.get("attribute"))
    return known if isinstance(known, torch.Tensor) else None


def _shape(recorder: Recorder, value: Value, known: torch.Tensor) -> Any:
    if recorder.role != "model" or all(example_value(size) is not None for size in known.shape):
        return known.shape
    node = recorder.unwrap(value)
    return tuple(
        size
        if type(size) is int
        else recorder.add("call_function", aten.sym_size.int, (node, axis), {}, {"kind": "int"})
        for axis, size in enumerate(known.shape)
    )


def attribute(recorder: Recorder, value: Value, name: str) -> Any:
    known = (
        _known(recorder, value) if name in _ATTRIBUTES and kind_of(value.node) in ("tensor", "any") else None
    )
    if known is None:
        return recorder.foreign("call_function", getattr, (value, name), {})
    return _shape(recorder, value, known) if name == "shape" else getattr(known, name)


def method(recorder: Recorder, name: str, value: Value, *args: Any, **kwargs: Any) -> Any:
    if name == "size":
        axis = args[0] if args else kwargs.get("dim")
        return value.shape if axis is None else value.shape[axis]
    if name in ("dim", "ndimension"):
        return value.ndim
    if name == "tolist" and (constant := value.constant) is not None:
        return constant.tolist()
    # A model's strides and contents can differ from call to call.
    fixed = name != "tolist" and (recorder.role == "replacement" or name not in ("stride", "is_contiguous"))
    known = _known(recorder, value) if fixed else None
    if known is None:
        return recorder.foreign("call_method", name, (value, *args), kwargs)
    return math.prod(value.shape) if name in ("numel", "nelement") else getattr(known, name)(*args, **kwargs)


def foreign_kind(target: Any, args: tuple[Any, ...]) -> str:
    """What a call outside the vocabulary gives, as far as that can be told without running it."""
    kinds = [kind_of(arg) for arg in args]
    if isinstance(target, str):
        return METHODS.get(target, "any")
    if target is getattr:
        return _ATTRIBUTES.get(args[1], "any")
    if target is operator.getitem:
        listed = kinds[0] in ("ints", "floats", "tensors")
        return (
            kinds[0]
            if kinds[0] == "tensor" or (listed and isinstance(args[1], slice))
            else kinds[0][:-1]
            if listed
            else "any"
        )
    if target in (len, int, math.floor, math.ceil, math.prod):
        return "int"
    if target is float or getattr(target, "__module__", None) == "math":
        return "float"
    if target in spellings.OPERATORS and "ints" in kinds and target not in _COMPARISONS:
        return "ints"
    if target in spellings.OPERATORS and NUMBERS.issuperset(kinds):
        inexact = "float" in kinds or target in (operator.truediv, operator.pow)
        return "bool" if target in _COMPARISONS else "float" if inexact else "int"
    return "any"


def result_count(node: fx.Node) -> int | None:
    """How many results a node without inferred shapes has, if it is sure to have several."""
    if not isinstance(node.target, OpOverload):
        return None
    declared = len(node.target._schema.returns)
    if declared > 1:
        return declared
    sizes = arguments(node)["split_size"] if op_name(node) == "split" else None
    return len(sizes) if isinstance(sizes, list) else None


def unpack(recorder: Recorder, value: Value, instruction: str, count: Any) -> list[Any]:
    if value.is_tensor:
        return list(aten.unbind.int(value, 0))
    if instruction == "UNPACK_SEQUENCE":
        return [value[index] for index in range(count)]
    if value.op == "chunk" and isinstance(value["chunks"], int):
        return [value[index] for index in range(value["chunks"])]
    if (
        recorder.role == "pattern"
        and kind_of(value.node) == "ints"
        and instruction in ("LIST_EXTEND", "CALL_FUNCTION_EX")
    ):
        return [recorder.add("call_function", tuple, (value.node,), {}, {"kind": "int", "starred": True})]
    raise NotKnown(f"The length of {value.name} is not known here; index it, or unpack it into names")


def shortcut(recorder: Recorder, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of an op that needs no node."""
    if op is aten.slice.Tensor and all(type(arg) is int or arg is None for arg in args[2:]):
        if not args[2] and args[3] in (None, sys.maxsize) and args[4] == 1:
            return recorder.wrap(args[0])
    elif op.overloadpacket is aten.to and recorder.role != "pattern" and not recorder.inside_torch:
        options = {name: item for name, item in kwargs.items() if name not in ("layout", "pin_memory")}
        return recorder.method("to", *recorder.wrap(args), **recorder.wrap(options))
    elif op is aten._assert_scalar.default:
        condition = args[0].meta.get("val") if isinstance(args[0], fx.Node) else args[0]
        is_known = condition is not None and statically_known_true(condition)
        if condition is not None:
            torch._check(condition)
        if is_known or not isinstance(args[0], fx.Node):
            return None  # an op promises it, or it became one of the checks on the module's inputs
    elif op in (aten.item.default, aten._local_scalar_dense.default):
        known = recorder.graph.value(args[0]).constant
        if known is not None:
            return known.item()
    return NO_SHORTCUT
