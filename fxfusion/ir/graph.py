"""An fx graph with the indexes that keep matching and checking local."""

from __future__ import annotations

import bisect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import torch
from torch import fx

from fxfusion.ir import aliasing, effects
from fxfusion.ir.constants import has_data
from fxfusion.ir.literals import map_leaves
from fxfusion.ir.ops import op_name, target_name
from fxfusion.ir.traits import Family, op_types
from fxfusion.ir.value import Value
from fxfusion.support.torch_internals import storage_id


class Inference(Protocol):
    """What gives a graph's nodes their fake values. ``ShapeInference`` is the one implementation."""

    symbols: Any
    mode: Any
    borrowed: bool

    @property
    def is_dynamic(self) -> bool: ...

    def fake(self, val: Any) -> Any: ...

    def empty(self, shape: Any, strides: Any, dtype: torch.dtype, device: Any) -> torch.Tensor: ...

    def dense(self, shape: Any, order: Any, dtype: torch.dtype, device: Any) -> torch.Tensor: ...

    def infer(
        self, function: Any, args: Any, kwargs: Any, autocast: Any, may_guard: bool
    ) -> tuple[Any, bool]: ...

    def with_sizes(self, tree: Any, sizes: Any) -> Any: ...


class Graph:
    """What ``FusionBasePass.run`` gets. Passes read ``nodes``, ``find``, ``inputs`` and ``outputs``.

    Calls to registered ops have every positional argument filled in. Dynamic sizes stand in the arguments as
    ``SymInt``s and become nodes only when a module is built, so they never tie a value to an outside user.
    """

    def __init__(
        self, inference: Inference | None, frozen: bool = False, parent: Graph | None = None
    ) -> None:
        self.fx = fx.Graph()
        self.fx.fxfusion_graph = weakref.ref(self)  # type: ignore[attr-defined]
        self.inference = inference
        self.frozen = frozen
        self.parent = parent
        self.autocast: dict[str, torch.dtype] = dict(parent.autocast) if parent else {}
        self.functional: bool = bool(parent and parent.functional)  # Inductor has made all writes pure
        self.has_versions = False  # see ir.versions
        self.closed_to: frozenset[str] = parent.closed_to if parent else frozenset()  # passes that stay out
        self.trains: bool = bool(parent and parent.trains)  # a gradient may be taken through it
        self.session: Any = None  # the pass at work, as a rewriting Session
        self.sealed = False  # until then, it is not known which tensors get written
        self.output: fx.Node
        self.placeholders: list[fx.Node] = []
        self.barriers: list[fx.Node] = []  # nodes with side effects or random draws, in order
        self.written: set[Hashable] = set()
        self.pinned: set[Hashable] = set()  # buffers whose aliases and strides can be observed
        self.examples: dict[fx.Node, Any] = {}  # for the inputs of a whole model
        self.apart: dict[tuple[fx.Node, fx.Node], None] = {}  # inputs that a rewrite took not to overlap
        self.stale: set[fx.Node] = set()  # nodes whose strides changed since their users were inferred
        self.attribute_names: set[str] = set()
        self.viewed_bytes: Counter[int] = Counter()  # of each storage, by all the stored tensors together
        # What analyses have found, for bodies too. It is dropped once a pass that changed the graph is done.
        self.findings: dict[Hashable, Any] = parent.findings if parent else {}
        self._by_op: dict[str, dict[fx.Node, None]] = defaultdict(dict)
        self._attributes: dict[Hashable, fx.Node] = {}
        self._values: dict[fx.Node, Value] = {}

    @staticmethod
    def owning(node: fx.Node) -> Graph | None:
        """None for a node of an ordinary fx graph."""
        return getattr(node.graph, "fxfusion_graph", lambda: None)()

    @property
    def nodes(self) -> list[Value]:
        """Every call, in the order in which they run."""
        return [self.value(node) for node in self.fx.nodes if effects.is_call(node)]

    @property
    def inputs(self) -> list[Value]:
        return [self.value(node) for node in self.placeholders]

    @property
    def outputs(self) -> list[Value]:
        return [self.value(node) for node in effects.operands(self.output)]

    def find(self, *ops: str | Callable[..., Any] | Family) -> list[Value]:
        """The calls to any of these ops or families of ops, in the order in which they run."""
        kinds = op_types(ops)
        found = {node for kind in kinds for node in self._by_op.get(kind.name, ()) if kind.accepts(node)}
        return [self.value(node) for node in sorted(found)]

    def calls(self, name: str | None) -> list[fx.Node]:
        """The nodes with this canonical op name, or all calls, in order."""
        if name is None:
            return [node for node in self.fx.nodes if effects.is_call(node)]
        return sorted(self._by_op.get(name, ()))

    def value(self, node: fx.Node) -> Value:
        if (known := self._values.get(node)) is None:
            known = self._values[node] = Value(node, self)
        return known

    def wrap(self, tree: Any) -> Any:
        """The same arguments, with a value in place of each node."""
        if isinstance(tree, fx.Node):
            return self.value(tree)
        return map_leaves(tree, lambda leaf: self.value(leaf) if isinstance(leaf, fx.Node) else leaf)

    def __contains__(self, node: fx.Node) -> bool:
        return node.graph is self.fx and not node._erased

    @property
    def knows_constants(self) -> bool:
        # Work done at once would not be cast the way the region casts it.
        return self.sealed and not self.autocast

    @property
    def active_session(self) -> Any:
        return self.session or (self.parent.active_session if self.parent else None)

    def with_bodies(self) -> Iterator[Graph]:
        """This graph, and the branches and regions nested in it."""
        yield self
        for node in sorted(x for x in self._by_op.get("get_attr", ()) if type(x.meta["attribute"]) is Graph):
            yield from node.meta["attribute"].with_bodies()

    def call_count(self) -> int:
        return sum(len(graph.calls(None)) for graph in self.with_bodies())

    def create(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        meta: dict[str, Any],
        name: str | None = None,
    ) -> fx.Node:
        """Adds a node at the graph's insertion point."""
        if name is None and op == "call_function":
            name = target_name(target).rpartition(":")[2].rpartition(".")[2]
        node = create_node(self.fx, op, target, args, kwargs, name)
        node.meta.update(meta)
        self._by_op[op_name(node)][node] = None
        if op == "placeholder":
            self.placeholders.append(node)
        elif op == "output":
            self.output = node
        elif not effects.is_pure(node):
            bisect.insort(self.barriers, node)
        return node

    def attribute(self, held: Any, name: str, fixed: bool) -> fx.Node:
        """The one node that reads this tensor or object. A fixed tensor never changes between calls."""
        key = _attribute_key(held)
        if key not in self._attributes:
            meta = {"attribute": held}
            if isinstance(held, torch.Tensor):
                meta["kind"] = "tensor"
                if self.inference:
                    meta["val"] = self.inference.fake(held)
                if fixed and has_data(held):
                    meta["fixed"] = True
                self._count_view(held, 1)
            target = self.unique_name(name)
            self._attributes[key] = self.create("get_attr", target, (), {}, meta, target.replace(".", "_"))
        return self._attributes[key]

    def _count_view(self, held: Any, sign: int) -> None:
        if has_data(held):
            self.viewed_bytes[storage_id(held)] += sign * held.nbytes

    def reader_of(self, held: Any) -> fx.Node | None:
        return self._attributes.get(_attribute_key(held))

    def unique_name(self, name: str) -> str:
        while name in self.attribute_names:
            name = f"{name}_{len(self.attribute_names)}"
        self.attribute_names.add(name)
        return name

    def erase(self, node: fx.Node) -> None:
        if not effects.is_pure(node):
            del self.barriers[bisect.bisect_left(self.barriers, node)]
        if node.op == "get_attr":
            del self._attributes[_attribute_key(node.meta["attribute"])]
            self._count_view(node.meta["attribute"], -1)
        del self._by_op[op_name(node)][node]
        self.fx.erase_node(node)
        self._values.pop(node, None)
        self.stale.discard(node)
        # Whoever still holds the node must not keep its tensors alive.
        node.meta.pop("attribute", None)
        node.meta.pop("computed", None)

    def release(self) -> None:
        """Lets go of the tensors of a graph that is done with. Its nodes form cycles, and would linger."""
        self.examples = {}
        for node in self.fx.nodes:
            node.meta.pop("attribute", None)
            node.meta.pop("computed", None)

    def erase_unused(self, candidates: list[fx.Node], collectives: bool = False) -> None:
        """Erases those of the candidates that nothing needs, and in turn what only they needed."""
        pending = list(candidates)
        while pending:
            node = pending.pop()
            if (
                node in self
                and not node.users
                and node.op not in ("placeholder", "output")
                and (effects.is_pure(node) or (collectives and effects.is_functional_collective(node)))
                and not (op_name(node) == "updated" and "views_of" in node.meta)  # a pattern may end there
            ):
                pending.extend(node.all_input_nodes)
                self.erase(node)

    def barriers_between(self, first: fx.Node, last: fx.Node) -> list[fx.Node]:
        """The barriers strictly between two nodes."""
        return self.barriers[
            bisect.bisect_right(self.barriers, first) : bisect.bisect_left(self.barriers, last)
        ]

    def find_writes(self) -> None:
        self.written = aliasing.written_buffers(self.barriers)
        self.sealed = True


def create_node(
    graph: fx.Graph, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None
) -> fx.Node:
    # Given to create_node, the arguments would be searched for SymInts, slowly, and warned about.
    node = graph.create_node(op, target, name=name)
    if args or kwargs:
        node._update_args_kwargs(args, kwargs)
    return node


def _attribute_key(held: Any) -> Hashable:
    if not has_data(held) or held.requires_grad:
        return id(held)
    return storage_id(held), held.storage_offset(), held.shape, held.stride(), held.dtype, held.is_conj()
