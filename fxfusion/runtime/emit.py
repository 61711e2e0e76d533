"""Turns a graph into one that runs: sizes become nodes, and observable layouts and aliases are restored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.recorder import Slot
from fxfusion.errors import InferShapeError
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.desc import has_order, same_strides
from fxfusion.ir.graph import Graph, create_node
from fxfusion.ir.literals import SYMBOLIC, exact_key, map_leaves
from fxfusion.ir.meta import SOURCE_KEYS
from fxfusion.ir.ops import parameters
from fxfusion.ir.overlap import check_apart
from fxfusion.runtime.module import LazyModule, OptimizedModule
from fxfusion.shapes import layouts, queries
from fxfusion.shapes.symbols import evaluate, example_value, solve_linear
from fxfusion.support.torch_internals import OpOverload

aten = torch.ops.aten
_KEPT_META = ("val", "origin", *SOURCE_KEYS)


class Emitter:
    """With ``example_sizes``, dynamic sizes are fixed at the example's, so no input needs to supply them.

    With ``is_lazy``, the module and those of its fused groups may well never be called.
    """

    def __init__(self, graph: Graph, example_sizes: bool = False, is_lazy: bool = False) -> None:
        self.graph = graph
        self.example_sizes = example_sizes
        self._is_lazy = is_lazy
        self.fx = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.emitted: dict[fx.Node, fx.Node] = {}
        self._sizes: dict[Any, Any] = {}
        self._symbols: dict[Any, fx.Proxy] = {}
        self._restored: dict[Hashable, fx.Node] = {}
        self._copies: dict[
            Any, fx.Node
        ] = {}  # what a call that runs on copies has written in an operand's place
        self._unsure: set[fx.Node] = set()
        self._laid_out = queries.inputs_to_lay_out(graph)

    def run(self, inputs: Iterable[fx.Node], nodes: Iterable[fx.Node]) -> None:
        """Emits ``nodes``, which may read ``inputs`` and each other."""
        for node in inputs:
            self.emitted[node] = self._create(node, "placeholder", node.name, (), {})
        for node in nodes:
            if versions.is_update(node):
                whole = node.all_input_nodes[0]
                self.emitted[node] = self._copies.get((node.args[1], whole), self.emitted[whole])
            else:
                self.emitted[node] = self._emit(node)

    def whole(self) -> list[Any]:
        """Emits the whole graph but for its output node, and gives the flat outputs."""
        graph = self.graph
        self._unsure = layouts.unsure_nodes(graph.fx.nodes)
        self.run(graph.placeholders, ())
        if inputs := sorted({node for pair in graph.apart for node in pair}):
            places = {node: place for place, node in enumerate(inputs)}
            pairs = tuple(sorted({tuple(sorted(map(places.__getitem__, pair))) for pair in graph.apart}))
            self.fx.call_function(
                check_apart, ([*map(self.emitted.get, inputs)], tuple(x.name for x in inputs), pairs)
            )
        self.run((), [node for node in graph.fx.nodes if node.op not in ("placeholder", "output")])
        results = effects.operands(graph.output)
        owners = Counter(buffer for result in results for buffer in aliasing.buffers(result))
        own_memory = graph.output.meta.get("own_memory") or [False] * len(results)
        emitted = []
        for result, operand, own in zip(results, self._operands(graph.output), own_memory):
            # Results that a pass cut from one buffer must not reach the caller that way.
            if own and any(owners[buffer] > 1 for buffer in aliasing.buffers(result)):
                operand = self._call(aten.clone.default, operand)
            emitted.append(operand)
        return list(self._substitute(graph.output.args[0], emitted))

    def module(self, outputs: Any) -> OptimizedModule:
        """A module that takes the flat inputs unchecked."""
        create_node(self.fx, "output", "output", (outputs,), {}, None)
        return (LazyModule if self._is_lazy else OptimizedModule)(self.attributes, self.fx)

    def _create(self, source: fx.Node, op: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
        node = create_node(self.fx, op, target, tuple(args), kwargs, source.name)
        meta = source.meta
        node.meta.update({key: meta[key] for key in _KEPT_META if key in meta})
        return node

    def _call(self, op: Any, operand: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        node = create_node(self.fx, "call_function", op, (operand, *args), kwargs, None)
        node.meta = {key: item for key, item in operand.meta.items() if key != "val"}
        if self.graph.inference and "val" in operand.meta and not effects.nodes_in(args):
            node.meta["val"], _ = self.graph.inference.infer(
                op, (operand.meta["val"], *args), kwargs, {}, may_guard=False
            )
        return node

    def _emit(self, node: fx.Node) -> fx.Node:
        op, target = node.op, node.target
        if op in ("get_attr", "call_module"):
            held = node.meta["attribute"]
            if isinstance(held, Graph):
                body = Emitter(held, self.example_sizes, self._is_lazy and "fused" in node.meta)
                results = tuple(body.whole())
                held = body.module(results[0] if "fused" in node.meta and len(results) == 1 else results)
            self.attributes[str(target)] = held
        operands = self._operands(node)
        for place, source in enumerate(effects.operands(node)) if "on_copies" in node.meta else ():
            if source in effects.declared_writes(node) and (node, source) not in self._copies:
                operands[place] = self._copies[node, source] = self._call(aten.clone.default, operands[place])
        if "as_written" in node.meta:
            op, target, written = node.meta["as_written"]
            args, kwargs = map_leaves(
                written, lambda leaf: operands[leaf] if isinstance(leaf, Slot) else self._literal(leaf)
            )
        else:
            args, kwargs = self._substitute((_without_defaults(node), node.kwargs), operands)
        result = self._create(node, op, target, args, kwargs)
        if node.meta.get("dtype_of_input"):
            result = self._call(aten.type_as.default, result, operands[0])
        if node.meta.get("keeps_layout") == "restore":
            result = layouts.restore(result, node.meta["val"], self._call)
        return result

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        operands = effects.operands(node)
        emitted = [self.emitted[operand] for operand in operands]
        for index, wanted in enumerate(node.meta.get("operand_layouts", ())):
            actual = operands[index].meta.get("val")
            if (
                torch.is_tensor(wanted)
                and torch.is_tensor(actual)
                and actual.ndim == wanted.ndim
                and (not same_strides(wanted, actual) or self._needs_checking(operands[index]))
            ):
                key = emitted[index], id(wanted)
                if key not in self._restored or self.graph.written:
                    self._restored[key] = layouts.restore(emitted[index], wanted, self._call)
                emitted[index] = self._restored[key]
        if (query := queries.query_of(node)) is not None:
            emitted[0] = self._safe_query(query, emitted[0])
        return emitted

    def _safe_query(self, query: fx.Node, emitted: fx.Node) -> fx.Node:
        val = query.meta["val"]
        if not layouts.has_own_rows(val):
            return self._call(aten.contiguous.default, emitted)
        is_known = queries.inputs_behind(query) <= self._laid_out
        return emitted if is_known else layouts.restore(emitted, val, self._call)

    def _needs_checking(self, operand: fx.Node) -> bool:
        """Restoring a dense layout that is right already gives the same tensor, at no cost."""
        if operand not in self._unsure or not self.graph.pinned.isdisjoint(aliasing.buffers(operand)):
            return False
        return has_order(operand.meta["val"], layouts.axis_order(operand.meta["val"]))

    def _substitute(self, tree: Any, operands: list[fx.Node]) -> Any:
        remaining = iter(operands)
        return map_leaves(
            tree, lambda leaf: next(remaining) if isinstance(leaf, fx.Node) else self._literal(leaf)
        )

    def _literal(self, leaf: Any) -> Any:
        if not isinstance(leaf, SYMBOLIC):
            return leaf
        if self.example_sizes:
            return example_value(leaf)
        expression = leaf.node.expr
        if expression not in self._sizes:
            size = evaluate(expression, {symbol: self._symbol(symbol) for symbol in expression.free_symbols})
            if isinstance(size, fx.Proxy):
                size = size.node
                size.meta.setdefault("val", leaf)
            self._sizes[expression] = size
        return self._sizes[expression]

    def _symbol(self, symbol: Any) -> fx.Proxy:
        """Reads a symbol off the first input that has it as a size."""
        if symbol in self._symbols:
            return self._symbols[symbol]
        for node in self.fx.find_nodes(op="placeholder"):
            val = node.meta.get("val")
            for axis, size in enumerate(val.shape if isinstance(val, torch.Tensor) else [val]):
                linear = solve_linear(size.node.expr) if isinstance(size, SYMBOLIC) else None
                if linear and linear[0] == symbol:
                    read = (
                        self.fx.call_function(aten.sym_size.int, (node, axis))
                        if torch.is_tensor(val)
                        else node
                    )
                    read.meta["val"] = size
                    proxy: Any = fx.Proxy(read, fx.proxy.GraphAppendingTracer(self.fx))
                    self._symbols[symbol] = (
                        proxy if linear[1:] == (1, 0) else (proxy - linear[2]) // linear[1]
                    )
                    return self._symbols[symbol]
        raise InferShapeError(f"The dynamic size {symbol} cannot be read from any input")


def _without_defaults(node: fx.Node) -> tuple[Any, ...]:
    args = node.args
    if isinstance(node.target, OpOverload):
        declared = parameters(node.target)
        while (
            args
            and (last := declared[len(args) - 1]).has_default
            and exact_key(args[-1]) == exact_key(last.default)
        ):
            args = args[:-1]
    return args
