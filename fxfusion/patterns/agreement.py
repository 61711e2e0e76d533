"""When a literal in a pattern and an argument in the graph mean the same."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from fxfusion.ir.constants import constant_of
from fxfusion.ir.desc import same_size
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.patterns.state import Site, State

AXES = frozenset({"dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "source", "destination"})
_ONE_FOR_ALL_AXES = frozenset({"dim", "stride", "padding", "output_padding", "dilation", "kernel_size"})
OPERANDS = frozenset({"input", "other", "exponent"})
_ON_FLOATS = ops.ACTIVATION | ["var", "std"]


def val_of(subject: Any) -> Any:
    return subject.meta.get("val") if isinstance(subject, fx.Node) else None


def axis_count(node: fx.Node) -> int | None:
    """How many axes the node's axis arguments choose from."""
    sources = node.all_input_nodes
    val = val_of(node) if op_name(node) in ("unsqueeze", "stack") else val_of(sources[0]) if sources else None
    return max(val.ndim, 1) if isinstance(val, torch.Tensor) else None


def scalar_operand(state: State, subject: Any, site: Site) -> Any:
    """The number in a 0-dimensional constant, where that acts as the number would. Otherwise the subject."""
    val, result = val_of(subject), val_of(site.node)
    if (
        isinstance(val, torch.Tensor)
        and val.ndim == 0
        and site.node is not None
        and isinstance(result, torch.Tensor)
    ):
        others = [val_of(source) for source in site.node.all_input_nodes if source is not subject]
        if others and all(getattr(other, "dtype", None) == result.dtype for other in others):
            known = constant_of(state.graph, subject)
            return subject if known is None else known.item()
    return subject


def is_exempt(state: State, site: Site) -> bool:
    """True if the pass's config says not to compare literals here."""
    return not (state.config.match_constants if site.argument in OPERANDS else state.config.match_attrs)


def agree(state: State, expected: Any, found: Any, site: Site) -> bool:
    if isinstance(expected, (tuple, list)):
        if not isinstance(found, (tuple, list)) or len(expected) != len(found):
            return False
        if site.node is not None and site.argument == "dim" and op_name(site.node) in ops.REDUCTION:
            return all(any(agree(state, axis, other, site) for other in found) for axis in expected)
        return all(agree(state, a, b, site) for a, b in zip(expected, found))
    if type(expected) is int and isinstance(found, (tuple, list)) and site.argument in _ONE_FOR_ALL_AXES:
        return bool(found) and all(agree(state, expected, each, site) for each in found)
    if isinstance(expected, fx.Node) or isinstance(found, fx.Node):
        return expected is found
    if isinstance(expected, SYMBOLIC) or isinstance(found, SYMBOLIC):
        return all(isinstance(x, (int, float, *SYMBOLIC)) for x in (expected, found)) and same_size(
            expected, found
        )
    if type(expected) is int and type(found) is int:
        count = axis_count(site.node) if site.node is not None and site.argument in AXES else None
        return expected == found or (count is not None and abs(expected - found) == count)
    if {type(expected), type(found)} <= {int, float}:
        if type(expected) is not type(found) and not _computes_in_floats(site):
            return False
        if expected == 0 or found == 0:
            return expected == found and math.copysign(1, expected) == math.copysign(1, found)
        return math.isclose(expected, found, rel_tol=state.config.rtol) or (
            expected != expected and found != found
        )
    return type(expected) is type(found) and expected == found


def _computes_in_floats(site: Site) -> bool:
    """2 and 2.0 give the same result only where the other operand is floating-point already."""
    if site.node is None:
        return False
    if op_name(site.node) == "div" and site.node.kwargs.get("rounding_mode") is None:
        return True
    if site.argument in ("alpha", "beta"):  # of an op on integers, torch takes only whole numbers
        return True
    if site.argument not in OPERANDS and op_name(site.node) in _ON_FLOATS:
        return True
    tensors = [val for source in site.node.all_input_nodes if isinstance(val := val_of(source), torch.Tensor)]
    return any(tensor.is_floating_point() for tensor in tensors)
