"""What the report says of an error budget."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fxfusion.pipeline.target import Built

if TYPE_CHECKING:
    from fxfusion.budget.budget import Settings

EXACT = "float32", "16 bits"  # what a layer is called that stays as the model has it


def source(count: int) -> str:
    return f"{count} calibration input{'s' * (count != 1)}" if count else "the example inputs"


def left_out(error: float, max_error: float) -> str:
    return f"it costs too much of max_error={max_error:g}: alone, it gives an error of {error:.2g}"


def write(
    built: Built, settings: Settings, inputs: str, error: float, lossy: Mapping[str, str], had_any: bool
) -> None:
    report, exact = built.report, EXACT[_has_16_bits(built)]
    entries = [report[name] for name in report if name in lossy]
    report.error = error
    report.precisions = {each.node: exact for entry in entries for each in entry.rejections}
    report.precisions |= {each.node: lossy[entry.name] for entry in entries for each in entry.rewrites}
    kept = [name for name, precision in report.precisions.items() if precision == exact]
    lowered, title = len(report.precisions) - len(kept), settings.precision or "Lossy passes"
    if lowered:
        note = f"{title}: {lowered} of {len(report.precisions)} layers. The error on {inputs} is {error:.2g}"
        note += (
            f", and max_error is {settings.max_error:g}."
            + f" Kept in {exact}: {', '.join(kept)}." * bool(kept)
        )
    else:
        reasons = (each.reason for entry in entries for each in entry.rejections)
        why = f"no layer meets max_error={settings.max_error:g} on {inputs}" if had_any else next(reasons, "")
        note = (
            f"{title}: the result is all {exact}, since {why or 'no layer was offered in a lower precision'}."
        )
    report.notes.append(textwrap.fill(note, 110))


def _has_16_bits(built: Built) -> bool:
    """Most of the model's numbers have."""
    floats = [x for x in built.captured.state.values() if x.is_floating_point()]
    return 2 * sum(x.numel() for x in floats if x.itemsize == 2) > sum(x.numel() for x in floats)
