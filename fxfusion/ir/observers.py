"""Whether a later op could turn a lost NaN, the other sign of a zero, or a rounding error into another number.

A rewrite may give 0.0 for -0.0, round otherwise, or miss a NaN that comes of an overflow, as long as the difference
stays of that kind all the way to the caller. One walk answers a question for every value, until a pass has
changed the graph.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import fx

from fxfusion.ir import aliasing, effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.traits import ops
from fxfusion.ir.value import Value

# The results of these are those of their bodies, which run once.
_PLAIN_REGIONS = ("cond", "choose", "checkpointed", "wrap_with_autocast", "wrap_with_set_grad_enabled")
_JUMPS = ("floor", "ceil", "round", "trunc", "threshold", "atan2")  # of the ops that keep a NaN


class _Reading(enum.Enum):
    """What a call does with a difference in one operand."""

    IGNORES = enum.auto()
    HANDS_ON = enum.auto()
    OBSERVES = enum.auto()


_Rule = Callable[[fx.Node, fx.Node], _Reading]


def nan_is_observed(value: Value) -> bool:
    """False only if a NaN in the value makes a NaN of every result that depends on it."""
    return _is_observed(value.graph, value.node, _reading_of_nan)


def zero_sign_is_observed(value: Value) -> bool:
    """False only if -0.0 for 0.0 in the value can change nothing but the sign of other zeros."""
    return _is_observed(value.graph, value.node, _reading_of_zero_sign)


def rounding_is_observed(value: Value) -> bool:
    """False only if every result is a continuous function of the value, so that no tie in it decides anything."""
    return _is_observed(value.graph, value.node, _reading_of_rounding)


def _reading_of_rounding(call: fx.Node, operand: fx.Node) -> _Reading:
    name = op_name(call)
    if name == "fused":
        inner = (_reading_of_rounding(each, operand) for each in call.meta["attribute"].calls(None))
        return _Reading.OBSERVES if _Reading.OBSERVES in inner else _Reading.HANDS_ON
    if name in _JUMPS or (name == "div" and arguments(call)["rounding_mode"]):
        return _Reading.OBSERVES
    if name == "getitem" and "::" in op_name(operand):  # a custom op answers for all its results
        return _Reading.HANDS_ON
    return _reading_of_nan(call, operand)


def _reading_of_nan(call: fx.Node, operand: fx.Node) -> _Reading:
    name = op_name(call)
    if name not in ops.KEEPS_NAN or _gives_integers(call):
        return _Reading.OBSERVES
    counts = name in ("norm", "linalg_vector_norm") and _number(call, "p", "ord") == 0
    return _Reading.OBSERVES if counts else _Reading.HANDS_ON


def _reading_of_zero_sign(call: fx.Node, operand: fx.Node) -> _Reading:
    name, val = op_name(call), operand.meta.get("val")
    if torch.is_tensor(val) and val.is_complex():  # the sign picks the side of a branch cut
        return _Reading.HANDS_ON if name in ops.REARRANGE else _Reading.OBSERVES
    if name in ops.IGNORES_ZERO_SIGN or (name in ("add", "sub") and _adds_a_number(call)):
        return _Reading.IGNORES
    if name in ("clamp", "clamp_min") and (_number(call, "min") or 0) > 0:
        return _Reading.IGNORES
    if name == "div":
        harmless = arguments(call)["other"] is not operand
    elif name == "pow":
        harmless = (exponent := _number(call, "exponent")) is not None and exponent >= 0
    else:
        harmless = name in ops.CONTINUOUS_AT_ZERO
    return _Reading.HANDS_ON if harmless else _Reading.OBSERVES


def _number(call: fx.Node, *names: str) -> float | None:
    given = arguments(call)
    return next((given[name] for name in names if type(given.get(name)) in (int, float)), None)


def _adds_a_number(call: fx.Node) -> bool:
    return bool(_number(call, "input", "other") and _number(call, "alpha"))


def _gives_integers(call: fx.Node) -> bool:
    """Such as a cast, or the indices of a maximum."""
    val = call.meta.get("val")
    if val is None:
        return op_name(call) in ("to", "copy", "getitem")
    return torch.is_tensor(val) and not (val.is_floating_point() or val.is_complex())


def _is_observed(graph: Graph, node: fx.Node, rule: _Rule) -> bool:
    # A rewrite that keeps the values keeps the answers true for the nodes that stay.
    if node not in graph.findings.get((graph, rule), ()):
        observed = _observed_nodes(graph, rule)
        graph.findings[graph, rule] = {each: each in observed for each in graph.fx.nodes}
    return graph.findings[graph, rule][node]


def _observed_nodes(graph: Graph, rule: _Rule) -> set[fx.Node]:
    pending = list(graph.output.all_input_nodes) if _results_are_observed(graph, rule) else []
    handed_on: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for call in graph.calls(None):
        for operand in () if op_name(call) in ops.READS_NO_ELEMENT else call.all_input_nodes:
            reading = rule(call, operand)
            if reading is _Reading.OBSERVES:
                pending.append(operand)
            elif reading is _Reading.HANDS_ON:
                handed_on[call].append(operand)
    # What is written into a buffer reaches all who read the buffer.
    writers: dict[Hashable, list[fx.Node]] = defaultdict(list)
    buffers: dict[fx.Node, set[Hashable]] = {}
    for node in graph.fx.nodes if graph.barriers else ():
        sources = effects.aliased_operands(node)
        buffers[node] = set().union(*map(buffers.__getitem__, sources)) or {aliasing.buffer_of(node)}
        for buffer in set().union(*map(buffers.__getitem__, effects.written_operands(node))):
            writers[buffer].append(node)
    observed: set[fx.Node] = set()
    while pending:
        if (node := pending.pop()) not in observed:
            observed.add(node)
            pending += handed_on.get(node, ())
            pending += [writer for buffer in buffers.get(node, ()) for writer in writers.pop(buffer, ())]
    return observed


def _results_are_observed(graph: Graph, rule: _Rule) -> bool:
    if (parent := graph.parent) is None:
        return False
    holders = [node for node in parent.calls("get_attr") if node.meta["attribute"] is graph]
    return not holders or any(
        getattr(call.target, "__name__", None) not in _PLAIN_REGIONS or _is_observed(parent, call, rule)
        for holder in holders
        for call in holder.users
    )
