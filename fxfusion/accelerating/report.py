"""What an accelerated model has built, and why the rest of it runs eagerly."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from fxfusion.pipeline.report import Report


@dataclass
class GraphReport:
    inputs: str  # their dtypes and shapes, with * for a size that may vary
    report: Report = field(repr=False)
    seconds: float  # that the build took
    calls: int = 0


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
        return "\n".join([*lines, total]) if self else "Nothing has been called yet."

    __repr__ = __str__


def _lines(part: PartReport) -> list[str]:
    return [
        f"optimised, {_calls(graph.calls)}: {graph.inputs}; "
        f"{graph.report.nodes_before} ops became {graph.report.nodes_after}"
        + "".join(
            f"\n    {' '.join(note.split())}" for note in graph.report.notes if graph.report.error is not None
        )
        for graph in part.graphs
    ] + [f"eager, {_calls(count)}: {reason}" for reason, count in part.eager.items()]


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"
