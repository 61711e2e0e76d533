"""``tune=True``: an optional rewrite is kept only where it measures faster than what it replaces."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from tqdm import tqdm

from fxfusion.capturing.model import Captured
from fxfusion.diagnostics.build_time import MustNotRun, check_rewrite, runs_python, watched
from fxfusion.errors import ConfigError, Refused
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import exact_key, leaves
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import Session
from fxfusion.runtime.fragments import fragment, sample_like
from fxfusion.shapes.propagation import refresh_strides
from fxfusion.support.randomness import own_draws, timed_draws
from fxfusion.support.timing import time_interleaved

SECONDS_FOR_EACH_CHOICE = 0.1


class Tuner:
    def __init__(self, captured: Captured, notes: list[str]) -> None:
        if captured.graph.inference is None:
            raise ConfigError("tune=True times rewrites on real shapes, so it needs example inputs")
        self._notes = notes
        self._ratios: dict[Hashable, float] = {}
        self._generator = torch.Generator().manual_seed(0)
        # It appears only once tuning has taken a while.
        self._progress = tqdm(desc="tuning", unit=" choices", delay=1, leave=False)

    def __call__(self, session: Session, rewrite: Rewrite) -> None:
        members = rewrite.boundary.members
        vals = leaves(
            [node.meta.get("val") for member in members for node in (member, *member.all_input_nodes)]
        )
        if not session.optional or not all(torch.is_tensor(val) and val.is_cpu for val in vals):
            return
        refresh_strides(rewrite.graph)
        key = structure_of(members), structure_of(rewrite.new_nodes)
        try:
            check_rewrite(rewrite)
            if key not in self._ratios:
                self._progress.set_postfix_str(session.report.name, refresh=False)
                self._ratios[key] = self._measure(rewrite)
                self._progress.update()
        except MustNotRun as refusal:
            note = f"Tuning kept rewrites by {session.report.name} without timing them: {refusal}."
            self._notes += [] if note in self._notes else [note]
            return
        if (ratio := self._ratios[key]) >= 1:
            raise Refused(f"tuning measured it at {ratio:.2f} times the time of what it would replace")

    def _measure(self, rewrite: Rewrite) -> float:
        olds, news = zip(*rewrite.pairs)
        candidates = {
            "old": self._runnable(rewrite.graph, rewrite.boundary.members, olds, {}),
            "new": self._runnable(
                rewrite.body, [n for n in rewrite.new_nodes if "fixed" not in n.meta], news, rewrite.inputs
            ),
        }
        with torch.no_grad():
            if any(map(runs_python, [*rewrite.boundary.members, *rewrite.new_nodes])):
                with own_draws(), watched():
                    for candidate in candidates.values():
                        candidate()
            with timed_draws(*candidates.values()):
                timings = time_interleaved(candidates, SECONDS_FOR_EACH_CHOICE)
        return timings["new"].median / timings["old"].median

    def _runnable(
        self,
        graph: Graph,
        nodes: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        outer: dict[fx.Node, fx.Node],
    ) -> partial[object]:
        module, inputs = fragment(graph, nodes, outputs, example_sizes=True)
        return partial(
            module.forward,
            *(sample_like(outer.get(node, node).meta["val"], self._generator) for node in inputs),
        )


def structure_of(nodes: Sequence[fx.Node]) -> Hashable:
    """Equal for the same calls on the same descs."""
    position = {node: index for index, node in enumerate(nodes)}

    def operand(node: fx.Node) -> Any:
        return str(position[node]) if node in position else node.meta.get("val")

    return tuple(
        (node.target, exact_key(fx.map_arg((node.args, node.kwargs), operand)))
        if node.op != "get_attr"
        else exact_key(node.meta.get("val"))
        for node in nodes
    )
