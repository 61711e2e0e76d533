"""Keeps the gate of a squeeze-and-excitation block in the blocked layout of the convs around it.

ONNX Runtime copies the image out of that layout and back in order to multiply it by the gate. Its blocked conv reads
its weight on each call, so a depthwise 1x1 conv with the gate as the weight gives the product in one pass. The
layout depends on the CPU, so this works on the model that ONNX Runtime has optimised for the machine at hand.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper

_BLOCKED = "com.microsoft.nchwc"


def find_gates(graph: onnx.GraphProto) -> dict[str, int]:
    """The products of one image and one number for each channel, by name, each with the position of the gate."""
    shapes = {
        entry.name: [size.dim_value for size in entry.type.tensor_type.shape.dim]
        for entry in graph.value_info
    }
    gates = {}
    for node in graph.node:
        if node.op_type != "Mul":
            continue
        for position in (0, 1):
            gate, image = (shapes.get(node.input[index], []) for index in (position, 1 - position))
            if len(image) == 4 and image[0] == 1 and image[1] > 1 and gate == [1, image[1], 1, 1]:
                gates[node.output[0]] = position
    return gates


def block_gates(graph: onnx.GraphProto, gates: Mapping[str, int]) -> None:
    """Changes an optimised graph in place. A product that does not lie between blocked convs stays as it is."""
    producers = {name: node for node in graph.node for name in node.output}
    weights = {weight.name: weight for weight in graph.initializer}
    nodes: list[Any] = []
    for node in graph.node:
        operands = _gate_and_image(node, producers, gates)
        conv = producers[operands[1]] if operands else None
        if conv is None or (conv.domain, conv.op_type) != (_BLOCKED, "Conv") or conv.input[1] not in weights:
            nodes.append(node)
            continue
        (gate, image), (result,) = operands, node.output
        channels = weights[conv.input[1]].dims[0]  # rounded up to whole blocks
        lists = {
            "pads": [0, channels],
            "axis": [1],
            "start": [0],
            "end": [channels],
            "shape": [channels, 1, 1, 1],
        }
        nodes += [
            *(
                helper.make_node("Constant", [], [f"{result}/{name}"], value_ints=ints)
                for name, ints in lists.items()
            ),
            helper.make_node("Pad", [gate, f"{result}/pads", "", f"{result}/axis"], [f"{result}/padded"]),
            helper.make_node(
                "Slice",
                [f"{result}/{name}" for name in ("padded", "start", "end", "axis")],
                [f"{result}/blocks"],
            ),
            helper.make_node("Reshape", [f"{result}/blocks", f"{result}/shape"], [f"{result}/weight"]),
            helper.make_node("Conv", [image, f"{result}/weight"], [result], domain=_BLOCKED, group=channels),
        ]
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(_reads(node))
            kept.append(node)
    graph.ClearField("node")
    graph.node.extend(reversed(kept))


def _reads(node: Any) -> list[str]:
    """The body of a Loop or an If reads values of the graph around it."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _reads(each))]


def _gate_and_image(node: Any, producers: Mapping[str, Any], gates: Mapping[str, int]) -> list[str]:
    """The plain gate and the blocked image, if the node copies their product into the blocked layout."""
    if not _is_reorder(node, "ReorderInput") or node.input[0] not in gates:
        return []
    product, position = producers[node.input[0]], gates[node.input[0]]
    if product.op_type != "Mul":
        return []
    copy = producers.get(product.input[1 - position])
    return [product.input[position], copy.input[0]] if copy and _is_reorder(copy, "ReorderOutput") else []


def _is_reorder(node: Any, op: str) -> bool:
    if node is None or (node.domain, node.op_type) != (_BLOCKED, op):
        return False
    return not any(attribute.name == "channels_last" and attribute.i for attribute in node.attribute)
