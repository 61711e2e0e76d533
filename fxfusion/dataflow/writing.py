"""Turns an edited graph back into an ordinary GraphModule that is called as its source was."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from fxfusion.dataflow.guarded import guarded
from fxfusion.dataflow.modes import modes_of_layers
from fxfusion.dataflow.reading import LayerCall, Source
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph, create_node
from fxfusion.ir.meta import SOURCE_KEYS
from fxfusion.runtime.emit import Emitter
from fxfusion.runtime.module import OptimizedModule
from fxfusion.shapes.propagation import complete
from fxfusion.support.module_copies import structural_copy
from fxfusion.support.safe_code import is_misspelt, made_safe


class Writer(Emitter):
    """An edit may change types, so layouts and aliases are left as they come out."""

    def __init__(self, graph: Graph, layers: Iterable[LayerCall] = ()) -> None:
        super().__init__(graph)
        self.layers = {layer.nodes[-1]: layer for layer in layers if _is_intact(layer, graph)}

    def body(self) -> list[fx.Node]:
        """The nodes to emit: all but those that a restored layer call stands for."""
        hidden = {node for layer in self.layers.values() for node in layer.nodes[:-1]}
        kept = [node for node in self.graph.fx.nodes if node not in hidden]
        read = {operand for node in kept for operand in self._read_by(node)}
        return [node for node in kept if effects.is_call(node) or (node.op == "get_attr" and node in read)]

    def finish(self, result: Any) -> fx.Node:
        operands = [self.emitted[node] for node in effects.nodes_in(result)]
        output = create_node(self.fx, "output", "output", (self._substitute(result, operands),), {}, None)
        if operands and all("val" in node.meta for node in operands):
            output.meta["val"] = fx.map_arg(output.args[0], lambda node: node.meta["val"])
        return output

    def plain_module(self, attributes: dict[str, Any], class_name: str = "GraphModule") -> fx.GraphModule:
        """Saved, it needs fxfusion only if it has a name that fx cannot spell."""
        return fx.GraphModule(attributes, made_safe(self.fx) if is_misspelt(self.fx) else self.fx, class_name)

    def _read_by(self, node: fx.Node) -> list[fx.Node]:
        layer = self.layers.get(node)
        return [effects.operands(layer.reader)[layer.position]] if layer else effects.operands(node)

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        return [self.emitted[operand] for operand in self._read_by(node)]

    def _emit(self, node: fx.Node) -> fx.Node:
        if (layer := self.layers.get(node)) is None:
            return super()._emit(node)
        self.attributes[layer.path] = layer.module
        call = create_node(self.fx, "call_module", layer.path, tuple(self._operands(node)), {}, layer.name)
        call.meta = {key: node.meta[key] for key in ("val", *SOURCE_KEYS) if key in node.meta}
        return call


def _is_intact(layer: LayerCall, graph: Graph) -> bool:
    inside = set(layer.nodes)
    return (
        layer.reader in graph
        and layer.nodes[-1] in graph
        and all(user in inside for node in layer.nodes[:-1] for user in node.users)
        and _operands_are_its_own(layer, inside)
    )


def _operands_are_its_own(layer: LayerCall, inside: set[fx.Node]) -> bool:
    """False if an edit has put something new between two of the layer's nodes."""
    given = effects.operands(layer.reader)[layer.position]
    own = {id(tensor) for tensor in (*layer.module.parameters(), *layer.module.buffers())}
    return all(
        source in inside or source is given or id(source.meta.get("attribute")) in own
        for node in layer.nodes
        for source in node.all_input_nodes
    )


def write(source: Source, share_weights: bool) -> fx.GraphModule:
    graph, old = source.graph, source.module
    if graph.inference is not None:
        complete(graph)
    writer = Writer(graph, source.layers)
    writer.run(graph.placeholders, writer.body())
    writer.finish(source.result).type = old.graph.output_node().type
    for new, declared in zip(writer.fx.find_nodes(op="placeholder"), old.graph.find_nodes(op="placeholder")):
        new.target, new.args, new.type = declared.target, declared.args, declared.type
    attributes = _own_attributes(writer.attributes, share_weights)
    if isinstance(old, OptimizedModule):
        # Its graph holds only for the inputs that it was built for, so the checks on them stay.
        packed = {id(tensor): name for name, tensor in old.packed.items()}
        for path, held in writer.attributes.items():
            if id(held) in packed:
                attributes[path] = old.packed.recipe(packed[id(held)])
        state = vars(old)["_python_state"]
        return OptimizedModule(
            attributes, writer.fx, old.interface, training=old.training, python_state=state
        )
    writer.fx.set_codegen(copy.copy(old.graph._codegen))
    result = writer.plain_module(attributes, type(old).__name__)
    result.meta["rewritten"] = True
    source.built_for.modes |= _stuck_modes(source, writer)
    result = guarded(result, source.built_for)
    for module in result.modules():
        if module is result or type(module) is nn.Module:
            module.training = old.training
    return result


def _stuck_modes(source: Source, writer: Writer) -> dict[bool, str]:
    held = [each for each in writer.attributes.values() if isinstance(each, nn.Module)]
    kept = {part for module in held for part in module.modules()}
    # A layer that is called twice may have only one of its calls left.
    kept -= {layer.module for layer in source.layers if layer.nodes[-1] not in writer.layers}
    restored = {node for layer in writer.layers.values() for node in layer.nodes}
    has_effects = any(node not in restored for node in source.graph.barriers)
    return modes_of_layers(
        (each for each in source.module.named_modules() if each[1] not in kept), has_effects
    )


def _own_attributes(attributes: dict[str, Any], share_weights: bool) -> dict[str, Any]:
    """Modules are always copied, so that a change of mode or a later edit does not reach the source."""
    memo: dict[Any, Any] = {}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if share_weights or tensor.is_mkldnn else copy.deepcopy(tensor, memo)

    def convert(held: Any) -> Any:
        if isinstance(held, fx.GraphModule):
            # A structural copy would share the graph, and the class that holds its code.
            shared = {id(each): own(each) for each in (*held.parameters(), *held.buffers())}
            return copy.deepcopy(held, shared)
        if isinstance(held, nn.Module):
            return structural_copy(held, own)
        return own(held) if isinstance(held, torch.Tensor) else held

    return {path: convert(held) for path, held in attributes.items()}
