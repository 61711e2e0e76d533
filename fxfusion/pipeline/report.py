"""What each pass matched, rewrote and refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from fxfusion.errors import ConfigError, brief, did_you_mean
from fxfusion.rewriting.records import AppliedRewrite, PassReport

_REASONS_SHOWN = 3
# Why a pass is skipped.
SWITCHED_OFF = "switched off"
OFF_BY_DEFAULT = "off by default"
OTHER_TARGET = "the target is"
NOT_FROZEN = "only frozen graphs are lowered"
NO_EXAMPLES = "it needs shapes, and there are no example inputs"


class UnknownPass(ConfigError, KeyError):
    __str__ = Exception.__str__


class Report(Mapping[str, PassReport]):
    """Maps the name of each pass to its part of the report. Prints as a table."""

    def __init__(self) -> None:
        self.passes: dict[str, PassReport] = {}
        self.nodes_before = 0
        self.nodes_after = 0
        self.left_in_torch: dict[str, int] | None = None  # by op. A stored report may lack it.
        self.notes: list[str] = []
        self.checks: list[str] = []  # what the default checks compared. What they passed over is a note.
        # Under an error budget: the error that was measured, and the precision of each layer by its node's name.
        self.error: float | None = None
        self.precisions: dict[str, str] = {}
        self.size_names: Mapping[Any, Any] = {}  # the user's name for each dynamic size

    def __getitem__(self, name: str) -> PassReport:
        if name not in self.passes:
            raise UnknownPass(
                f"The report has no pass named {brief(name)}.{did_you_mean(str(name), self.passes)}"
            )
        return self.passes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.passes)

    def __len__(self) -> int:
        return len(self.passes)

    @property
    def rewrites(self) -> list[AppliedRewrite]:
        """Every rewrite, in the order in which they were made."""
        return sorted(
            (rewrite for entry in self.values() for rewrite in entry.rewrites), key=lambda r: r.number
        )

    def to_json(self) -> str:
        """The whole report as JSON text, which ``Report.from_json`` reads back."""
        from fxfusion.pipeline.report_json import dump_report

        return dump_report(self)

    @staticmethod
    def from_json(text: str | bytes) -> Report:
        from fxfusion.pipeline.report_json import load_report

        return load_report(text)

    def to_html(self) -> str:
        """The whole report as the text of one self-contained page."""
        from fxfusion.pipeline.report_html import render_report

        return render_report(self)

    @property
    def summary(self) -> str:
        """One line: the regions that engines took, and the ops that are left in torch."""
        return summary_of([self])

    def __str__(self) -> str:
        rows = [
            (
                entry.name,
                entry.stage,
                entry.match_times,
                entry.effect_times,
                f"{entry.seconds * 1e3:.0f}",
                _remarks(entry),
            )
            for entry in self.values()
            if not _is_quiet(entry)
        ]
        headers = ("pass", "stage", "matched", "rewritten", "ms", "remarks")
        return "\n".join(
            [
                f"Calls: {self.nodes_before} before, {self.nodes_after} after. {self.summary}".rstrip(),
                *([tabulate(rows, headers, disable_numparse=[0, 5])] if rows else []),
                *_line_on([*filter(_is_quiet, self.values())]),
                *[" ".join(self.checks)] * bool(self.checks),
                *self.notes,
            ]
        )

    __repr__ = __str__


def summary_of(reports: Sequence[Report]) -> str:
    regions: Counter[str] = Counter()
    left: Counter[str] = Counter()
    for report in reports:
        regions.update(
            {name: entry.effect_times for name, entry in report.items() if name.startswith("engine.")}
        )
        left.update(report.left_in_torch)
    said = [
        f"{name.removeprefix('engine.')} compiled {count} region{'s' * (count != 1)}."
        for name, count in regions.items()
    ]
    if all(report.left_in_torch is not None for report in reports):
        ops = ", ".join(f"{count} {name}" for name, count in left.most_common())
        said.append(f"{'Left in' if regions else 'No regions. In'} torch: {ops or 'nothing'}.")
    return " ".join(said)


def is_users(pass_name: str) -> bool:
    return not pass_name.startswith(("builtin.", "engine."))


def _is_quiet(entry: PassReport) -> bool:
    """True for a pass of which the user expects nothing."""
    is_unasked = (entry.skipped or "").startswith((OFF_BY_DEFAULT, OTHER_TARGET))
    return not entry.matched and (entry.name.startswith("builtin.") or is_unasked)


def _line_on(quiet: list[PassReport]) -> list[str]:
    def outcome(entry: PassReport) -> str:
        if entry.skipped in (SWITCHED_OFF, NOT_FROZEN, NO_EXAMPLES):
            return f"skipped ({entry.skipped})"
        return "not meant for this run" if entry.skipped else "found nothing to match"

    counts = Counter(map(outcome, quiet))
    said = [f"{counts[each]} {each}" for each in sorted(counts)]
    return [f"Other passes: {', '.join(said)}."] if quiet else []


def _remarks(entry: PassReport) -> str:
    remarks = entry.caveats
    nodes: dict[str, list[str]] = {}
    for rejection in entry.rejections:
        nodes.setdefault(rejection.reason, []).append(rejection.node)
    reasons = sorted(nodes, key=lambda reason: -len(nodes[reason]))
    shown = 1 if entry.name.startswith("builtin.") else _REASONS_SHOWN
    for reason in reasons[:shown]:
        example = f", such as {nodes[reason][0]}" if entry.name.startswith("engine.") else ""
        remarks.append(f"{len(nodes[reason])} refused{example}: {reason}")
    if hidden := sum(len(nodes[reason]) for reason in reasons[shown:]):
        remarks.append(f"{hidden} refused for other reasons")
    return "\n".join(remarks)
