"""silu(x) = x * sigmoid(x), for the target "tape": a stand-in for an accelerator that has a few kernels.

It always holds. The target's compiler turns each region into a list of commands, and the rest falls back to `native`.

Try it with: fxfusion optimize cnn --pass-path passes --target tape
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_TARGET,
    CustomPassStage,
    DecomposePass,
    Reject,
    Target,
    TensorDesc,
    Value,
    ops,
)

KERNELS = (
    ops.RESHAPE | ops.TRANSPOSE | ops.SPLIT | ["conv2d", "linear", "add", "mul", "relu", "sigmoid", "mean"]
)


@REG_DECOMPOSE_PASS(["silu"], stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, default=False)
class SiLUAsProduct(DecomposePass):
    def replacement(self, node: Value) -> Any:
        return node["input"] * node["input"].sigmoid()


@dataclass(frozen=True)
class Register:
    name: str


def as_operand(argument: Any) -> Any:
    return Register(argument.name) if isinstance(argument, fx.Node) else argument


class Tape(nn.Module):
    """Each command names a register, the kernel that fills it, and its arguments. Torch plays the device's part."""

    def __init__(self, region: fx.GraphModule) -> None:
        super().__init__()
        graph = region.graph
        results: Any = graph.output_node().args[0]
        self.inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self.weights = {node.name: region.get_buffer(node.target) for node in graph.find_nodes(op="get_attr")}
        self.commands = [
            (node.name, node.target, map_aggregate((node.args, node.kwargs), as_operand))
            for node in graph.nodes
            if node.op == "call_function"
        ]
        self.results = [node.name for node in results]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        registers = self.weights | dict(zip(self.inputs, inputs))
        for name, kernel, arguments in self.commands:
            args, kwargs = map_aggregate(
                arguments, lambda x: registers[x.name] if isinstance(x, Register) else x
            )
            registers[name] = kernel(*args, **kwargs)
        return [registers[name] for name in self.results]


@REG_TARGET("tape")
class TapeTarget(Target):
    passes = [SiLUAsProduct]
    fallback = "native"
    tried_by_auto = False

    def supports(self, node: Value) -> Any:
        if node.op not in KERNELS:
            return Reject(f"the device has no kernel for {node.op}")
        return all(x.dtype == torch.float32 for x in node.inputs) or Reject("the device has only float32")

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> nn.Module:
        return Tape(region)
