"""Draws a few steps as an SVG graph that runs from top to bottom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from statistics import mean
from typing import Any

from fxfusion.rewriting.listing import Lister
from fxfusion.rewriting.records import Step

MAX_BOXES = 120
_CHARACTER, _HEIGHT, _ROW, _GAP, _MARGIN = 6.7, 36, 62, 12, 6
_LONGEST_LABEL = 40


@dataclass(eq=False)
class _Box:
    """A node, or with no ``kind`` a point that keeps a lane free for an edge that passes a row."""

    kind: str = ""
    title: str = ""
    detail: str = ""
    tooltip: str = ""
    sources: list[_Box] = field(default_factory=list)
    row: int = 0
    x: float = 0.0

    @property
    def width(self) -> float:
        longest = max(len(_short(self.title)), len(_short(self.detail)))
        return longest * _CHARACTER + 14 if self.kind else 0

    @property
    def top(self) -> int:
        return _MARGIN + self.row * _ROW


def draw(steps: Sequence[Step], outputs: Mapping[str, Any], lister: Lister) -> str:
    """``outputs`` has the inferred value of each result. Gives nothing if there is too much to draw."""
    boxes = _boxes(steps, outputs, lister) if len(steps) <= MAX_BOXES else []
    if not boxes or len(boxes) > MAX_BOXES:
        return ""
    rows = _rows(boxes)
    width = _place(rows)
    height = 2 * _MARGIN + (len(rows) - 1) * _ROW + _HEIGHT
    edges = "".join(_edge(source, box) for row in rows for box in row for source in box.sources)
    return (
        f'<svg role="img" aria-label="Local graph" width="{width:.0f}" viewBox="0 0 {width:.0f} {height}">'
        f'<path class="edges" d="{edges}"/>{"".join(map(_shape, boxes))}</svg>'
    )


def _boxes(steps: Sequence[Step], outputs: Mapping[str, Any], lister: Lister) -> list[_Box]:
    boxes: dict[str, _Box] = {}

    def operand(name: str, val: Any) -> _Box:
        if name not in boxes:
            boxes[name] = _Box("operand", name, lister.type(val) or "", lister.typed(name, val))
        return boxes[name]

    for step in steps:
        sources = list(dict.fromkeys(operand(ref.name, ref.val) for ref in step.operands))
        kind = "call result" if step.name in outputs else "call"
        boxes[step.name] = _Box(kind, step.op, lister.type(step.val) or "", lister.line(step), sources)
    for name, val in outputs.items():
        if name not in boxes or boxes[name].kind == "operand":
            operand(name, val).kind = "operand result"
    return list(boxes.values())


def _rows(boxes: list[_Box]) -> list[list[_Box]]:
    readers = defaultdict(list)
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
        for source in box.sources:
            readers[source].append(box)
    for box in reversed(boxes):
        box.row = min((reader.row - 1 for reader in readers[box]), default=box.row)
    rows: list[list[_Box]] = [[] for _ in range(max(box.row for box in boxes) + 1)]
    lanes: dict[tuple[_Box, int], _Box] = {}
    for box in boxes:
        for index, source in enumerate(box.sources):
            for row in range(source.row + 1, box.row):
                if (source, row) not in lanes:
                    lanes[source, row] = _Box(sources=[box.sources[index]], row=row)
                    rows[row].append(lanes[source, row])
                box.sources[index] = lanes[source, row]
        rows[box.row].append(box)
    return rows


def _place(rows: list[list[_Box]]) -> float:
    """From the bottom up, orders each row by its readers' places and moves it over them. Gives the width."""
    widths = [sum(box.width + _GAP for box in row) - _GAP for row in rows]
    wanted: dict[_Box, list[float]] = {}
    for row, width in zip(reversed(rows), reversed(widths)):
        row.sort(key=lambda box: mean(wanted.get(box, [0.0])))
        spare = max(widths) - width
        places = [x for box in row for x in wanted.get(box, ())]
        left = _MARGIN + (min(max(mean(places) - _MARGIN - width / 2, 0), spare) if places else spare / 2)
        for box in row:
            box.x = left + box.width / 2
            left += box.width + _GAP
            for index, source in enumerate(box.sources):
                wanted.setdefault(source, []).append(box.x + index)
    return max(widths) + 2 * _MARGIN


def _edge(source: _Box, box: _Box) -> str:
    count = len(box.sources)
    rank = sorted(box.sources, key=lambda each: each.x).index(source)
    x = box.x + (rank - (count - 1) / 2) * min(14, box.width / count)
    start, end = source.top + _HEIGHT, box.top
    middle = (start + end) // 2
    ending = "m-3 -5l3 5l3 -5" if box.kind else f"v{_HEIGHT}"
    return f"M{source.x:.0f} {start}C{source.x:.0f} {middle} {x:.0f} {middle - 4} {x:.0f} {end}{ending}"


def _shape(box: _Box) -> str:
    return (
        f'<g class="{box.kind}" transform="translate({box.x:.0f} {box.top})">'
        f"<title>{escape(box.tooltip)}</title>"
        f'<rect x="{-box.width / 2:.0f}" width="{box.width:.0f}" height="{_HEIGHT}" rx="5"/>'
        f'<text y="{15 if box.detail else 22}">{escape(_short(box.title))}</text>'
        f'<text y="29" class="type">{escape(_short(box.detail))}</text></g>'
    )


def _short(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
