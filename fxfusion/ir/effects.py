"""What one node does besides computing its result: writes, aliases, random draws, reads of strides."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.effects import _get_effect

from fxfusion.ir.literals import SYMBOLIC, leaves
from fxfusion.ir.ops import arguments, op_name, parameters, target_name
from fxfusion.ir.traits import Family, ops
from fxfusion.ir.windows import pads_beyond_kernel
from fxfusion.support.torch_internals import OpOverload, side_effectful_functions

_ORDERED_NAMESPACES = frozenset(
    {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "profiler"}
)
# These can return an operand or a view of it, although their schemas do not say so.
_UNDECLARED_VIEWS = {
    *ops.DROPOUT,
    "to", "reshape", "einsum", "atleast_1d", "atleast_2d", "atleast_3d", "meshgrid", "broadcast_tensors",
    "sum_to_size", "cartesian_prod", "conj_physical", "unsafe_chunk", "unsafe_split", "to_dense", "diff",
    "unsafe_split_with_sizes", "flatten_dense_tensors", "unflatten_dense_tensors", "lift", "data",
}  # fmt: skip
# These update running statistics, although their schemas do not say so. Some have a switch for it.
_UNDECLARED_WRITES = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "cudnn_batch_norm": "training",
    "miopen_batch_norm": "training",
    "_batch_norm_impl_index": "training",
    "instance_norm": "use_input_stats",
    "batch_norm_update_stats": "",
    "batch_norm_gather_stats": "",
    "batch_norm_gather_stats_with_counts": "",
}
_CONVS = ops.CONV | ops.CONV_TRANSPOSE | Family("convolution", "convolution")
_ONLY_VIEW = (
    ops.TRANSPOSE | ops.SPLIT | Family("views", "updated slice narrow select squeeze unsqueeze expand")
)
_STORAGE_READERS = frozenset({
    "as_strided", "as_strided_copy", "as_strided_scatter", "view_as_dtype", "view_as_complex", "resize",
    "set", "sym_stride", "sym_storage_offset", "is_contiguous", "sym_is_contiguous", "stride",
    "storage_offset", "Tensor.stride", "Tensor.is_contiguous", "Tensor.storage_offset", "Tensor.data_ptr",
})  # fmt: skip


def nodes_in(tree: Any) -> list[fx.Node]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, fx.Node)]


def operands(node: fx.Node) -> list[fx.Node]:
    """The nodes among the arguments, in order and with repeats."""
    return nodes_in((node.args, node.kwargs) if node.kwargs else node.args)


def is_call(node: fx.Node) -> bool:
    return node.op.startswith("call_")


def is_opaque(node: fx.Node) -> bool:
    """An opaque call may write or alias anything that it can reach."""
    return "opaque" in node.meta


def is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def _flagged(node: fx.Node, flag: str) -> list[fx.Node]:
    assert isinstance(node.target, OpOverload)
    given = [
        node.kwargs.get(parameter.name) if parameter.keyword_only else node.args[position]
        for position, parameter in enumerate(parameters(node.target))
        if getattr(parameter, flag)
    ]
    return nodes_in(given)


_INERT_ATEN: set[int] = set()  # by id, as an op's hash is slow. The cache of _was_inert keeps them alive.


def _is_inert(op: OpOverload) -> bool:
    """The common case: no write, draw or other effect, whatever the arguments."""
    if id(op) in _INERT_ATEN:
        return True
    if _was_inert(op) and op.namespace == "aten":
        _INERT_ATEN.add(id(op))
    return _was_inert(op) and not _is_ordered(op)  # a custom op can be given an effect after its first use


@cache
def _was_inert(op: OpOverload) -> bool:
    return not (
        op._schema.is_mutable
        or target_name(op) in _UNDECLARED_WRITES
        or torch.Tag.nondeterministic_seeded in op.tags
        or _is_ordered(op)
    )


def _is_ordered(op: OpOverload) -> bool:
    if not op._schema.returns or op.namespace in _ORDERED_NAMESPACES or op in side_effectful_functions:
        return True
    return _get_effect(op) is not None


def reaches_outside(op: OpOverload) -> bool:
    """True for a collective, a print or another effect that is neither an assertion nor a write to an operand."""
    if op.namespace in ("aten", "profiler", "prim", "prims"):
        return target_name(op) == "_print"
    only_writes = (
        op._schema.is_mutable and op.namespace not in _ORDERED_NAMESPACES and _get_effect(op) is None
    )
    return _is_ordered(op) and not only_writes


def is_collective(node: fx.Node) -> bool:
    """True also for any other call whose effect reaches outside, and so has its place in an order."""
    return "ordered" in node.meta or (isinstance(node.target, OpOverload) and reaches_outside(node.target))


def is_functional_collective(node: fx.Node) -> bool:
    """It only gives a result, although every rank must take part."""
    target = node.target
    return (
        isinstance(target, OpOverload)
        and target.namespace.startswith("_c10d_functional")
        and not target._schema.is_mutable
        and not target_name(target).endswith(("send", "recv", "p2p_ops"))
    )


def declared_writes(node: fx.Node) -> list[fx.Node]:
    """The operands that a call says it writes, also if it is run on copies of them."""
    if "writes_to" in node.meta:
        return [operands(node)[place] for place in node.meta["writes_to"]]
    target = node.target
    return _flagged(node, "written") if isinstance(target, OpOverload) and not _is_inert(target) else []


def written_operands(node: fx.Node) -> list[fx.Node]:
    if is_opaque(node):
        return node.all_input_nodes
    target = node.target
    if not isinstance(target, OpOverload):
        return declared_writes(node)
    if _is_inert(target) or "on_copies" in node.meta:
        return []
    if target.namespace == "c10d":
        return node.all_input_nodes
    if target_name(target) in _UNDECLARED_WRITES and (updated := _statistics(target, arguments(node))):
        return nodes_in(updated)
    return _flagged(node, "written")


def written_values(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """The same for a call that is about to run."""
    if not op._schema.is_mutable and target_name(op) not in _UNDECLARED_WRITES:
        return []
    schema = op._schema.arguments
    given = dict(zip((each.name for each in schema), args)) | (kwargs or {})
    declared = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    return leaves([declared, _statistics(op, given)])


def _statistics(op: OpOverload, given: dict[str, Any]) -> list[Any]:
    switch = _UNDECLARED_WRITES.get(target_name(op))
    if switch is None or given.get(switch) is False:
        return []
    return [given.get("running_mean"), given.get("running_var")]


def has_side_effect(node: fx.Node) -> bool:
    """True for writes, assertions, collectives and opaque calls."""
    target = node.target
    if not isinstance(target, OpOverload):
        return is_opaque(node) or "writes_to" in node.meta or "ordered" in node.meta
    if _is_inert(target) or "on_copies" in node.meta:
        return False
    return _is_ordered(target) or bool(written_operands(node))


def is_random(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload):
        return "random" in node.meta
    tagged = not _is_inert(target) and torch.Tag.nondeterministic_seeded in target.tags
    if not tagged and (target.namespace == "aten" or target_name(target) not in ops.DROPOUT):
        return False
    bound = arguments(node)
    if bound.get("train") is False or bound.get("training") is False:
        return False
    rate = bound.get("dropout_p", bound.get("dropout", bound.get("p") if "train" in bound else None))
    return not (isinstance(rate, (int, float)) and rate == 0)


def is_pure(node: fx.Node) -> bool:
    return id(node.target) in _INERT_ATEN or not (has_side_effect(node) or is_random(node))


def is_repeatable(node: fx.Node) -> bool:
    """True if the call is known to be pure. A custom op may hold state that its schema does not show."""
    if id(target := node.target) in _INERT_ATEN:
        return True
    known = is_aten(node) or target is operator.getitem
    if not known and isinstance(target, OpOverload):
        known = target_name(target) in ops.POINTWISE and not target._schema.is_mutable
    return known and is_pure(node)


@cache
def _declares_alias(op: OpOverload) -> bool:
    return any(result.alias_info is not None for result in op._schema.returns)


def aliased_operands(node: fx.Node) -> list[fx.Node]:
    """The operands whose memory the result may share."""
    target = node.target
    if "allocates" in node.meta:
        return []
    if "views_of" in node.meta:
        given = operands(node)
        return [given[place] for place in node.meta["views_of"]]
    if not is_call(node) or isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return []
    if target is operator.getitem:
        whole = node.all_input_nodes[0]
        # The results of one op that allocates are separate buffers.
        return [] if isinstance(whole.meta.get("val"), (tuple, list)) and allocates(whole) else [whole]
    if not isinstance(target, OpOverload):
        return [] if node.meta.get("kind") in ("int", "ints", "dtype", "device") else node.all_input_nodes
    name = target_name(target)
    if name == "to" and _converts(node):
        return []
    if _declares_alias(target):
        return _flagged(node, "aliased")
    if name in ops.DROPOUT and is_random(node):
        return []
    if name == "einsum" and len(operands(node)) > 1:
        return []
    if is_functional_collective(node) and not name.endswith(("wait_tensor", "_autograd")):
        return []
    if name in _UNDECLARED_VIEWS or "aliases" in node.meta or target.namespace in _ORDERED_NAMESPACES:
        return node.all_input_nodes
    return []


def allocates(node: fx.Node) -> bool:
    return (
        isinstance(node.target, OpOverload) or "allocates" in node.meta or "views_of" in node.meta
    ) and not aliased_operands(node)


def _converts(cast: fx.Node) -> bool:
    if cast.target is torch.ops.aten._to_copy.default or arguments(cast)["copy"] is True:
        return True
    before, after = cast.all_input_nodes[0].meta.get("val"), cast.meta.get("val")
    return (
        before is not None
        and after is not None
        and (before.dtype, before.device) != (after.dtype, after.device)
    )


def reads_storage(node: fx.Node) -> bool:
    """True if the result depends on where its operand's elements lie in memory."""
    return op_name(node) in _STORAGE_READERS


