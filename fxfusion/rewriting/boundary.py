"""A set of nodes, and the values that cross its edge."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import fx

from fxfusion.errors import ConfigError, Refused
from fxfusion.ir import effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.value import Value
from fxfusion.patterns.match import Match
from fxfusion.support.torch_internals import OpOverload


class SubgraphBoundary:
    """``inputs`` are the values that the nodes read from outside, in the order of first use. ``outputs`` are the
    nodes that are read from outside, in the order given. A node with several results stands for all of them.

    Either list can be given instead, to choose its order.
    """

    # Set where the match starts before the nodes that are replaced: only later writes can change what it read.
    reads_since: fx.Node | None = None
    staying: Collection[fx.Node] = ()  # matched nodes that others read, and that are not replaced
    effects: Collection[fx.Node] = ()  # the members whose writes or other effects the pass has named
    may_return_writes = (
        False  # the replacement may give their new contents after its outputs, and not write them
    )
    # The last versions of written operands that the replacement need not return, each with its operand.
    written: Mapping[fx.Node, fx.Node] = MappingProxyType({})

    def __init__(
        self,
        nodes: Iterable[Value],
        inputs: Sequence[Value] | None = None,
        outputs: Sequence[Value] | None = None,
    ) -> None:
        given = list(dict.fromkeys(map(_as_value, [nodes] if isinstance(nodes, (Value, fx.Node)) else nodes)))
        if not given or not all(isinstance(value, Value) and effects.is_call(value.node) for value in given):
            raise ConfigError(
                "A SubgraphBoundary takes one or more calls, as graph.nodes and graph.find() give them"
            )
        self.graph = graph = given[0].graph
        members = {part: None for value in given for part in (value.node, *result_items(value.node))}
        self.members = sorted(members)
        if inputs is None:
            read = {
                source: None
                for node in self.members
                for source in node.all_input_nodes
                if source not in members
            }
            inputs = [graph.value(source) for source in read]
        if outputs is None:
            outputs = [
                graph.value(node) for node in members if any(user not in members for user in node.users)
            ]
        self.inputs = list(inputs)
        self.outputs = list(outputs)

    @property
    def nodes(self) -> list[Value]:
        return [self.graph.value(node) for node in self.members]

    @property
    def matched(self) -> set[fx.Node]:
        return {*self.members, *self.staying}

    @property
    def root(self) -> fx.Node:
        """The node that reports and errors name."""
        last = versions.writer_of(self.outputs[-1].node if self.outputs else self.members[-1])
        is_item = last.target is operator.getitem and last.args and last.args[0] in self.members
        return last.args[0] if is_item else last  # type: ignore[return-value]

    def pair_with(self, results: list[object]) -> list[tuple[fx.Node, object]]:
        """Each output node with its new value. An output with several results takes as many of them."""
        pairs: list[tuple[fx.Node, object]] = []
        taken = 0
        for output in self.outputs:
            items = result_items(output.node)
            if not items:
                pairs += [(output.node, result) for result in results[taken : taken + 1]]
                taken += 1
                continue
            val = output.node.meta.get("val")
            count = len(val) if val is not None else len(results) - taken
            mine = results[taken : taken + count]
            if len(mine) == count:
                pairs += [(item, mine[item.args[1]]) for item in items]  # type: ignore[index]
            taken += count
        if self.may_return_writes and len(results) > taken:
            pairs += zip(changed := sorted(filter(versions.is_update, self.root.users)), results[taken:])
            taken += len(changed)
        if taken != len(results):
            raise Refused(
                f"the replacement gives {len(results)} outputs where the matched nodes give {taken}"
            )
        return pairs


def boundary_of(matched: Match | Value | SubgraphBoundary) -> SubgraphBoundary:
    if isinstance(matched, Match):
        replaced = matched.replaced
        boundary = SubgraphBoundary(replaced, matched.inputs, matched.outputs)
        if len(replaced) < len(nodes := matched.nodes):
            boundary.reads_since = nodes[0].node
            boundary.staying = {value.node for value in nodes}.difference(boundary.members)
        return (
            _with_effects(boundary, matched.effects, matched.written) if matched.pattern.effects else boundary
        )
    if not isinstance(matched, Value):
        return matched
    node, graph = matched.node, matched.graph
    operands = [graph.value(operand) for operand in effects.operands(node)]
    if not is_named_with_effects(matched):
        return SubgraphBoundary([matched], operands, [matched])
    written = {user: user.all_input_nodes[0] for user in node.users if versions.is_update(user)}
    has_results = bool(node.target._schema.returns)  # type: ignore[union-attr]
    boundary = SubgraphBoundary([matched, *map(graph.value, written)], operands, [matched] * has_results)
    boundary.may_return_writes = True
    return _with_effects(boundary, [node], written)


def is_named_with_effects(call: Value) -> bool:
    """Whoever names a custom op means it with its effects. The name of an ATen op also stands for its pure form."""
    node = call.node
    is_custom = isinstance(node.target, OpOverload) and not effects.is_aten(node)
    return is_custom and (effects.has_side_effect(node) or "on_copies" in node.meta)


def _with_effects(
    boundary: SubgraphBoundary, named: Iterable[fx.Node], written: Mapping[fx.Node, fx.Node]
) -> SubgraphBoundary:
    """The versions that follow the members and that nobody reads go with them."""
    members = {*boundary.members, *_unread_versions(set(boundary.members))}
    boundary.members, boundary.effects = sorted(members), members.intersection(named)
    boundary.written = {
        last: operand for last, operand in written.items() if not members.issuperset(last.users)
    }
    return boundary


def _unread_versions(members: set[fx.Node]) -> set[fx.Node]:
    caused, pending = set(), list(members)
    while pending:
        cause = pending.pop()
        found = [x for x in cause.users if versions.is_update(x) and x.args[1] is cause and x not in members]
        caused.update(found)
        pending += found
    # One that stays keeps its neighbours: it needs those before it, and a member could not follow it.
    pending = [node for node in caused if node.users.keys() - caused - members]
    while pending:
        caused.discard(node := pending.pop())
        pending += caused.intersection([*node.all_input_nodes, *node.users])
    return caused


def _as_value(item: Any) -> Any:
    """``value.node`` will do in place of the value."""
    owner = Graph.owning(item) if isinstance(item, fx.Node) else None
    return owner.value(item) if owner else item


def result_items(node: fx.Node) -> list[fx.Node]:
    """The nodes that pick out the results of a call that has several."""
    if node.meta.get("kind") != "tensors" and not isinstance(node.meta.get("val"), (tuple, list)):
        return []
    items = [user for user in node.users if user.target is operator.getitem and type(user.args[1]) is int]
    is_whole = len(items) == sum(not versions.is_update(user) for user in node.users)
    return sorted(items, key=lambda item: item.args[1]) if is_whole else []  # type: ignore[arg-type,return-value]
