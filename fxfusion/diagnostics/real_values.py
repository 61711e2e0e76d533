"""The value that each node has on the example inputs, kept up to date as the graph is rewritten."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.diagnostics.build_time import MustNotRun
from fxfusion.diagnostics.dry_run import DryRun
from fxfusion.diagnostics.program import Copier, Program
from fxfusion.errors import first_line
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.ops import op_name
from fxfusion.rewriting.replacement import Rewrite


@dataclass(frozen=True)
class Unavailable:
    """Stands for the value of a node that failed to run, and for all that depends on it."""

    reason: str


class RealValues:
    """Each node is computed once, when it is first asked for, so the cost grows with the graph's size."""

    def __init__(self, graph: Graph, examples: Sequence[Any], copier: Copier, alone: bool = False) -> None:
        self.graph, self.mode = graph, DryRun(alone=alone)
        self._copier = copier
        self._values = dict(zip(graph.placeholders, map_leaves(list(examples), self._copied)))
        self._effects = [node for node in graph.barriers if effects.has_side_effect(node)]
        # For a value that gets written: its contents as they were read, by how many side effects had run.
        self._versions: dict[fx.Node, dict[int, Any]] = {}
        self._replaced: list[tuple[fx.Node, fx.Node, int]] = []
        self._sweep_at = 0
        if graph.barriers:
            self._run_in_order()

    def read(self, node: fx.Node, reader: fx.Node) -> Any:
        """What ``reader`` would find in ``node``."""
        self._follow_rewrite()
        pending = [node := _without_versions(node)]
        while pending:
            current = pending.pop()
            if current in self._values:
                continue
            sources = [*map(_without_versions, current.all_input_nodes)]
            if missing := [source for source in sources if source not in self._values]:
                pending += [current, *missing]
            else:
                operands = [self._seen_by(current, source) for source in sources]
                operands = map_leaves(operands, _cloned) if effects.written_operands(current) else operands
                self._values[current] = self._compute(current, operands)
        return self._seen_by(reader, node)

    def expect(self, rewrite: Rewrite) -> None:
        """Call before a rewrite is spliced in, so that a new output takes over the writes to the old one."""
        self._follow_rewrite()
        inside = set(rewrite.boundary.members)
        for old, _ in rewrite.pairs:
            user = next((user for user in old.users if user not in inside), None)
            if old in self._versions and user is not None:
                self._replaced.append((old, user, effects.operands(user).index(old)))

    def _follow_rewrite(self) -> None:
        for old, user, position in self._replaced:
            new = effects.operands(user)[position] if user in self.graph else old
            if new not in self._values:
                self._values[new], self._versions[new] = self._values[old], self._versions[old]
        self._replaced.clear()
        if len(self._values) > self._sweep_at:
            self._values = {node: value for node, value in self._values.items() if node in self.graph}
            self._versions = {node: found for node, found in self._versions.items() if node in self.graph}
            self._sweep_at = len(self._values) * 5 // 4 + 8

    def _run_in_order(self) -> None:
        for node in self.graph.fx.nodes:
            if node.op in ("placeholder", "output"):
                continue
            for source in map(_without_versions, node.all_input_nodes):
                if self.graph.value(source).is_written:
                    versions, moment = self._versions.setdefault(source, {}), self._moment(node)
                    if moment not in versions:
                        versions[moment] = map_leaves(self._values[source], _cloned)
            self._values[node] = self._compute(node, [self._values[s] for s in node.all_input_nodes])

    def _moment(self, node: fx.Node) -> int:
        return bisect.bisect_left(self._effects, node)

    def _seen_by(self, reader: fx.Node, node: fx.Node) -> Any:
        if node not in self._versions:
            return self._values[node]
        versions, now = self._versions[node], self._moment(reader)
        return versions[now if now in versions else min(versions, key=lambda moment: abs(moment - now))]

    def _compute(self, node: fx.Node, operands: list[Any]) -> Any:
        if failed := next((item for item in operands if isinstance(item, Unavailable)), None):
            return failed
        program = Program(self.graph, node.all_input_nodes, [node], [node])
        program.attributes = {name: self._copier.attribute(held) for name, held in program.attributes.items()}
        try:
            with self.mode:
                return program(operands)[0]
        except MustNotRun as refusal:
            return Unavailable(str(refusal))
        except Exception as error:
            return Unavailable(f"`{node.name}` fails on the example values: {first_line(error)}")

    def _copied(self, item: Any) -> Any:
        return self._copier.tensor(item) if torch.is_tensor(item) and self.graph.written else item


def _without_versions(node: fx.Node) -> fx.Node:
    """Such nodes come and go, and the contents of a written value are kept by the moment."""
    while op_name(node) == "updated" and "views_of" in node.meta:
        node = node.all_input_nodes[0]
    return node


def _cloned(item: Any) -> Any:
    return item.clone() if torch.is_tensor(item) else item


def values_in_body(body: Graph, outer: RealValues, copier: Copier) -> RealValues:
    """The values inside a branch or a region, whether or not the example inputs take that branch."""
    holder = next(node for node in outer.graph.calls("get_attr") if node.meta["attribute"] is body)
    call = next(iter(holder.users))
    given = leaves(call.args)
    operands = given[len(given) - len(body.placeholders) :]
    examples = [outer.read(item, call) if isinstance(item, fx.Node) else item for item in operands]
    return RealValues(body, examples, copier, outer.mode.alone)
