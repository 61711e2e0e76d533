"""Has export work out each kind of call once, so that a layer that repeats an earlier one is traced quickly.

The nodes that one of torch's functions leaves, its result's shape and its guards depend only on how its operands are
described. So a call like an earlier one gets copies of that one's nodes. The model's Python still runs for every layer,
and layers that differ are traced as they are.

Results that are alike share one fake storage, which says nothing true of aliasing. Our graph takes that from the ops,
and a model that asks about it is traced again without this.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from fxfusion.capturing.functions import is_torch_code
from fxfusion.capturing.plain_fakes import NotPlain, node_name, node_of
from fxfusion.capturing.source_lines import source_of_call
from fxfusion.ir.literals import SYMBOLIC, exact_key, map_leaves
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    FakeTensor,
    any_autocast_enabled,
    in_kernel_invocation_manager,
    plain_kernels,
    storage_id,
)

_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Earlier(NamedTuple):
    given: list[fx.Node]
    made: list[fx.Node]  # the last is the result's. There are none for a contiguous() that has nothing to do.
    meta: torch.Tensor
    operand: int | None  # that the function gives back as it is


class _Operands:
    def __init__(self, tracer: Any, args: Any, kwargs: Any) -> None:
        self._tracer = tracer
        self.tensors: list[FakeTensor] = []
        self.nodes: list[fx.Node] = []
        described = exact_key(map_leaves((args, [*kwargs.items()]), self._described))
        self.key = described, *map(type, args)  # x[0, 1] is not x[[0, 1]]

    def _described(self, leaf: Any) -> Any:
        if (node := node_of(leaf, self._tracer)) is None:
            return leaf
        # A function may treat a tensor that it is given twice in another way.
        first = self.nodes.index(node) if node in self.nodes else None
        if first is not None and self.tensors[first] is not leaf:
            raise NotPlain
        self.tensors.append(leaf)
        self.nodes.append(node)
        return "tensor", first, leaf.dtype, leaf.fake_device, leaf.shape, leaf.stride()

    @property
    def offsets(self) -> Hashable:
        """Only a view depends on them."""
        return exact_key([x.storage_offset() for x in self.tensors])


class RepeatedCalls(TorchFunctionMode):
    """For a model that takes no gradient. It lies beneath the other modes, which see every call."""

    def __init__(self) -> None:
        self._earlier: dict[Hashable, _Earlier] = {}
        self._unrepeatable: set[Any] = set()  # functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func in self._unrepeatable or any_autocast_enabled():
            return func(*args, **kwargs)
        if (mode := proxy_tensor.get_proxy_mode()) is None or not mode.pre_dispatch:
            return func(*args, **kwargs)
        tracer, operands = mode.tracer, None
        with DisableTorchFunction(), suppress(NotPlain):
            operands = _Operands(tracer, args, kwargs)
            key = tracer, func, operands.key, torch.get_default_dtype()
            if earlier := self._earlier.get(key) or self._earlier.get((key, operands.offsets)):
                return _repeated(tracer, earlier, operands)
        nodes = tracer.graph.nodes
        before = len(nodes)
        result = func(*args, **kwargs)
        if not (isinstance(result, torch.Tensor) and _only_computes(func)):
            self._unrepeatable.add(func)
        elif operands:
            made = [*itertools.islice(reversed(nodes), len(nodes) - before)][::-1]
            with DisableTorchFunction(), suppress(NotPlain):
                earlier = _noted(tracer, operands, made, result)
                is_view = earlier.operand is None and storage_id(result) in map(storage_id, operands.tensors)
                self._earlier[(key, operands.offsets) if is_view else key] = earlier
        return result


def _only_computes(func: Any) -> bool:
    return is_torch_code(func) and (func.__name__.endswith("__") or not func.__name__.endswith("_"))


@cache
def _may_repeat(op: Any) -> bool:
    is_aten = getattr(op, "namespace", None) == "aten"
    return is_aten and not op._schema.is_mutable and _UNREPEATABLE.isdisjoint(op.tags)


def _is_size(node: fx.Node) -> bool:
    """Its node serves for the later calls too."""
    return isinstance(node.meta.get("val"), SYMBOLIC)


def _noted(tracer: Any, operands: _Operands, nodes: Sequence[fx.Node], result: Any) -> _Earlier:
    made = [node for node in nodes if not _is_size(node)]
    known = {*operands.nodes, *made}
    operand = next((place for place, x in enumerate(operands.tensors) if x is result), None)
    if not (
        (made[-1] is node_of(result, tracer) if made else operand is not None)
        and all(_may_repeat(node.target) and type(node.meta.get("val")) is FakeTensor for node in made)
        and all(each in known or _is_size(each) for node in made for each in node.all_input_nodes)
        and not free_unbacked_symbols([*operands.tensors, *(node.meta["val"] for node in nodes)])
    ):
        raise NotPlain
    with in_kernel_invocation_manager(result.fake_mode):
        meta = result.data
    return _Earlier(operands.nodes, made, meta, operand)


def _repeated(tracer: Any, earlier: _Earlier, operands: _Operands) -> FakeTensor:
    if not earlier.made:
        return operands.tensors[earlier.operand or 0]
    copies, source = dict(zip(earlier.given, operands.nodes)), source_of_call(tracer)
    for node in earlier.made:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: copies.get(each, each))
        name = node_name(node.target)
        copy = copies[node] = tracer.graph.create_node("call_function", node.target, args, kwargs, name)
        copy.meta |= source | {"val": (val := node.meta["val"])}  # which nodes never change
    if earlier.operand is None:
        with plain_kernels():
            meta = earlier.meta.data  # with a version counter of its own
        result = FakeTensor(val.fake_mode, meta, val.fake_device)
    else:
        result = operands.tensors[earlier.operand]
    proxy_tensor.set_proxy_slot(result, tracer, proxy_tensor._ProxyTensor(fx.Proxy(copy, tracer), None))
    return result
