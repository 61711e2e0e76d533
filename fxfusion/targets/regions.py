"""Decides which calls go to an engine, and replaces each region of them with one call to it."""

from __future__ import annotations

import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.fusing import seeing_constants
from fxfusion.errors import PassError
from fxfusion.ir import aliasing, effects
from fxfusion.ir.constants import constant_of
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import op_name
from fxfusion.ir.value import active_recorder
from fxfusion.pipeline.target import Target
from fxfusion.rewriting.boundary import SubgraphBoundary, result_items
from fxfusion.rewriting.session import Session, SubgraphRewriter
from fxfusion.runtime.fragments import size_sources, symbols_in
from fxfusion.runtime.packing import PACKERS
from fxfusion.shapes.propagation import refresh_strides
from fxfusion.shapes.symbols import example_value
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError, OpOverload
from fxfusion.targets.compiling import compile_region
from fxfusion.targets.partition import gather_regions, watched_buffers

# Gives a function from a node and its reader to what that finds in it on the example inputs, or to a non-tensor.
Examples = Callable[[], Callable[[fx.Node, fx.Node], Any]]


def hand_over(
    kind: Callable[[Graph, Target, Session], HandOver],
    graph: Graph,
    engine: Target,
    session: Session,
    examples: Examples,
    notes: list[str],
) -> None:
    if graph.inference is None or not (graph.frozen or engine.takes_unfrozen):
        session.report.skipped = (
            f"only {'frozen ' * (not engine.takes_unfrozen)}graphs with example inputs are lowered"
        )
    elif session.ledger.count != session.ledger.limit:
        started = time.perf_counter()
        try:
            refresh_strides(graph)
            (work := kind(graph, engine, session)).run(examples)
            notes += work.notes()
        finally:
            graph.session = None
            session.report.seconds += time.perf_counter() - started


def left_in_torch(graph: Graph) -> dict[str, int]:
    """How often a call of the finished module runs each op outside a region, the most frequent first."""
    names = Counter(
        op_name(node)
        for part in graph.with_bodies()
        for node in part.calls(None)
        if node.target is not operator.getitem and "allocates" not in node.meta and "fused" not in node.meta
    )
    return {name: count for name, count in names.most_common() if name not in PACKERS}


