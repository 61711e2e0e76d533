"""Writes a region as an ONNX model, one listed form for each call.

torch.onnx.export is not used: its forms for many ops ignore an argument or lose digits, and its optimiser takes a
constant near 0 or 1 for that number.
"""

from __future__ import annotations

import operator
from typing import Any

import onnx
import torch
from onnx import helper
from torch import fx

from fxfusion.ir.literals import leaves
from fxfusion.targets.onnxruntime.forms import write
from fxfusion.targets.onnxruntime.writer import CONTRIBUTED, ELEMENT_TYPES, Operand, Writer, require

OPSET = 20
IR_VERSION = 9
# A model is one protobuf message, of at most 2 GiB. The rest is left for its nodes.
MAX_WEIGHT_BYTES = 2_000_000_000


def to_onnx(region: fx.GraphModule) -> onnx.ModelProto:
    """Raises Refused if a call has no form, or if the weights are too large."""
    writer = Writer()
    inputs: list[str] = []
    operands: dict[fx.Node, Any] = {}
    fakes: dict[str, torch.Tensor] = {}

    def operand(source: Any, fake: torch.Tensor) -> Operand:
        source = source.source if isinstance(source, Operand) else source
        if isinstance(source, str):
            fakes.setdefault(source, fake)
            writer.offer_sizes(source, fake.shape)
        return Operand(source, fake)

    for node in region.graph.nodes:
        val = node.meta.get("val")
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(region)
            operands[node] = Operand(held, held)
        elif node.op == "placeholder":
            inputs.append(f"region_input_{len(inputs)}")
            operands[node] = operand(inputs[-1], val)
        elif node.target is operator.getitem:
            operands[node] = operands[node.args[0]][node.args[1]]
        elif node.op == "output" or not any(map(torch.is_tensor, leaves(val))):
            operands[node] = val  # a size, which the writer works out from its formula
        else:
            result = write(writer, node, operands.__getitem__)
            operands[node] = operand(result, val) if torch.is_tensor(val) else [*map(operand, result, val)]

    outputs: list[str] = []
    for node in leaves(region.graph.output_node().args):
        name = writer.name(operands[node])
        while name in outputs or name in inputs or name in writer.constants:
            name = writer.Identity(name)  # each result is a tensor of its own
        outputs.append(name)
        fakes[name] = operands[node].fake
    return _model(writer, inputs, outputs, fakes)


def _model(
    writer: Writer, inputs: list[str], outputs: list[str], fakes: dict[str, torch.Tensor]
) -> onnx.ModelProto:
    size = sum(tensor.numel() * tensor.element_size() for tensor in writer.constants.values())
    require(
        size <= MAX_WEIGHT_BYTES,
        f"its weights take {size:,} bytes, and an ONNX model holds at most {MAX_WEIGHT_BYTES:,}; use another target",
    )

    def described(names: list[str]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                name,
                ELEMENT_TYPES[fakes[name].dtype],
                [size if isinstance(size, int) else str(size) for size in fakes[name].shape],
            )
            for name in names
        ]

    nodes = [
        helper.make_node(call.op, call.inputs, call.outputs, domain=call.domain, **call.attributes)
        for call in writer.calls
    ]
    ends = {*inputs, *outputs}
    inner = described([name for name in fakes if name not in ends])
    model = helper.make_model(
        helper.make_graph(nodes, "region", described(inputs), described(outputs), value_info=inner),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIBUTED, 1)],
        ir_version=IR_VERSION,
    )
    for name, tensor in writer.constants.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(tensor.contiguous().numpy(force=True), name)
        )
    return model
