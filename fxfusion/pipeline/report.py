"""What each pass matched, rewrote and refused."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from tabulate import tabulate

from fxfusion.rewriting.records import AppliedRewrite, PassReport
from fxfusion.support.errors import ConfigError, brief, did_you_mean

_REASONS_SHOWN = 3


class UnknownPass(ConfigError, KeyError):
    __str__ = Exception.__str__


class Report(Mapping[str, PassReport]):
    """Maps the name of each pass to its part of the report. Prints as a table."""

    def __init__(self) -> None:
        self.passes: dict[str, PassReport] = {}
        self.nodes_before = 0
        self.nodes_after = 0
        self.notes: list[str] = []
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

    def __str__(self) -> str:
        idle = sum(entry.is_idle_builtin for entry in self.values())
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
            if not entry.is_idle_builtin and not _is_skipped_builtin(entry)
        ]
        skipped: dict[str | None, list[str]] = {}
        for entry in filter(_is_skipped_builtin, self.values()):
            skipped.setdefault(entry.skipped, []).append(entry.name)
        headers = ("pass", "stage", "matched", "rewritten", "ms", "remarks")
        lines = [tabulate(rows, headers, disable_numparse=[0, 5])] if rows else []
        lines += [
            textwrap.fill(f"Skipped ({why}): {', '.join(names)}.", 110) for why, names in skipped.items()
        ]
        lines += [f"{idle} {'other ' if rows else ''}built-in passes found nothing to match."] if idle else []
        return "\n".join(
            [*lines, f"Calls: {self.nodes_before} before, {self.nodes_after} after.", *self.notes]
        )

    __repr__ = __str__


def _is_skipped_builtin(entry: PassReport) -> bool:
    return entry.name.startswith("builtin.") and entry.skipped is not None and not entry.matched


def _remarks(entry: PassReport) -> str:
    remarks = entry.caveats
    reasons = Counter(rejection.reason for rejection in entry.rejections)
    shown = reasons.most_common(1 if entry.name.startswith("builtin.") else _REASONS_SHOWN)
    remarks += [f"{count} refused: {reason}" for reason, count in shown]
    if hidden := reasons.total() - sum(count for _, count in shown):
        remarks.append(f"{hidden} refused for other reasons")
    return "\n".join(remarks)
