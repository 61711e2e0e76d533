"""Restores the ops that the dispatcher took apart, for graphs that were traced below it, as make_fx does."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxfusion.support.torch_internals import OpOverload

aten = torch.ops.aten


def _inference_batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float
) -> Any:
    return aten.batch_norm.default(x, weight, bias, mean, var, False, momentum, eps, True)


def _attention(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> Any:
    grouped = {"enable_gqa": True} if not (q.is_tensor and k.is_tensor) or q.shape[1] != k.shape[1] else {}
    mask, scale = options.get("attn_mask"), options.get("scale")
    return aten.scaled_dot_product_attention.default(
        q, k, v, mask, dropout_p, is_causal, scale=scale, **grouped
    )


# Ops that also return what the backward pass needs, and what gives their first result alone.
_FIRST_RESULT: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: lambda *args: aten.batch_norm.default(*args, True),
    aten._native_batch_norm_legit_no_training.default: _inference_batch_norm,
    aten.native_layer_norm.default: aten.layer_norm.default,
    aten.native_group_norm.default: lambda x, w, b, n, c, area, groups, eps: aten.group_norm(
        x, groups, w, b, eps
    ),
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}


def is_dispatched(module: fx.GraphModule) -> bool:
    targets = [node.target for node in module.graph.nodes if node.op.startswith("call_")]
    return all(isinstance(target, OpOverload) or target is operator.getitem for target in targets)


def raise_call(node: fx.Node, args: Any, kwargs: Any, dispatched: bool) -> Any:
    """The result of the higher-level op that this node came from, or None."""
    if node.target in _FIRST_RESULT:
        if all(
            user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users
        ):
            return (_FIRST_RESULT[node.target](*args, **kwargs), *[None] * 8)
    elif dispatched and node.target in (aten.addmm.default, aten.mm.default) and not kwargs:
        # F.linear is the usual source of t(), and a weight is what tells it from a written-out x @ y.t().
        *bias, x, transposed = args
        source = node.args[-1]
        if isinstance(source, fx.Node) and source.target is aten.t.default and transposed.op == "t":
            weight = transposed["input"]
            if (bias or weight.op == "get_attr") and all(
                getattr(b.node.meta.get("val"), "ndim", 1) == 1 for b in bias
            ):
                return aten.linear.default(x, weight, *bias)
    return None
