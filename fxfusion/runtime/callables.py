"""The cheapest way to call each op from Python. torch's own bindings cost about half of what torch.ops does."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxfusion.support.torch_internals import OpOverload

# For these, the binding takes the schema's arguments in the schema's order.
_FUNCTIONS = frozenset(
    """abs add addmm amax baddbmm batch_norm bmm cat chunk clamp clone conv1d conv2d conv3d cos div embedding erf
    exp flatten group_norm layer_norm log log_softmax matmul max_pool2d maximum mean minimum mm mul narrow neg
    permute pow relu reshape rms_norm rsqrt select sigmoid sin softmax split_with_sizes sqrt squeeze stack sub sum
    t tanh transpose unbind unflatten unsqueeze where""".split()  # noqa: SIM905
)
_METHODS = frozenset(
    """add_ clamp_ contiguous div_ exp_ expand masked_fill masked_fill_ mul_ relu_ sigmoid_ sub_ tanh_""".split()  # noqa: SIM905
)
_LAYERS = frozenset({"linear", "gelu", "avg_pool2d", "scaled_dot_product_attention"})


@cache
def _binding(op: OpOverload) -> Any:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or any(argument.is_out for argument in op._schema.arguments):
        return op
    if op is torch.ops.aten.sym_size.int:
        return torch.Tensor.size
    owner = (
        torch if name in _FUNCTIONS else torch.Tensor if name in _METHODS else F if name in _LAYERS else None
    )
    return op if owner is None else getattr(owner, name)


def cheapest_callable(node: fx.Node) -> Any:
    """Takes the same arguments as the node's target."""
    # Unlike an op, a binding does not take a number for its first tensor.
    first = node.args[0] if node.args else None
    takes_tensor = isinstance(first, list) or (isinstance(first, fx.Node) and first.op != "placeholder")
    typed = takes_tensor or (isinstance(first, fx.Node) and torch.is_tensor(first.meta.get("val")))
    return _binding(node.target) if typed and isinstance(node.target, OpOverload) else node.target
