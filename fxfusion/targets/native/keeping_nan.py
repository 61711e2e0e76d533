"""Some of oneDNN's activations turn NaN into a number, but outside their layers they cost a tenth of a CNN's time.

So the module chooses on each call. It looks at what enters a run of layers, which for a CNN is only the image. If that
is not finite, each later layer runs bare, and torch applies its activation. Saved modules refer to the three functions
that they call by their names.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxfusion.ir.constants import constant_of
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.meta import SOURCE_KEYS
from fxfusion.ir.ops import arguments, op_name
from fxfusion.ir.traits import ops
from fxfusion.shapes.symbols import example_value
from fxfusion.support.torch_internals import is_traced
from fxfusion.targets.native.kernels import KERNELS

# By oneDNN's names. The others multiply x by something, as torch's own do.
LOSE_NAN = {
    "relu": torch.relu_,
    "leaky_relu": F.leaky_relu_,
    "hardtanh": F.hardtanh_,
    "hardsigmoid": F.hardsigmoid,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
}
FEW_ELEMENTS = 1 << 15  # one activation on these costs less than looking at its layer's input
# Of moderate numbers, these make no NaN and no infinity.
_STAY_FINITE = (
    ops.WEIGHTED_SUM | ops.REARRANGE | ops.ACTIVATION | ["add", "sub", "mul", "mean", "sum", "clamp"]
)
_STAY_FINITE |= ["max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d"]


def is_doubtful(earlier: bool, *tensors: torch.Tensor) -> bool:
    """A norm overflows long before its elements do, which leaves the layers room to magnify them."""
    if earlier or torch.compiler.is_compiling() or is_traced():  # a trace must hold for every input
        return True
    return not all(math.isfinite(torch.linalg.vector_norm(x)) for x in tensors)


def inside(doubtful: bool, activation: str, bare: str | None) -> str | None:
    return bare if doubtful else activation


def outside(doubtful: bool, x: torch.Tensor, activation: str, scalars: list[float]) -> torch.Tensor:
    return LOSE_NAN[activation](x, *scalars) if doubtful else x  # type: ignore[operator, no-any-return]


def keep_nan(graph: Graph) -> None:
    """After this the graph is fit only to be emitted."""
    layers = [node for node in graph.calls(None) if _place_of_activation(node)]
    doubtful: Any = len(layers) == 1 and (example_value(layers[0].meta["val"].numel()) or 0) < FEW_ELEMENTS
    covered: set[fx.Node] = set()  # finite, unless `doubtful` is true by the time that it is read
    barriers = set(graph.barriers)

    def is_covered(x: Any) -> bool:
        if not isinstance(x, fx.Node):
            return not isinstance(x, float) or math.isfinite(x)
        if x not in covered and (known := constant_of(graph, x)) is not None and _is_finite(known):
            covered.add(x)
        return x in covered

    def call(layer: fx.Node, function: Any, *args: Any) -> fx.Node:
        meta = {key: layer.meta[key] for key in ("origin", *SOURCE_KEYS) if key in layer.meta}
        return graph.create("call_function", function, args, {}, meta | {"takes_empty": True})

    for node in [node for node in graph.calls(None) if node <= layers[-1]] if layers else ():
        place = _place_of_activation(node)
        if node in barriers:
            covered.clear()
        if not place:
            is_tame = op_name(node) in _STAY_FINITE or op_name(node) in KERNELS
            if is_tame and all(map(is_covered, leaves((node.args, node.kwargs)))):
                covered.add(node)
            continue
        unknown = [x for x in node.all_input_nodes if not is_covered(x)]
        activation, scalars = node.args[place : place + 2]
        with graph.fx.inserting_before(node):
            if any(op_name(x) in KERNELS and "reorder" in op_name(x) for x in unknown):
                doubtful = True  # a packed weight is not finite
            elif unknown and doubtful is not True:
                doubtful = call(node, is_doubtful, doubtful, *unknown)
            node.update_arg(
                place, call(node, inside, doubtful, activation, None if "add" in node.args else "none")
            )
        users = list(node.users)
        with graph.fx.inserting_after(node):
            result = call(node, outside, doubtful, node, activation, scalars)
        result.meta["val"] = node.meta["val"]
        for user in users:
            user.replace_input_with(node, result)
        covered.update([*unknown, result])


def _place_of_activation(node: fx.Node) -> int | None:
    """None unless it is a layer whose activation may lose a NaN."""
    for place, (name, given) in enumerate(arguments(node).items() if op_name(node) in KERNELS else ()):
        if name in ("attr", "unary_attr") and given in LOSE_NAN:
            return place
    return None


def _is_finite(constant: torch.Tensor) -> bool:
    is_real = constant.is_floating_point() and constant.numel()
    return not is_real or all(map(math.isfinite, constant.aminmax()))
