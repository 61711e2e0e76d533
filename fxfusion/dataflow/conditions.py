"""The tests behind ``is_constant``, ``is_input``, ``has_attr``, ``has_dtype`` and ``has_shape``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import fx

from fxfusion.dataflow.composite import Composite, called_module
from fxfusion.ir import effects
from fxfusion.ir.constants import constant_of
from fxfusion.ir.desc import TensorDesc
from fxfusion.ir.ops import arguments, op_name
from fxfusion.patterns.agreement import agree, val_of
from fxfusion.patterns.state import Site, State
from fxfusion.shapes.rules import CONVOLUTIONS

_MISSING = object()


def is_present(state: State, subject: Any) -> bool:
    """A bias of None is an operand that is not there."""
    return subject is not None


def is_constant(state: State, subject: Any) -> bool:
    if not isinstance(subject, fx.Node):
        return isinstance(subject, Number)
    # make_fx copies a tensor that forward itself makes.
    held = subject.all_input_nodes[0] if op_name(subject) == "clone" else subject
    return held.op == "get_attr" and constant_of(state.graph, subject) is not None


def is_input(name: str | None, state: State, subject: Any) -> bool:
    if not isinstance(subject, fx.Node) or subject.op != "placeholder" or "stands_in" in subject.meta:
        return False
    return name in (None, subject.target)


def has_attrs(attrs: Mapping[str, Any], state: State, subject: Any) -> bool:
    if not isinstance(subject, fx.Node) or not effects.is_call(subject):
        return False
    return all(
        _agrees(state, wanted, _attribute(subject, name), Site(subject, name))
        for name, wanted in attrs.items()
    )


def _attribute(node: fx.Node, name: str) -> Any:
    if (module := called_module(node)) is not None:
        return (module.attrs if isinstance(module, Composite) else vars(module)).get(name, _MISSING)
    found = arguments(node)
    if name == "pointwise":
        return torch.Tag.pointwise in getattr(node.target, "tags", ())
    if name == "kernel_size" and op_name(node) in CONVOLUTIONS:
        weight = found["weight"].meta.get("val", found["weight"].meta.get("attribute"))
        return list(weight.shape[2:]) if isinstance(weight, torch.Tensor) else _MISSING
    return found.get(name, _MISSING)


def _agrees(state: State, wanted: Any, found: Any, site: Site) -> bool:
    if isinstance(found, (tuple, list)) and isinstance(wanted, int):
        return bool(found) and agree(state, [wanted] * len(found), found, site)
    if {type(wanted), type(found)} == {int, float}:
        wanted, found = float(wanted), float(found)
    return agree(state, wanted, found, site)


def _desc(state: State, subject: Any) -> TensorDesc | None:
    val, inference = val_of(subject), state.graph.inference
    return (
        TensorDesc.of(val, inference.symbols.names if inference else None) if torch.is_tensor(val) else None
    )


def has_dtype(dtype: torch.dtype, state: State, subject: Any) -> bool:
    return getattr(val_of(subject), "dtype", None) == dtype


def has_shape(shape: Sequence[int | str | None], state: State, subject: Any) -> bool:
    desc = _desc(state, subject)
    if desc is None or desc.ndim != len(shape):
        return False
    return all(wanted in (None, size) for wanted, size in zip(shape, desc.shape))
