"""What an accelerated model has built, and why the rest of it runs eagerly."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field

from fxfusion.pipeline.report import Report, summary_of


@dataclass
class GraphReport:
    inputs: str  # their dtypes and shapes, with * for a size that may vary
    report: Report = field(repr=False)
    seconds: float  # that the build took
    calls: int = 0
    example: str = ""  # the shapes and numbers of the call that it was built for


@dataclass
class PartReport:
    name: str  # of the module's class
    graphs: list[GraphReport] = field(default_factory=list)
    eager: Counter[str] = field(default_factory=Counter)  # how many calls ran eagerly for each reason


class AccelerationReport(dict[str, PartReport]):
    """Maps the path of each part that has been called to what became of it. The model's own path is empty."""

    @property
    def graphs(self) -> list[GraphReport]:
        return [graph for part in self.values() for graph in part.graphs]

    @property
    def summary(self) -> str:
        """One line over all graphs: the regions that engines took, and the ops that are left in torch."""
        eager = sum(part.eager.total() for part in self.values())
        built = summary_of([graph.report for graph in self.graphs]) if self.graphs else "No graph was built."
        return built + f" Calls of parts that ran eagerly: {eager}." * bool(eager)

    def __str__(self) -> str:
        # Repeated layers fare alike, under paths that differ only by a number.
        groups: dict[tuple[str, ...], list[str]] = {}
        for path, part in self.items():
            groups.setdefault((re.sub(r"\b\d+\b", "*", path), part.name, *_lines(part)), []).append(path)
        lines = []
        for (pattern, name, *details), paths in groups.items():
            title = (
                f"{pattern} ({len(paths)} of {name})" if paths[1:] else f"{paths[0] or 'the model'} ({name})"
            )
            lines += [title, *(f"  {line}" for line in details)]
        graphs = self.graphs
        total = f"Graphs built: {len(graphs)}, in {sum(graph.seconds for graph in graphs):.1f} s."
        return "\n".join([self.summary, *lines, total]) if self else "Nothing has been called yet."

    __repr__ = __str__


def _lines(part: PartReport) -> list[str]:
    return [
        f"optimised, {_calls(graph.calls)}: {graph.inputs}{_distinction(graph, part)}; "
        f"{graph.report.nodes_before} ops became {graph.report.nodes_after}"
        + "".join(
            f"\n    {' '.join(note.split())}" for note in graph.report.notes if graph.report.error is not None
        )
        for graph in part.graphs
    ] + [f"eager, {_calls(count)}: {reason}" for reason, count in part.eager.items()]


def _distinction(graph: GraphReport, part: PartReport) -> str:
    """Why a graph was built, if an earlier one of its part has the same dtypes and shapes."""
    earlier = itertools.takewhile(lambda each: each is not graph, part.graphs)
    twins = [each for each in earlier if each.inputs == graph.inputs]
    if alike := sum(each.example == graph.example for each in twins):
        return f", build {alike + 1} for {graph.example}, after other arguments or a change to the model"
    return f", built for {graph.example}, which no earlier graph took" if twins else ""


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"