class HandOver:
    def __init__(self, graph: Graph, engine: Target, session: Session, only_fused: bool) -> None:
        self.graph, self.engine, self.session, self.only_fused = graph, engine, session, only_fused
        self.watched = watched_buffers(graph)
        self.size_sources = size_sources(graph.placeholders)
        # Equal types share a fake, whose shape is slow to read.
        self._is_sized_by_data = cache(_is_sized_by_data)
        self._symbols_in = cache(lambda node: symbols_in([node], with_shapes=engine.reads_every_size))
        self.returned_views = _returned_views(graph)
        self.originals: dict[fx.Node, fx.Node] = {}  # what each result of a region has replaced
        self.groups_apart: dict[str, list[Any]] = defaultdict(list)  # by the pass that made them

    def notes(self) -> list[str]:
        return [
            f"{maker} fused {len(groups)} of its matches that take several steps, such as "
            + " and then ".join(dict.fromkeys(", ".join(ops) for ops in groups[0]))
            + "."
            for maker, groups in self.groups_apart.items()
        ]

    def run(self, examples: Examples) -> None:
        graph = self.graph
        constants = {node: None for node in graph.calls(None) if constant_of(graph, node) is not None}
        calls = [node for node in graph.calls(None) if node not in constants]
        with self.session.working_on(graph):
            taken = self._taken(calls)
        graph.session = self.session
        regions = self._regions(taken) if taken else []
        for region, values, stretch in zip(
            regions, self._inputs_on_examples(regions, examples), _stretches(graph, regions)
        ):
            refresh_strides(graph, stretch)
            if all(map(effects.aliased_operands, region)):
                self._leave(region, "its region would hold only views, which cost nothing in torch")
            elif (boundary := SubgraphBoundary(map(graph.value, region))).outputs:
                replace = partial(self._replace, boundary, values, alone=len(taken) == len(calls))
                self.session.attempt(graph, boundary.root, replace)
            else:
                self._leave(region, "nothing reads its result")
        refresh_strides(graph)
        if not self.only_fused:
            self._leave([node for node in constants if node in graph], "its result is a constant")

    @property
    def builds_weights_in(self) -> bool:
        """Otherwise a region takes every tensor as an input, has a gradient, and is not run at build time."""
        return self.graph.frozen

    def _regions(self, taken: set[fx.Node]) -> list[list[fx.Node]]:
        return gather_regions(self.graph, taken)

    def _taken(self, calls: Sequence[fx.Node]) -> set[fx.Node]:
        taken: set[fx.Node] = set()
        for node in calls:
            if node.target is operator.getitem:
                taken.update([node] if node.args[0] in taken else ())
            elif self.only_fused and "fused" not in node.meta:
                continue
            elif reason := self._why_outside(node):
                self._leave([node], reason)
            else:
                taken.add(node)
        return taken

    def _leave(self, nodes: Sequence[fx.Node], reason: str) -> None:
        for node in nodes:
            if node.target is not operator.getitem:
                SubgraphRewriter(self.graph).reject(self.graph.value(node), reason)

    def _why_outside(self, node: fx.Node) -> str | None:
        if "fused" not in node.meta:
            return self._why_immovable(node) or self._why_unsupported(node)
        inner = (each for each in node.meta["attribute"].calls(None) if each.target is not operator.getitem)
        with seeing_constants(node):
            reasons = (
                f"its {op_name(each)} stays in torch: {why}"
                for each in inner
                if (why := self._why_outside(each))
            )
            return self._why_immovable(node) or next(reasons, None)

    def _why_immovable(self, node: fx.Node) -> str | None:
        """What keeps a call in torch, whatever the engine can do."""
        if not isinstance(node.target, OpOverload) and "fused" not in node.meta:
            return "it is not a call to a registered op"
        if not effects.is_pure(node):
            return "it draws random numbers" if effects.is_random(node) else "it has a side effect"
        if effects.reads_storage(node):
            return "it depends on where its operand lies in memory"
        if node in self.returned_views:
            return "the caller gets it as a view of an input"
        if effects.aliased_operands(node) and self.watched.get(node):
            return "it is a view of memory that is mutated or shared"
        if self.graph.trains and any(
            self.graph.value(each).is_written for each in (node, *node.all_input_nodes)
        ):
            return "its backward may need a tensor that is mutated"
        if any(op_name(each) in PACKERS for each in (node, *node.all_input_nodes)):
            return "its weight is packed for another target"
        vals = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
        if not all(torch.is_tensor(val) and val.layout == torch.strided for val in vals):
            return "an operand or a result is not a dense tensor of a known shape"
        if not torch.is_tensor(node.meta["val"]) and len(result_items(node)) != len(node.users):
            return "its results are passed on as a list"
        if any(map(self._is_sized_by_data, vals)):
            return "a size depends on the data"
        if not self._symbols_in(node) <= self.size_sources.keys():
            return "it takes a dynamic size that no input tensor has"
        return None

    def _why_unsupported(self, node: fx.Node) -> str | None:
        hook = f"{type(self.engine).__name__}.supports"
        try:
            verdict = self.engine.supports((Graph.owning(node) or self.graph).value(node))
            return None if verdict else getattr(verdict, "reason", f"{hook} returned {verdict}")
        except (NewGuardError, GuardOnDataDependentSymNode) as error:
            assert self.graph.inference is not None
            return self.graph.inference.symbols.unproven(error)
        except PassError:
            raise
        except Exception as error:
            raise self.session.failure(f"{hook} raised {type(error).__name__}: {error}", node) from error

    def _inputs_on_examples(
        self, regions: Sequence[Sequence[fx.Node]], examples: Examples
    ) -> list[dict[fx.Node, Any]]:
        """Read before any region is replaced, so that no engine's answer is another's test."""
        if not self.builds_weights_in:
            return [{} for _ in regions]
        read, found = examples(), []
        for region in regions:
            inside = set(region)
            readers = {
                source: node
                for node in region
                for source in (*node.all_input_nodes, *map(self.size_sources.get, self._symbols_in(node)))
                if source is not None and source not in inside and "fixed" not in source.meta
            }
            found.append({source: read(source, reader) for source, reader in readers.items()})
        return found

    def _replace(self, boundary: SubgraphBoundary, values: Mapping[fx.Node, Any], alone: bool) -> None:
        graph, olds = self.graph, [output.node for output in boundary.outputs]
        compiled, inputs = compile_region(
            self.engine,
            boundary,
            self.size_sources,
            (lambda node: values.get(self.originals.get(node, node))) if self.builds_weights_in else None,
            alone,
        )

        is_pinned = any(
            "operand_layouts" in node.meta and "fused" not in node.meta for node in boundary.members
        )
        takes_any_layout = not self.engine.guarded and not is_pinned

        def call() -> Any:
            recorder, shapes = active_recorder.get(), graph.inference
            assert recorder is not None and shapes is not None
            fakes = [old.meta["val"] for old in olds]
            vals = tuple(shapes.dense(val.shape, range(val.ndim), val.dtype, val.device) for val in fakes)
            operands = tuple(recorder.unwrap(graph.value(node)) for node in inputs)
            meta = {"attribute": compiled, "val": vals, "allocates": True}
            meta |= {"any_layout": True} if takes_any_layout else {}
            meta |= {"differentiable": True} if self.only_fused or not self.builds_weights_in else {}
            node = recorder.graph.create("call_module", "region", operands, {}, meta)
            return [
                recorder.add("call_function", operator.getitem, (node, index), {}, {})
                for index in range(len(vals))
            ]

        boundary.reads_since = boundary.members[0]  # an input that supplies a size may be written elsewhere
        makers = {
            node.name: node.meta.get("made_by", ["A pass"])[0]
            for node in boundary.members
            if "fused" in node.meta
        }
        self.originals.update(zip((new.node for new in self.session.rewrite(boundary, call)), olds))
        for group, steps in getattr(compiled.compiled, "groups_apart", {}).items():
            self.groups_apart[makers.get(group, "A pass")].append(steps)


