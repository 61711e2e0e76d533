"""Copies the rewrites of a stretch into Inductor's graph. A node that no rewrite touched stays as it is."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import fx

from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.desc import same_strides
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.meta import SOURCE_KEYS
from fxfusion.rewriting.records import AppliedRewrite
from fxfusion.shapes import layouts
from fxfusion.torch_compile.inserting import Inserter
from fxfusion.torch_compile.recorded_stretch import Name, RecordedStretch, Trace


def write_back(stretch: RecordedStretch, inserter: Inserter, rewrites: Sequence[AppliedRewrite]) -> None:
    if rewrites:
        _WriteBack(stretch, inserter, rewrites).run()


class _WriteBack:
    """``original`` is a node of Inductor's graph throughout, and ``node`` one of the stretch."""

    def __init__(
        self, stretch: RecordedStretch, inserter: Inserter, rewrites: Sequence[AppliedRewrite]
    ) -> None:
        self.stretch, self.inserter = stretch, inserter
        self.alive = {node.name: node for node in stretch.graph.fx.nodes}
        # A version that has gone with its write was read only for its type.
        self.successors = stretch.earlier | {
            old: new for rewrite in rewrites for old, new in rewrite.outputs if old != new
        }
        self.carriers: dict[str, Any] = {}  # what holds each value of the stretch in Inductor's graph
        for original, trace in stretch.traces.items():
            if isinstance(trace.result, Name):
                self.carriers.setdefault(trace.result, original)
        self.kept = {o: trace for o, trace in stretch.traces.items() if trace.made and self._is_intact(trace)}
        self.owners: dict[str, fx.Node] = {
            name: original for original, trace in self.kept.items() for name in trace.made
        }
        self.carriers = {name: o for name, o in self.carriers.items() if name in self.owners} | stretch.inputs
        self.stale: dict[fx.Node, None] = {}  # originals that are gone, and those that only pass them on
        for original, trace in stretch.traces.items():
            if original not in self.kept and (trace.made or any(s in self.stale for s in trace.reads)):
                self.stale[original] = None
        # A write that is now made elsewhere takes all later versions of its tensor along.
        earlier = {x.made[-1]: x.overwritten for x in stretch.traces.values() if x.made} | stretch.earlier
        self.moved: set[str] = set()
        for name in stretch.nodes:
            if (name not in self.owners and name not in stretch.inputs) or earlier.get(name) in self.moved:
                self.moved.add(name)
        self.contents: dict[Any, fx.Node] = {}  # by a call that runs on copies and its operand
        self.restored: dict[Any, fx.Node] = {}

    def _is_intact(self, trace: Trace) -> bool:
        """True if an original can go on computing what it was recorded as."""
        if not all(name in self.alive for name in trace.made):
            return False
        nodes = [self.alive[name] for name in trace.made]
        inner = [
            node
            for node in nodes
            if node.name not in self.carriers and "fixed" not in node.meta and not _is_alias(node)
        ]
        if any(user not in nodes for node in inner for user in node.users):
            return False
        if trace.overwritten is None or not all(map(effects.is_pure, nodes)):
            return True
        return _may_overwrite(nodes[-1], self.alive[self._successor(trace.overwritten)])

    def run(self) -> None:
        stretch = self.stretch
        nodes = [node for node in stretch.graph.fx.nodes if node.op not in ("placeholder", "output")]
        # Each node goes in front of the first original that the stretch has after it.
        anchors, anchor = {}, stretch.end
        for node in reversed(nodes):
            if self._ends_original(node):
                anchor = min(anchor, self.owners[node.name])
            anchors[node] = anchor
        for node in nodes:
            with stretch.host.inserting_before(anchors[node]):
                self.inserter.marks = {k: node.meta[k] for k in (*SOURCE_KEYS, "origin") if k in node.meta}
                if _is_alias(node) and (whole := node.all_input_nodes[0].name) in self.carriers:
                    self.carriers[node.name] = self.carriers[whole]
                if self._ends_original(node):
                    self._keep(self.owners[node.name], anchors[node])
                elif versions.is_update(node):
                    if (key := (node.args[1], node.args[0])) in self.contents:
                        self.carriers[node.name] = self.contents[key]
                elif node.name not in self.owners and not (node.op == "get_attr" and self._is_inner(node)):
                    self.carriers[node.name] = self._insert(node, anchors[node])
        with stretch.host.inserting_before(stretch.end):
            self._return()
        for original in reversed(self.stale):
            if original.users and stretch.traces[original].overwritten:
                original.replace_all_uses_with(original.all_input_nodes[0])  # only its sizes are still read
            if not original.users:
                stretch.host.erase_node(original)

    def _is_inner(self, node: fx.Node) -> bool:
        return node.name in self.stretch.nodes and all(user.name in self.owners for user in node.users)

    def _ends_original(self, node: fx.Node) -> bool:
        return node.name in self.owners and self.kept[self.owners[node.name]].made[-1] == node.name

    def _keep(self, original: fx.Node, anchor: fx.Node) -> None:
        changes = {
            source: self._current(read, anchor)
            for source, read in self.kept[original].reads.items()
            if self._has_changed(source, read)
        }
        _substitute(original, changes)
        _hoist(original, anchor)

    def _has_changed(self, source: fx.Node, read: Any) -> bool:
        names = [leaf for leaf in leaves(read) if isinstance(leaf, Name)]
        return source in self.stale or any(
            name in self.moved or name not in self.stretch.nodes for name in names
        )

    def _current(self, read: Any, anchor: fx.Node) -> Any:
        """What now holds a value that an original read, in the layout that it had."""

        def current(leaf: Any) -> Any:
            if not isinstance(leaf, Name):
                return self.inserter.size(leaf)
            carrier = self.carriers[self._successor(leaf)]
            _hoist(carrier, anchor)
            return self._laid_out(carrier, self.stretch.vals[leaf])

        return map_leaves(read, current)

    def _successor(self, name: str) -> str:
        while name not in self.alive:
            name = self.successors[name]
        return name

    def _laid_out(self, carrier: Any, wanted: Any) -> Any:
        actual = self.inserter.val(carrier) if isinstance(carrier, fx.Node) else None
        if not (torch.is_tensor(actual) and torch.is_tensor(wanted)) or same_strides(actual, wanted):
            return carrier
        key = carrier, id(wanted)
        if key not in self.restored:
            self.restored[key] = layouts.restore(carrier, wanted, self._call)
        return self.restored[key]

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self.inserter.call("call_function", op, args, kwargs)

    def _insert(self, node: fx.Node, anchor: fx.Node) -> Any:
        if node.op == "get_attr":
            return self.inserter.constant(node.meta["attribute"])
        carriers = [self.carriers[operand.name] for operand in effects.operands(node)]
        for carrier in effects.nodes_in(carriers):
            _hoist(carrier, anchor)
        if node.target is operator.getitem and isinstance(carriers[0], (tuple, list)):
            return carriers[0][cast(int, node.args[1])]
        wanted = node.meta.get("operand_layouts") or [None] * len(carriers)
        operands = map(self._laid_out, carriers, wanted)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(operands))
        if "on_copies" in node.meta:
            result, contents = self.inserter.call_on_copies(node.target, args, kwargs)  # type: ignore[arg-type]
            self.contents |= {(node, old): new for old, new in zip(effects.declared_writes(node), contents)}
            return result
        result = self.inserter.call(node.op, node.target, args, kwargs)
        return self._laid_out(result, node.meta.get("val")) if "keeps_layout" in node.meta else result

    def _return(self) -> None:
        stretch, output = self.stretch, self.stretch.graph.output
        results = effects.operands(output)
        owners = Counter(buffer for result in results for buffer in aliasing.buffers(result))
        # Results that a pass cut from one buffer must not reach the caller that way.
        shared = {
            result.name
            for result, own in zip(results, output.meta["own_memory"])
            if own and any(owners[buffer] > 1 for buffer in aliasing.buffers(result))
        }
        for original, read in stretch.returned.items():
            if self._has_changed(original, read):
                current = self._current(read, stretch.end)
                if isinstance(read, Name) and self._successor(read) in shared:
                    current = self._call(torch.ops.aten.clone.default, current)
                for user in [user for user in original.users if user >= stretch.end]:
                    _substitute(user, {original: current})


def _is_alias(node: fx.Node) -> bool:
    return versions.is_update(node) and "views_of" in node.meta


def _may_overwrite(node: fx.Node, operand: fx.Node) -> bool:
    """True if a call that was recorded as pure can still write to its operand, as its original does."""
    roots = aliasing.roots(operand)
    if any(aliasing.is_external(aliasing.buffer_of(root)) for root in roots):
        return False
    expanded = 0 in getattr(operand.meta.get("val"), "stride", tuple)()
    return not expanded and all(user <= node for view in aliasing.views(roots) for user in view.users)


def _substitute(original: fx.Node, changes: dict[fx.Node, Any]) -> None:
    if changes:
        original.args, original.kwargs = fx.map_arg(
            (original.args, original.kwargs), lambda n: changes.get(n, n)
        )


def _hoist(original: fx.Node, anchor: fx.Node) -> None:
    """Moves a node in front of the anchor, with the sizes and items that it is computed from."""
    if original > anchor:
        for source in original.all_input_nodes:
            _hoist(source, anchor)
        anchor.prepend(original)
