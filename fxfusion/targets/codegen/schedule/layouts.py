"""Chooses each conv's layout: channels-last, with vectors of channels, or planar, with vectors of pixels.

The images that ops other than convs connect should share a layout, since a change costs a transposition. So the
convs are taken from last to first. One that is better channels-last asks the same of the conv before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import fx

from fxfusion.ir.ops import arguments, op_name
from fxfusion.targets.codegen.ir.jobs import MAX_PLANAR_STRIDE, Cpu

_PLAIN = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_ONLY_CHANNELS_LAST = ("fxfusion::winograd_conv2d", "fxfusion::quantized_conv2d", "fxfusion::int8_conv2d")
# After a conv, these nearly always put the channels last.
_TURNING = ("permute", "transpose", "movedim", "mT")
MANY_CHANNELS = 128  # planes, which are more than a core can fetch from at once
LONG_SUM = 512  # beside this many multiply-adds for each number, a transposition costs little
MAX_TAPS = 1024
FEW_PIXELS = 48
FEW_LINES = 4  # threads share a planar conv by its lines

ShapeOf = Callable[[fx.Node], Sequence[int]]  # for the example inputs. Empty for what is no tensor.


def planar_convs(graph: fx.Graph, shape_of: ShapeOf, cpu: Cpu) -> set[fx.Node]:
    convs = [node for node in graph.nodes if op_name(node) in (*_PLAIN, *_TRANSPOSED, *_ONLY_CHANNELS_LAST)]
    if not convs:
        return set()
    family = _families(graph, shape_of, set(convs))
    unfit = {conv for conv in convs if not _may_be_planar(conv, shape_of, cpu)}
    # Channels-last, a wide depthwise conv is computed with the conv that feeds it, and their image is never stored.
    results = {family[conv] for conv in convs}
    unfit |= {
        x for x in convs if family[x.all_input_nodes[0]] in results and _is_wide_depthwise(x, shape_of, cpu)
    }
    turned = (node for node in graph.nodes if op_name(node) in _TURNING)
    last = {family[node] for node in (*unfit, *turned, *(conv.all_input_nodes[0] for conv in unfit))}
    planar = set()
    for conv in reversed(convs):
        image = conv.all_input_nodes[0]
        axis = len(shape_of(conv)) - len(shape_of(arguments(conv)["weight"])) + 1
        depth, columns = shape_of(image)[axis], shape_of(conv)[axis]
        # Where both sides are fixed, the smaller is the one that is transposed.
        follows_input = family[image] in last and depth > columns > cpu.lanes // 4
        is_narrow = max(depth, columns) < cpu.lanes and family[image] not in last
        if conv not in unfit and (is_narrow or not (family[conv] in last or follows_input)):
            planar.add(conv)
        else:
            last |= {family[conv], family[image]}
    return planar


def _is_wide_depthwise(conv: fx.Node, shape_of: ShapeOf, cpu: Cpu) -> bool:
    if op_name(conv) not in _PLAIN:
        return False
    return shape_of((given := arguments(conv))["weight"])[1] == 1 and given["groups"] >= 2 * cpu.lanes


def _may_be_planar(conv: fx.Node, shape_of: ShapeOf, cpu: Cpu) -> bool:
    if op_name(conv) in _ONLY_CHANNELS_LAST:
        return False
    given, is_transposed = arguments(conv), op_name(conv) in _TRANSPOSED
    first, second, *kernel = shape_of(given["weight"])
    depth, columns = (
        (first // given["groups"], second) if is_transposed else (second, first // given["groups"])
    )
    shape, taps = shape_of(conv), math.prod(kernel)
    channels, *pixels = shape[-len(kernel) - 1 :]
    plane = min(math.prod(each[-min(2, len(kernel)) :]) for each in (pixels, shape_of(given["input"])))
    is_long = not is_transposed and depth * taps >= LONG_SUM and columns >= 2 * cpu.lanes
    return (
        depth < MANY_CHANNELS
        and not is_long
        and taps <= MAX_TAPS
        and max(given["stride"]) <= MAX_PLANAR_STRIDE
        and plane >= FEW_PIXELS
        and math.prod(shape) >= FEW_LINES * channels * pixels[-1]
    )


def _families(graph: fx.Graph, shape_of: ShapeOf, convs: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each node, one that stands for all the images that it is connected with."""
    parents = {node: node for node in graph.nodes}

    def root(node: fx.Node) -> fx.Node:
        while parents[node] is not node:
            parents[node], node = parents[parents[node]], parents[node]
        return node

    def is_image(node: fx.Node) -> bool:
        return math.prod(shape_of(node)[2:]) > 1

    for node in graph.nodes:
        if node not in convs and is_image(node):
            for source in filter(is_image, node.all_input_nodes):
                parents[root(source)] = root(node)
    return {node: root(node) for node in parents}
