"""What the report says of an error budget."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fxfusion.pipeline.report import Report

if TYPE_CHECKING:
    from fxfusion.budget.budget import Settings

EXACT = "float32"


def source(count: int) -> str:
    return f"{count} calibration input{'s' * (count != 1)}" if count else "the example inputs"


def left_out(error: float, max_error: float) -> str:
    return f"it costs too much of max_error={max_error:g}: alone, it gives an error of {error:.2g}"


def write(
    report: Report, settings: Settings, inputs: str, error: float, lossy: Mapping[str, str], had_any: bool
) -> None:
    entries = [report[name] for name in report if name in lossy]
    report.error = error
    report.precisions = {each.node: EXACT for entry in entries for each in entry.rejections}
    report.precisions |= {each.node: lossy[entry.name] for entry in entries for each in entry.rewrites}
    kept = [name for name, precision in report.precisions.items() if precision == EXACT]
    lowered, title = len(report.precisions) - len(kept), settings.precision or "Lossy passes"
    if lowered:
        note = f"{title}: {lowered} of {len(report.precisions)} layers. The error on {inputs} is {error:.2g}"
        note += (
            f", and max_error is {settings.max_error:g}."
            + f" Kept in {EXACT}: {', '.join(kept)}." * bool(kept)
        )
    else:
        reasons = (each.reason for entry in entries for each in entry.rejections)
        why = f"no layer meets max_error={settings.max_error:g} on {inputs}" if had_any else next(reasons, "")
        note = (
            f"{title}: the result is all {EXACT}, since {why or 'no layer was offered in a lower precision'}."
        )
    report.notes.append(textwrap.fill(note, 110))
