"""The op vocabulary: one name and one set of argument names for every spelling of an op."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import fx

from fxfusion.ir.literals import exact_key
from fxfusion.support.torch_internals import (
    OpOverload,
    OpOverloadPacket,
    is_dispatcher_op,
)

aten = torch.ops.aten
Arguments = dict[str, Any]


SYNONYMS = {
    "mm": "matmul", "bmm": "matmul", "linalg_matmul": "matmul", "rsub": "sub", "subtract": "sub",
    "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg", "absolute": "abs",
    "square": "pow", "relu6": "hardtanh", "clip": "clamp", "concat": "cat", "concatenate": "cat",
    "view": "reshape", "_unsafe_view": "reshape", "split_with_sizes": "split", "swapaxes": "transpose",
    "swapdims": "transpose", "moveaxis": "movedim", "_softmax": "softmax", "special_softmax": "softmax",
    "_log_softmax": "log_softmax", "special_erf": "erf", "special_expit": "sigmoid", "_to_copy": "to",
    "type_as": "to", "__and__": "bitwise_and", "__or__": "bitwise_or", "__xor__": "bitwise_xor",
    "greater": "gt", "less": "lt", "greater_equal": "ge", "less_equal": "le", "not_equal": "ne",
}  # fmt: skip
_OVERLOAD_NAMES = {aten.max.other: "maximum", aten.min.other: "minimum", aten.view.dtype: "view_as_dtype"}
_RENAMED = {
    "mm": {"mat2": "other"},
    "bmm": {"mat2": "other"},
    "rsub": {"input": "other", "other": "input"},
    "view": {"size": "shape"},
    "_unsafe_view": {"size": "shape"},
    "split_with_sizes": {"split_sizes": "split_size"},
    "swapaxes": {"axis0": "dim0", "axis1": "dim1"},
}
# What a synonym fixes, and what an overload that lacks the argument means.
_FIXED: dict[str, Arguments] = {"square": {"exponent": 2}, "relu6": {"min_val": 0, "max_val": 6}}
REDUCTIONS = "sum mean var std var_mean std_mean amax amin logsumexp"
_IMPLIED: dict[str, Arguments] = {
    "div": {"rounding_mode": None},
    "arange": {"start": 0, "step": 1},
    "to": {"dtype": None, "device": None, "copy": False, "memory_format": None},
    **{name: {"dim": None, "keepdim": False} for name in REDUCTIONS.split()},
}
# Schemas give enum defaults as numbers.
# Built-in patterns name these, which exist only once torchao is imported.
_NOT_ALWAYS_LOADED = {
    *(f"quantized_decomposed::dequantize_per_{each}" for each in ("tensor", "channel", "channel_group")),
    "quantized_decomposed::quantize_per_tensor", "torchao::quantize_affine", "torchao::choose_qparams_affine",
}  # fmt: skip
_ENUM_DEFAULTS = {("ScalarType", 4): torch.int64, ("MemoryFormat", 0): torch.contiguous_format}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    optional: bool
    keyword_only: bool
    has_default: bool
    default: Any
    length: int | None
    written: bool
    aliased: bool


@cache
def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    found = []
    for argument in op._schema.arguments:
        kind = str(argument.real_type)
        optional = kind.startswith("Optional[")
        kind = kind[len("Optional[") : -1] if optional else kind
        default = argument.default_value
        if isinstance(default, int):
            default = _ENUM_DEFAULTS.get((kind, default), default)
        alias = argument.alias_info
        found.append(
            Parameter(
                name=argument.name,
                kind=kind,
                optional=optional,
                keyword_only=argument.kwarg_only,
                has_default=argument.has_default_value(),
                default=default,
                length=argument.N,  # type: ignore[attr-defined]
                written=alias is not None and alias.is_write,
                aliased=alias is not None,
            )
        )
    return tuple(found)


@cache
def overloads(packet: OpOverloadPacket) -> tuple[OpOverload, ...]:
    every = [getattr(packet, name) for name in packet.overloads()]
    return tuple(op for op in every if is_dispatcher_op(op)) or tuple(every)


@cache
def pure_variant(op: OpOverload) -> OpOverload | None:
    """The out-of-place twin of an in-place ATen op, if it has one."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not op._schema.is_mutable or not name.endswith("_"):
        return None
    twin = "__" + name[3:] if name.startswith("__i") else name[:-1]
    if not hasattr(aten, twin):
        return None
    wanted = [(p.kind, p.optional, p.keyword_only) for p in parameters(op)]
    for candidate in overloads(getattr(aten, twin)):
        offered = [(p.kind, p.optional, p.keyword_only) for p in parameters(candidate)]
        if offered == wanted and not candidate._schema.is_mutable:
            return candidate
    return None


@cache
def _spelling(op: OpOverload) -> str:
    op = pure_variant(op) or op
    name = op.overloadpacket.__name__
    return _OVERLOAD_NAMES.get(op, name) if op.namespace == "aten" else f"{op.namespace}::{name}"


def updated(whole: torch.Tensor, cause: Any) -> torch.Tensor:
    """A tensor after a write to it. ``ir.versions`` makes the calls."""
    return whole


# By id, as an op's hash is slow. The cache of _spelling keeps each of these ops alive.
_names: dict[int, str] = {}


def target_name(target: Any) -> str:
    if name := _names.get(id(target)):
        return name
    if isinstance(target, OpOverload):
        spelling = _spelling(target)
        return _names.setdefault(id(target), SYNONYMS.get(spelling, spelling))
    if target is operator.getitem or target is updated:
        return target.__name__  # type: ignore[no-any-return]
    module = (getattr(target, "__module__", None) or "").lstrip("_")
    return f"{module}.{getattr(target, '__name__', type(target).__name__)}"


