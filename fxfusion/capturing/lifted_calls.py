"""Spares export most of its work on dynamic sizes: calls go to shapes/lifting.py, and each formula is traced once."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor

from fxfusion.capturing.plain_fakes import NotPlain, node_name, node_of
from fxfusion.ir.literals import SYMBOLIC, exact_key, leaves, map_leaves
from fxfusion.shapes.lifting import Lifted, lifted
from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    FakeTensor,
    any_autocast_enabled,
    in_kernel_invocation_manager,
)

_proxy_call = proxy_tensor.proxy_call
_sym_dispatch = proxy_tensor.handle_sym_dispatch
_formulas: ContextVar[dict[Hashable, Any] | None] = ContextVar("formulas", default=None)  # in such an export


def _call(mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
    if _formulas.get() is None or not pre_dispatch or any_autocast_enabled():
        return _proxy_call(mode, op, pre_dispatch, args, kwargs)
    tracer = mode.tracer
    try:
        with DisableTorchFunction():
            tensors = [x for x in leaves((args, kwargs)) if node_of(x, tracer)]
            for x in tensors[:1]:
                # torch's own cache builds each symbolic result a second time, which is slower than having none.
                x.fake_mode.cache_enabled &= not x._has_symbolic_sizes_strides
            if found := lifted(op, args, kwargs):
                proxies = map_leaves((args, kwargs), partial(_proxy_of, tracer))
                proxy = tracer.create_proxy("call_function", op, *proxies, node_name(op))
                return _result(proxy, tensors[0], found)
    except NotPlain:
        pass
    return _proxy_call(mode, op, pre_dispatch, args, kwargs)


def _proxy_of(tracer: Any, leaf: Any) -> Any:
    if isinstance(leaf, SYMBOLIC):
        return proxy_tensor.fetch_sym_proxy(tracer)(leaf)
    return fx.Proxy(node, tracer) if (node := node_of(leaf, tracer)) else leaf


def _result(proxy: Any, x: FakeTensor, found: Lifted) -> FakeTensor:
    result, mode = x, x.fake_mode
    with proxy_tensor.disable_proxy_modes_tracing():
        if not found.is_operand:
            with in_kernel_invocation_manager(mode):
                if found.offset is None:
                    meta = torch.empty_strided(found.shape, found.strides, dtype=found.dtype, device="meta")
                else:
                    meta = x.data.as_strided(found.shape, found.strides, x.storage_offset() + found.offset)
            result = FakeTensor(mode, meta, found.device)
        proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=proxy.tracer)
    return result


def _formula(function: Any, args: Any, kwargs: Any) -> Any:
    if (known := _formulas.get()) is None:
        return _sym_dispatch(function, args, kwargs)
    if (key := (proxy_tensor.get_proxy_mode(), function, exact_key((args, kwargs)))) not in known:
        known[key] = _sym_dispatch(function, args, kwargs)
    return known[key]


_PATCHES = Patches({(proxy_tensor, "proxy_call"): _call, (proxy_tensor, "handle_sym_dispatch"): _formula})


def lifting_calls() -> AbstractContextManager[None]:
    """Goes around the export of a model that takes no gradient. Other threads trace as ever."""
    return _PATCHES.setting(_formulas, {})
