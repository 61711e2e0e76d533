"""Adds nodes to a graph and infers them, and knows which node each value and real tensor stands for."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import fx

from fxfusion.capturing import queries
from fxfusion.capturing.binding import NUMBERS, kind_of
from fxfusion.capturing.functions import is_harmless, is_torch_code
from fxfusion.errors import InferShapeError, Refused
from fxfusion.ir.constants import mark_if_computable, plain
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, map_leaves
from fxfusion.ir.ops import target_name
from fxfusion.ir.value import NotKnown, Value
from fxfusion.shapes.propagation import infer_node
from fxfusion.support.torch_internals import OpOverload

Role = Literal["model", "pattern", "replacement"]


class GraphWriter:
    def __init__(self, graph: Graph, role: Role) -> None:
        self.graph = graph
        self.role = role
        self.name: str | None = None
        self.source: dict[str, Any] = {}
        # By id: a tensor's name in the model, and if it is fixed.
        self.state: dict[int, tuple[str, bool]] = {}
        self.lifted: dict[fx.Node, fx.Node] = {}  # nodes of another graph, and the inputs that stand for them
        self.created: list[fx.Node] = []
        self._latest: dict[fx.Node, fx.Node] = {}  # after x.relu_(), later uses of x read that node

    def placeholder(self, name: str, val: Any = None, kind: str = "any") -> Value:
        meta = {"kind": kind} if val is None else {"val": val}
        return self.graph.value(self.graph.create("placeholder", name, (), {}, meta))

    def lift(self, outer: Value) -> fx.Node:
        """The input of this graph that stands for a value of the graph that is being rewritten."""
        if outer.node not in self.lifted:
            if outer.erased:
                raise Refused(f"{outer.name} was removed by an earlier rewrite")
            node = self.placeholder(outer.name, outer.node.meta.get("val"), kind_of(outer.node)).node
            node.meta["outer"] = outer
            if "fixed" in outer.node.meta:
                node.meta["fixed"] = True
            self.lifted[outer.node] = node
        return self.lifted[outer.node]

    def unwrap(self, item: Any) -> Any:
        """The node for a value or a real tensor. Literals stay as they are."""
        if isinstance(item, Value):
            node = item.node if item.graph is self.graph else self.lift(item)
        elif isinstance(item, torch.Tensor):
            node = self.tensor(item)
        else:
            if isinstance(item, SYMBOLIC):
                return self._size(item)
            return item
        while node in self._latest:
            node = self._latest[node]
        return node

    def _size(self, size: Any) -> Any:
        if size.node.expr.is_number:
            return size.node.pytype(size.node.expr)
        if size.node.hint is None:
            raise Refused(f"the size {size} depends on data")
        return size

    def tensor(self, held: torch.Tensor) -> fx.Node:
        trainable = isinstance(held, torch.nn.Parameter) and not self.graph.frozen
        name, fixed = self.state.get(id(held), ("constant", self.graph.frozen or self.role != "model"))
        if self.role != "model" and not trainable:
            held = plain(held).detach()
        return self.graph.attribute(held, name, fixed and not trainable)

    def undo(self, mark: int) -> None:
        """Erases what was recorded since ``created`` had this length."""
        for node in reversed(self.created[mark:]):
            for source in node.all_input_nodes:
                if self._latest.get(source) is node:
                    del self._latest[source]
            self.graph.erase(node)
        del self.created[mark:]

    @contextmanager
    def writes_undone(self) -> Iterator[None]:
        """After an optional step of a pattern, a value that the step wrote to is as it was before."""
        latest = dict(self._latest)
        yield
        self._latest = latest

    def foreign(self, op: str, target: Any, args: Any, kwargs: Any, held: Any = None) -> Any:
        """Adds a call that is outside the vocabulary."""
        args, kwargs = map_leaves((args, kwargs), self.unwrap)
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        meta: dict[str, Any] = {"kind": queries.foreign_kind(target, args)}
        if op == "call_module":
            meta |= {"opaque": True, "attribute": held}
        elif op == "call_function" and is_harmless(target):
            if (
                name.startswith("i")
                and hasattr(operator, name[1:])
                and kind_of(args[0]) not in NUMBERS | {"ints"}
            ):
                meta["opaque"] = True
        elif name.endswith("_") or any(
            kwargs.get(key) not in (None, False) for key in ("out", "inplace", "max_norm")
        ):
            meta["opaque"] = True
        elif op == "call_method" and hasattr(torch.Tensor, name) and name not in ("numpy", "backward"):
            meta |= {"random": True} if name in ("bernoulli", "multinomial") else {}
        elif is_torch_code(target):
            meta["random"] = True  # it might be, and this keeps it in its place
        else:
            meta["opaque"] = True
        if self.role == "pattern" and meta["kind"] in ("any", "tensor") and target is not operator.getitem:
            kinds = ", ".join(kind_of(arg) for arg in (*args, *kwargs.values()))
            raise NotKnown(
                f"{name}({kinds}) is not an op that can be matched without shapes. Annotate parameters that are "
                "not tensors (dim: int, eps: float), or call the torch.ops.aten op."
            )
        return self.add(op, target, args, kwargs, meta)

    def add(self, op: str, target: Any, args: Any, kwargs: Any, meta: dict[str, Any]) -> Any:
        """Adds a node and infers it. A call with several results gives one value for each."""
        node = self.graph.create(op, target, args, kwargs, meta | self.source, self.name)
        self.created.append(node)
        try:
            infer_node(self.graph, node, may_guard=self.role == "model")
        except InferShapeError:
            # A model's node may yet be rewritten; InferShape reports it if it is not.
            if self.role != "model":
                raise
        if self.role == "replacement":
            mark_if_computable(node)  # so that .constant sees through a chain of new calls
        val = node.meta.get("val")
        several = isinstance(val, (tuple, list)) and (isinstance(target, OpOverload) or "bodies" in meta)
        count = len(val) if several else queries.result_count(node)  # type: ignore[arg-type]
        if count is None:
            return self.graph.value(node)
        items = [
            self.add("call_function", operator.getitem, (node, i), {}, {"kind": "tensor"})
            for i in range(count)
        ]
        fields = getattr(torch.return_types, target_name(target), None)
        return fields(items) if isinstance(fields, type) and count > 1 else tuple(items)

    def wrap(self, tree: Any) -> Any:
        return self.graph.wrap(tree)

    def finish(self, outputs: list[Any]) -> None:
        """Ends the graph with a flat list of outputs."""
        self.graph.create("output", "output", (tuple(map(self.unwrap, outputs)),), {}, {})
