"""dump_dir: the graph as text after each pass that changed it, and the report."""

from __future__ import annotations

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.provenance import source_line
from fxfusion.pipeline.report import Report
from fxfusion.rewriting.listing import Lister
from fxfusion.rewriting.records import snapshot
from fxfusion.support.paths import located, path_errors, shown


class Dumper:
    """Files are numbered on from those already in the folder, so that no run overwrites another's."""

    def __init__(self, folder: str | os.PathLike[str], graph: Graph) -> None:
        self._graph = graph
        with path_errors(f"dump_dir cannot be {shown(folder)!r}"):
            self.folder = located(folder)
            for level in reversed((self.folder, *self.folder.parents)):  # mkdir's own way recurses
                if not level.exists():
                    level.mkdir(exist_ok=True)
            names = os.listdir(self.folder)
        taken = [int(found[1]) for name in names if (found := re.match(r"(\d{1,9})_", name))]
        self._numbers = itertools.count(max(taken, default=-1) + 1)

    def graph(self, label: str) -> None:
        self._write(f"{label}.txt", "\n\n".join(map(_listing, self._graph.with_bodies())) + "\n")

    def report(self, report: Report) -> None:
        self._write("report.json", report.to_json())
        self._write("report.html", report.to_html())

    def _write(self, name: str, text: str) -> None:
        name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-200:]
        with path_errors(f"Cannot write to dump_dir {shown(self.folder)!r}"):
            path = self._claim(name)
            try:
                path.write_text(text, encoding="utf-8", errors="backslashreplace")
            except BaseException:
                path.unlink()  # a part of a dump would pass for the whole
                raise

    def _claim(self, name: str) -> Path:
        while True:
            path = self.folder / f"{next(self._numbers):03}_{name}"
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path


def _listing(graph: Graph) -> str:
    lister = Lister(graph.inference.symbols.names if graph.inference else {})
    holders = graph.parent.calls("get_attr") if graph.parent else []
    lines = [next((f"{node.name}:" for node in holders if node.meta["attribute"] is graph), "graph:")]
    place = None
    for node in graph.fx.nodes:
        if effects.is_call(node):
            if place != (place := source_line(node)):
                lines.append(f"    # {place}")
            origin = node.meta.get("origin")
            lines.append(
                f"    {lister.line(snapshot([node])[0])}" + (f"  # by {origin.pass_name}" if origin else "")
            )
        elif node.op == "output":
            lines.append(f"    return {', '.join(result.name for result in effects.operands(node))}")
        else:
            role = (
                "input" if node.op == "placeholder" else "constant" if "fixed" in node.meta else "attribute"
            )
            lines.append(f"    {role} {lister.typed(node.name, node.meta.get('val'))}")
    return "\n".join(lines)