def op_name(node: fx.Node) -> str:
    """ATen ops go by their bare name and other registered ops by ``namespace::name``."""
    if node.op == "call_function":
        return _names.get(id(node.target)) or target_name(node.target)
    if node.op == "call_module" and "fused" in node.meta:
        return "fused"
    return f"Tensor.{node.target}" if node.op == "call_method" else node.op


@cache
def _layout(op: OpOverload) -> tuple[tuple[str, ...], Arguments]:
    """The canonical names of the positional arguments, and the values of all others."""
    spelling = _spelling(op)
    renamed = _RENAMED.get(spelling, {})
    names = ["input" if p.name == "self" else p.name for p in parameters(op) if not p.keyword_only]
    positional = tuple(renamed.get(name, name) for name in names)
    rest = _IMPLIED.get(target_name(op), {}) | _FIXED.get(spelling, {})
    rest |= {p.name: p.default for p in parameters(op) if p.keyword_only}
    return positional, {name: value for name, value in rest.items() if name not in positional}


def arguments(node: fx.Node) -> Arguments:
    """Every argument by its canonical name, with defaults filled in."""
    target = node.target
    if not isinstance(target, OpOverload):
        names = (
            ["input", "index"] if target is operator.getitem else map("arg{}".format, range(len(node.args)))
        )
        return dict(zip(names, node.args)) | dict(node.kwargs)
    positional, rest = _layout(target)
    bound: Arguments = dict(zip(positional, node.args))
    if rest:
        bound |= rest
        bound |= node.kwargs
    if "unbiased" in bound:
        unbiased = bound.pop("unbiased")
        bound["correction"] = unbiased if isinstance(unbiased, fx.Node) else int(unbiased)
    elif bound.get("correction", 0) is None:
        bound["correction"] = 1
    elif target is aten.slice.Tensor:
        bound["start"] = 0 if bound["start"] is None else bound["start"]
        bound["end"] = sys.maxsize if bound["end"] is None else bound["end"]
    elif "kernel_size" in bound and bound.get("stride") == []:
        bound["stride"] = bound["kernel_size"]
    return bound


def ordered_arguments(node: fx.Node) -> Arguments:
    """The arguments in the canonical op's order: ``rsub`` has those of ``sub`` the other way round."""
    found = arguments(node)
    return {"input": found["input"]} | found if next(iter(found), None) == "other" else found


def overloads_named(name: str) -> tuple[OpOverload, ...]:
    """The overloads that go by this canonical name and are spelt with it."""
    namespace, _, bare = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace or "aten"), bare, None)
    return _without_out(packet) if isinstance(packet, OpOverloadPacket) else ()


@cache
def _without_out(packet: OpOverloadPacket) -> tuple[OpOverload, ...]:
    return tuple(op for op in overloads(packet) if not any(each.is_out for each in op._schema.arguments))


def argument_names(op: OpOverload) -> list[str]:
    """The keys that ``arguments`` gives for a call to this overload."""
    positional, rest = _layout(op)
    return ["correction" if name == "unbiased" else name for name in (*positional, *rest)]


def spelt_for(op: OpOverload, bound: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The reverse of ``arguments``. None if this overload cannot say all that ``bound`` does."""
    positional, rest = _layout(op)
    if "unbiased" in positional and bound.get("correction") in (0, 1):
        bound = {name: item for name, item in bound.items() if name != "correction"} | {
            "unbiased": bool(bound["correction"])
        }
    keywords = [p.name for p in parameters(op) if p.keyword_only]
    unsaid = bound.keys() - {*positional, *keywords}
    if not bound.keys() >= set(positional) or any(
        name not in rest or exact_key(bound[name]) != exact_key(rest[name]) for name in unsaid
    ):
        return None
    return tuple(bound[name] for name in positional), {
        name: bound[name] for name in keywords if name in bound
    }


@dataclass(frozen=True)
class OpType:
    """An op as a user named it. ``relu6`` is ``hardtanh``, but not every ``hardtanh`` is ``relu6``."""

    name: str
    spelling: str

    def accepts(self, node: fx.Node) -> bool:
        if self.spelling in ("mm", "bmm"):
            rank = 2 if self.spelling == "mm" else 3
            return all(getattr(n.meta.get("val"), "ndim", rank) == rank for n in node.all_input_nodes)
        fixed = _FIXED.get(self.spelling)
        return not fixed or all(arguments(node)[name] == value for name, value in fixed.items())


def registered_op(text: str) -> OpType | None:
    """The op that goes by ``"conv2d"``, ``"aten.conv2d"`` or ``"mylib::op"``, if there is one."""
    if text in ("getitem", "view_as_dtype", "fused"):
        return OpType(text, text)
    parts = text.removeprefix("torch.ops.").replace("::", ".").split(".")
    namespace, name = ("aten", parts[0]) if len(parts) == 1 else parts[:2]
    try:
        packet = getattr(getattr(torch.ops, namespace), name)
    except AttributeError:
        packet = None
    if not isinstance(packet, OpOverloadPacket):
        return OpType(text, text) if text in _NOT_ALWAYS_LOADED else None
    spelling = (
        _spelling(overloads(packet)[0]) if name not in SYNONYMS and name not in ("max", "min") else name
    )
    return OpType(SYNONYMS.get(spelling, spelling), spelling)


def dequantizes_weight(node: fx.Node) -> bool:
    """True for the call with which a graph from PT2E reads a quantised weight."""
    is_dequantize = isinstance(node.target, OpOverload) and "quantized_decomposed::dequantize" in op_name(
        node
    )
    return is_dequantize and all(source.op == "get_attr" for source in node.all_input_nodes)
