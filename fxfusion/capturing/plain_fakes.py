"""What export knows of a fake tensor, for those who record calls in its place."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor

from fxfusion.ir.literals import SYMBOLIC
from fxfusion.support.torch_internals import FakeTensor

_LITERALS = (
    type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format,
    *SYMBOLIC,
)  # fmt: skip


class NotPlain(Exception):
    """An operand has more to it than its dtype, device, sizes and strides."""


def node_of(leaf: Any, tracer: Any) -> fx.Node | None:
    """None for a literal or a size. Raises NotPlain."""
    if isinstance(leaf, _LITERALS):
        return None
    if type(leaf) is not FakeTensor or leaf.layout is not torch.strided or leaf.constant is not None:
        raise NotPlain
    slot = proxy_tensor.get_proxy_slot(leaf, tracer, None)
    if slot is None or slot.constant is not None or leaf.requires_grad or leaf.is_conj() or leaf.is_neg():
        raise NotPlain
    return slot.proxy.node


@cache
def node_name(op: Any) -> str:
    """As export would name a call of this op."""
    return fx.Graph()._target_to_str(op.overloadpacket.__name__)
