"""Binds the arguments of a Python call to an op's schema, without needing shapes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from numbers import Integral, Real
from typing import Any

import torch
from torch import fx

from fxfusion.ir.ops import Parameter, parameters
from fxfusion.support.torch_internals import OpOverload, takes_numbers_as_tensors

Call = tuple[OpOverload, tuple[Any, ...], dict[str, Any]]

_KINDS: tuple[tuple[Any, str], ...] = (
    (torch.Tensor, "tensor"),
    ((bool, torch.SymBool), "bool"),
    ((Integral, torch.SymInt), "int"),
    ((Real, torch.SymFloat), "float"),
    (complex, "complex"),
    (str, "str"),
    (torch.dtype, "dtype"),
    (torch.device, "device"),
    (torch.layout, "layout"),
    (torch.memory_format, "memory_format"),
    (type(None), "none"),
)
_USUAL_KINDS = {int: "int", torch.SymInt: "int", float: "float", bool: "bool", type(None): "none"}
NUMBERS = frozenset({"bool", "int", "float", "complex"})
_ACCEPTED = {
    "Tensor": {"tensor"},
    "int": {"int"},
    "float": {"int", "float"},
    "bool": {"bool"},
    "number": NUMBERS,
    "str": {"str"},
    "ScalarType": {"dtype"},
    "Device": {"device", "str"},
    "Layout": {"layout"},
    "MemoryFormat": {"memory_format"},
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_UNFIT: Any = object()


def kind_of(item: Any) -> str:
    """``tensor``, ``int``, ``ints``, ``dtype`` and so on, or ``any`` for a node that could hold anything."""
    if isinstance(item, fx.Node):
        val = item.meta.get("val")
        if isinstance(val, torch.Tensor):
            return "tensor"
        return item.meta.get("kind", "any") if val is None else kind_of(val)
    if isinstance(item, (tuple, list)):
        return f"{kind_of(item[0])}s" if item else "ints"
    if kind := _USUAL_KINDS.get(type(item)):
        return kind
    return next((kind for types, kind in _KINDS if isinstance(item, types)), "object")


@cache
def result_kind(op: OpOverload) -> str:
    results = [str(result.real_type) for result in op._schema.returns]
    if len(results) != 1:
        return "tensors"
    return {"Tensor": "tensor", "List[Tensor]": "tensors", "int": "int", "bool": "bool"}.get(
        results[0], "float"
    )


def _fit(item: Any, kind: str, length: int | None = None) -> Any:
    if kind.startswith("Optional["):
        return None if item is None else _fit(item, kind[len("Optional[") : -1])
    actual = kind_of(item)
    if kind.startswith("List["):
        element = kind[len("List[") : -1]
        if isinstance(item, (tuple, list)):
            items = [each if _is_starred(each) else _fit(each, element) for each in item]
            if any(each is _UNFIT for each in items):
                return _UNFIT
            return items * length if length and len(items) == 1 else items
        if actual == "any" or actual.removesuffix("s") in _ACCEPTED.get(element, {"tensor"}) - {actual}:
            return item
        single = _fit(item, element) if length else _UNFIT
        return single if single is _UNFIT else [single] * (length or 0)
    if kind in _ACCEPTED and actual != "any" and actual not in _ACCEPTED[kind]:
        return _UNFIT
    if isinstance(item, Real) and actual != "bool":
        return float(item) if actual == "float" or kind == "float" else int(item)  # type: ignore[call-overload]
    return torch.device(item) if kind == "Device" and isinstance(item, str) else item


def _is_starred(item: Any) -> bool:
    return isinstance(item, fx.Node) and "starred" in item.meta


def _fit_parameter(op: OpOverload, parameter: Parameter, item: Any) -> Any:
    if item is None:
        return None if parameter.optional else _UNFIT
    if parameter.kind == "Tensor" and isinstance(item, fx.Node) and kind_of(item) == "tensor":
        return item
    operand = parameter.kind == "Tensor" and kind_of(item) in NUMBERS and not parameter.written
    if operand and op.namespace == "aten" and takes_numbers_as_tensors(op.overloadpacket.__name__):
        return _fit(item, "number")
    return _fit(item, parameter.kind, parameter.length)


@cache
def _outline(op: OpOverload) -> tuple[tuple[Parameter, ...], list[str], bool]:
    """The parameters, the names of the positional ones, and whether sizes may be spread, as in x.view(2, 3)."""
    positional = [parameter for parameter in parameters(op) if not parameter.keyword_only]
    rest = [parameter for parameter in positional if parameter.name != "self"]
    spreads_sizes = len(rest) == 1 and rest[0].kind == "List[int]" and rest[0] is positional[-1]
    return parameters(op), [parameter.name for parameter in positional], spreads_sizes


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], checked: bool = True) -> Call | None:
    """The call with every positional argument filled in, or None if the arguments do not fit this overload."""
    declared, positional, spreads_sizes = _outline(op)
    if checked and spreads_sizes:
        start = len(positional) - 1
        if len(args) > start and (kind_of(args[start]) == "int" or len(args) > start + 1):
            args = (*args[:start], list(args[start:]))
    if len(args) > len(positional):
        return None
    given = dict(zip(positional, args))
    for keyword, item in kwargs.items():
        names = {parameter.name for parameter in declared}
        name = keyword if keyword in names else "self" if keyword == "input" else _NUMPY_NAMES.get(keyword)
        if name is None or name not in names or name in given:
            return None
        given[name] = item
    bound_args, bound_kwargs = [], {}
    for parameter in declared:
        if parameter.name in given:
            item = _fit_parameter(op, parameter, given[parameter.name])
            if item is _UNFIT:
                if checked:
                    return None
                item = given[parameter.name]
        elif not parameter.has_default:
            return None
        elif parameter.keyword_only:
            continue
        else:
            item = parameter.default
        if parameter.keyword_only:
            bound_kwargs[parameter.name] = item
        else:
            bound_args.append(item)
    return op, tuple(bound_args), bound_kwargs


def resolve(candidates: Iterable[OpOverload], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """The first overload that takes these arguments."""
    return next(filter(None, (bind(op, args, kwargs) for op in candidates)), None)