class GroupHandOver(HandOver):
    """Each group from ``match.fuse()`` is a region of its own, which the engine takes or leaves whole."""

    builds_weights_in = False

    def _regions(self, taken: set[fx.Node]) -> list[list[fx.Node]]:
        return [[node, *sorted(result_items(node))] for node in sorted(taken) if "fused" in node.meta]

    def _why_outside(self, node: fx.Node) -> str | None:
        return self._why_immovable(node) or self._why_unsupported(node)


def _is_sized_by_data(val: torch.Tensor) -> bool:
    return any(example_value(size) is None for size in val.shape if isinstance(size, torch.SymInt))


def _stretches(graph: Graph, regions: Sequence[Sequence[fx.Node]]) -> list[list[fx.Node]]:
    """Each region's calls, after those that run between it and the region before."""
    ends = {region[-1] for region in regions}
    stretches: list[list[fx.Node]] = [[]]
    for node in graph.calls(None):
        stretches[-1].append(node)
        stretches += [[]] if node in ends else []
    return stretches


def _returned_views(graph: Graph) -> set[fx.Node]:
    """The calls through which an output is a view of an input."""
    of_inputs = aliasing.views(graph.placeholders)
    returned = set(graph.output.all_input_nodes)
    for node in reversed(graph.fx.nodes):
        if node in returned and node in of_inputs:
            returned.update(effects.aliased_operands(node))
    return returned & of_inputs.keys()
