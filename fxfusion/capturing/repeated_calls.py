"""Has export work out each kind of call once, so that a layer that repeats an earlier one is traced quickly.

With dynamic sizes, most of a trace goes into finding the shape of each result. That depends only on the op and on how
its operands are described, and so do the guards that it leaves. The model's Python still runs for every layer, and
every call gets a node of its own, so layers that differ are traced as they are. The first call of a kind is worked out
by shapes/lifting.py, where that can do it.

Results that are alike share one fake storage, which says nothing true of aliasing. Our graph takes that from the ops.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxfusion.ir.literals import SYMBOLIC, exact_key, map_leaves
from fxfusion.shapes.lifting import Lifted, lifted
from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    FakeTensor,
    any_autocast_enabled,
    in_kernel_invocation_manager,
    storage_id,
)

_proxy_call = proxy_tensor.proxy_call
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Result(NamedTuple):
    val: FakeTensor  # for nodes, which never change it
    meta: torch.Tensor
    operand: int | None  # that the op gives back as it is
    offsets: Hashable | None  # of the operands, if it is a view


class _Unknown(Exception):
    """An operand has more to it than its description."""


class _Operands:
    def __init__(self, tracer: Any, args: Any, kwargs: Any) -> None:
        self._tracer, self._given = tracer, (args, kwargs)
        self.tensors: list[FakeTensor] = []
        self.key = exact_key(map_leaves((args, [*kwargs.items()]), self._described))
        self.offsets = exact_key([x.storage_offset() for x in self.tensors])

    def _described(self, leaf: Any) -> Any:
        if isinstance(leaf, (*_LITERALS, *SYMBOLIC)):
            return leaf
        if type(leaf) is not FakeTensor or leaf.layout is not torch.strided or leaf.constant is not None:
            raise _Unknown
        slot = proxy_tensor.get_proxy_slot(leaf, self._tracer, None)
        if slot is None or slot.constant is not None or leaf.requires_grad or leaf.is_conj() or leaf.is_neg():
            raise _Unknown
        # An op may treat a tensor that it is given twice in another way.
        first = next((place for place, x in enumerate(self.tensors) if x is leaf), None)
        self.tensors.append(leaf)
        return "tensor", first, leaf.dtype, leaf.fake_device, [*leaf.shape], [*leaf.stride()]

    def node_of(self, leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            size = proxy_tensor.fetch_sym_proxy(self._tracer)(leaf)
            return size.node if isinstance(size, fx.Proxy) else size
        return (
            proxy_tensor.get_proxy_slot(leaf, self._tracer).proxy.node if type(leaf) is FakeTensor else leaf
        )

    def recorded(self, op: Any) -> fx.Proxy:
        args, kwargs = map_leaves(self._given, self.node_of)
        name = self._tracer.graph._target_to_str(op.overloadpacket.__name__)
        return fx.Proxy(self._tracer.create_node("call_function", op, args, kwargs, name), self._tracer)


_results: ContextVar[dict[Hashable, _Result] | None] = ContextVar("results", default=None)


@cache
def _may_repeat(op: Any) -> bool:
    is_aten = getattr(op, "namespace", None) == "aten"
    return is_aten and not op._schema.is_mutable and _UNREPEATABLE.isdisjoint(op.tags)


def _call(mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
    results = _results.get()
    if results is None or not (pre_dispatch and _may_repeat(op)) or any_autocast_enabled():
        return _proxy_call(mode, op, pre_dispatch, args, kwargs)
    try:
        with DisableTorchFunction():
            operands = _Operands(mode.tracer, args, kwargs)
    except _Unknown:
        return _proxy_call(mode, op, pre_dispatch, args, kwargs)
    for x in operands.tensors[:1]:
        # torch's own cache builds each symbolic result a second time, which is slower than having none.
        x.fake_mode.cache_enabled &= not x._has_symbolic_sizes_strides
    key = mode.tracer, op, operands.key, torch.get_default_dtype()
    if known := results.get(key) or results.get((key, operands.offsets)):
        return _repeated(operands.recorded(op), operands, known)
    with DisableTorchFunction():
        found = lifted(op, args, kwargs)
    if found:
        result: Any = _first(operands.recorded(op), operands.tensors[0], found)
    else:
        result = _proxy_call(mode, op, pre_dispatch, args, kwargs)
    with DisableTorchFunction():
        if operands.tensors and (known := _noted(mode.tracer, op, operands, result)):
            results[key if known.offsets is None else (key, known.offsets)] = known
    return result


def _noted(tracer: Any, op: Any, operands: _Operands, result: Any) -> _Result | None:
    if type(result) is not FakeTensor or not result._has_symbolic_sizes_strides or result.requires_grad:
        return None
    slot = proxy_tensor.get_proxy_slot(result, tracer, None)
    if slot is None or slot.proxy.node.target != op or free_unbacked_symbols([result, *operands.tensors]):
        return None
    with in_kernel_invocation_manager(result.fake_mode):
        meta = result.data
    operand = next((place for place, x in enumerate(operands.tensors) if x is result), None)
    is_view = operand is None and (op.is_view or storage_id(result) in map(storage_id, operands.tensors))
    return _Result(slot.proxy.node.meta["val"], meta, operand, operands.offsets if is_view else None)


def _first(proxy: Any, x: FakeTensor, found: Lifted) -> FakeTensor:
    result, mode = x, x.fake_mode
    with DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
        if not found.is_operand:
            with in_kernel_invocation_manager(mode):
                if found.offset is None:
                    meta = torch.empty_strided(found.shape, found.strides, dtype=found.dtype, device="meta")
                else:
                    meta = x.data.as_strided(found.shape, found.strides, x.storage_offset() + found.offset)
            result = FakeTensor(mode, meta, found.device)
        proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=proxy.tracer)
    return result


def _repeated(proxy: Any, operands: _Operands, known: _Result) -> FakeTensor:
    proxy.node.meta["val"], mode = known.val, known.val.fake_mode
    if known.operand is None:
        with DisableTorchFunction(), in_kernel_invocation_manager(mode):
            meta = known.meta.data  # with a version counter of its own
        result = FakeTensor(mode, meta, known.val.fake_device)
    else:
        result = operands.tensors[known.operand]
    proxy_tensor.set_proxy_slot(result, proxy.tracer, proxy_tensor._ProxyTensor(proxy, None))
    return result


_PATCHES = Patches({(proxy_tensor, "proxy_call"): _call})


@contextmanager
def repeating_calls() -> Iterator[None]:
    """Goes around the export of a model that takes no gradient. Other threads trace as ever."""
    token = _results.set({})
    try:
        with _PATCHES:
            yield
    finally:
        _results.reset(token)
