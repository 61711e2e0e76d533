"""Values that are known when the graph is built."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import fx

from fxfusion.ir import aliasing, effects
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    FakeTensor,
    storage_id,
)

if TYPE_CHECKING:
    from fxfusion.ir.graph import Graph

# A computed constant may be this much larger than what it is computed from.
MAX_GROWTH_BYTES = 1 << 22

_WRITING_OPERATORS = frozenset(
    {"__setitem__", "__set__"}
    | {f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")}
    | {f"__i{op}__" for op in ("and", "or", "xor", "lshift", "rshift")}
)


def written_arguments(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What a torch function writes to, going by its name and its keywords."""
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    return leaves([first if in_place or kwargs.get("inplace") else None, kwargs.get("out")])


class ReadOnlyTensor(torch.Tensor):
    """What ``.constant`` gives. It may share memory with the caller's model, so it refuses writes."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(leaf, cls) for leaf in written_arguments(func, args, kwargs)):
            raise RuntimeError(
                f"{func.__name__} would write to a read-only constant; call .clone() on it first"
            )
        given = leaves((args, kwargs))
        with DisableTorchFunctionSubclass():
            if any(hasattr(type(leaf), "__torch_function__") and not torch.is_tensor(leaf) for leaf in given):
                return NotImplemented
            result = func(*map_leaves(args, plain), **map_leaves(kwargs, plain))
            shared = {storage_id(leaf) for leaf in given if isinstance(leaf, cls)}

            def protect(item: Any) -> Any:
                if isinstance(item, np.ndarray):
                    item.flags.writeable = False
                return read_only(item) if torch.is_tensor(item) and storage_id(item) in shared else item

            return type(result)(map(protect, result)) if type(result) in (tuple, list) else protect(result)


def read_only(tensor: torch.Tensor) -> torch.Tensor:
    with DisableTorchFunction():
        return tensor.detach().as_subclass(ReadOnlyTensor) if tensor.layout == torch.strided else tensor


def plain(item: Any) -> Any:
    if not isinstance(item, ReadOnlyTensor):
        return item
    with DisableTorchFunction():
        return item.as_subclass(torch.Tensor)


def has_data(tensor: Any) -> bool:
    """False for meta, fake, sparse and quantised tensors, and for subclasses that keep their data elsewhere."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and not isinstance(tensor, FakeTensor)
        and not tensor.is_meta
        and not tensor.is_quantized
        and tensor.layout == torch.strided
    )


def _stored_bytes(val: Any) -> int | None:
    """The memory that a value fills, not counting expanded axes. None if that is not a fixed number."""
    total = 0
    for tensor in leaves(val):
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            return None
        sizes = [
            size for size, stride in zip(tensor.shape, tensor.stride()) if type(stride) is not int or stride
        ]
        if any(type(size) is not int for size in sizes):
            return None
        total += torch.Size(sizes).numel() * tensor.element_size()
    return total


def mark_if_computable(node: fx.Node) -> bool:
    """Records whether a node is a small enough, repeatable function of constants alone."""
    if "fixed" in node.meta:
        return True
    for source in (inputs := node.all_input_nodes):
        if "fixed" not in source.meta:
            return False
    if not effects.is_repeatable(node):
        return False
    if "empty" in op_name(node) or op_name(node) in ops.NOT_AT_BUILD_TIME or effects.reads_storage(node):
        return False
    if any(isinstance(leaf, SYMBOLIC) for leaf in leaves((node.args, node.kwargs))):
        return False
    size = _stored_bytes(node.meta.get("val"))
    allowed = MAX_GROWTH_BYTES + sum(_stored_bytes(source.meta.get("val")) or 0 for source in inputs)
    if size is None or size > allowed:
        return False
    device = leaves(node.meta["val"])[0].device if size else torch.device("cpu")
    if device.type != "cpu" and not torch.accelerator.is_available():
        return False
    node.meta["fixed"] = True
    return True


def constant_of(graph: Graph, node: fx.Node) -> Any:
    """The value of a node that depends on constants alone and is never written, or None."""
    if node.op == "output" or not mark_if_computable(node) or not graph.knows_constants:
        return None
    pending = [node]
    while pending:
        current = pending[-1]
        if "computed" in current.meta:
            pending.pop()
        elif graph.written and not graph.written.isdisjoint(aliasing.buffers(current)):
            return None
        elif current.op == "get_attr":
            current.meta["computed"] = current.meta["attribute"].detach()
        elif current.op == "placeholder":
            outer = current.meta["outer"]
            if (known := constant_of(outer.graph, outer.node)) is None:
                return None
            current.meta["computed"] = known
        elif missing := [source for source in current.all_input_nodes if "computed" not in source.meta]:
            if not all("fixed" in source.meta for source in missing):
                return None
            pending.extend(missing)
        else:
            args, kwargs = fx.map_arg((current.args, current.kwargs), lambda source: source.meta["computed"])
            try:
                current.meta["computed"] = current.target(*args, **kwargs)  # type: ignore[operator]
            except (RuntimeError, IndexError):
                # The model fails here too, but perhaps in a branch that never runs.
                return None
    return node.meta["computed"]