def reads_no_element(node: fx.Node) -> bool:
    """True for a call that only reads types, or is sure to give a view."""
    name = op_name(node)
    return (
        name in _ONLY_VIEW
        or name in ops.READS_NO_ELEMENT
        or (name == "getitem" and "val" in node.meta and isinstance(node.args[1], int))
    )


def _reads_a_tensor(node: fx.Node) -> bool:
    return any(not isinstance(source.meta.get("val"), SYMBOLIC) for source in node.all_input_nodes)


def _takes_any_layout(node: fx.Node) -> bool:
    name = op_name(node)
    # Random numbers are laid down in memory order.
    if name not in ops.ANY_LAYOUT or is_random(node):
        return False
    if name == "batch_norm":  # the channels-last kernel loses digits of a batch's own statistics
        return arguments(node)["training"] is False
    if name in _CONVS and "val" in arguments(node)["weight"].meta:
        return not pads_beyond_kernel(node)
    return True


def observes_layout(node: fx.Node) -> bool:
    """True if the node must keep getting its operands in the layout that they have now."""
    target = node.target
    if isinstance(target, OpOverload):
        if not _reads_a_tensor(node):
            return False
        # Behind a result that has no type, nobody could tell what layout to restore.
        return "val" not in node.meta or "operand_layouts" in node.meta or not _takes_any_layout(node)
    return node.op == "output" or (
        is_call(node) and target is not operator.getitem and "any_layout" not in node.meta
    )
