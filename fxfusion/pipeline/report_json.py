"""The report as versioned JSON, and back."""

from __future__ import annotations

import json
import math
import sys
from typing import Any

from fxfusion.errors import ConfigError, brief
from fxfusion.pipeline.report import Report
from fxfusion.rewriting.listing import Lister, Text
from fxfusion.rewriting.records import AppliedRewrite, PassReport, Ref, Rejection, Step
from fxfusion.support.bounded_json import parse_json

FORMAT = "fxfusion-report"
VERSION = 1
MAX_LENGTH = 2**29
_OPTIONAL_TEXT = str, type(None)


def dump_report(report: Report) -> str:
    lister = Lister(report.size_names)
    data = {
        "format": FORMAT,
        "version": VERSION,
        "nodes_before": report.nodes_before,
        "nodes_after": report.nodes_after,
        "notes": report.notes,
        "checks": report.checks,
        "passes": [_dump_pass(entry, lister) for entry in report.values()],
    }
    if report.left_in_torch is not None:
        data["left_in_torch"] = report.left_in_torch
    if report.error is not None:
        data |= {"error": report.error, "precisions": report.precisions}
    return json.dumps(data, allow_nan=False)


def load_report(text: str | bytes) -> Report:
    if not isinstance(text, (str, bytes, bytearray)):
        raise ConfigError(f"Report.from_json takes the text of a report, not a {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise ConfigError(f"A report holds at most {MAX_LENGTH >> 20} MiB, and this text is longer")
    try:
        # A file that was saved with a byte order mark and read as plain UTF-8 still starts with it.
        data = parse_json(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if _field(data, "format", str) != FORMAT:
            raise ValueError(f"its format is {brief(data['format'])}")
        if _count(data, "version") > VERSION:
            raise ConfigError(
                f"This report is in format {data['version']}, from a newer fxfusion. Upgrade to read it."
            )
        report = Report()
        report.nodes_before, report.nodes_after = _count(data, "nodes_before"), _count(data, "nodes_after")
        report.notes = [_checked(note, "a note", str) for note in _field(data, "notes", list)]
        report.passes = {entry.name: entry for entry in map(_load_pass, _field(data, "passes", list))}
        if "checks" in data:
            report.checks = [_checked(check, "a check", str) for check in _field(data, "checks", list)]
        if "left_in_torch" in data:
            left = _field(data, "left_in_torch", dict)
            report.left_in_torch = {name: _count(left, name) for name in left}
        if "error" in data:
            report.error = _field(data, "error", int, float)
            report.precisions = {
                k: _checked(v, "a precision", str) for k, v in _field(data, "precisions", dict).items()
            }
    except ValueError as error:
        raise ConfigError(f"This is not the JSON text of an fxfusion report: {error}") from None
    return report


def _checked(value: Any, what: str, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"{what} cannot be {brief(value)}")
    return value


def _field(holder: Any, name: str, *kinds: type) -> Any:
    """Every field is checked as it is read, so that a report that loads can also be shown."""
    if not isinstance(holder, dict) or name not in holder:
        raise ValueError(f"it lacks {name!r}")
    return _checked(holder[name], name, *kinds)


def _count(holder: Any, name: str) -> int:
    if not 0 <= (count := _field(holder, name, int)) <= sys.maxsize:
        raise ValueError(f"{name} cannot be {brief(count)}")
    return count


def _dump_pass(entry: PassReport, lister: Lister) -> dict[str, Any]:
    return {
        "name": entry.name,
        "stage": entry.stage,
        "skipped": entry.skipped,
        "seconds": entry.seconds,
        "match_times": entry.match_times,
        "effect_times": entry.effect_times,
        "rejections": [{"node": r.node, "source": r.source, "reason": r.reason} for r in entry.rejections],
        "rewrites": [
            {
                "number": rewrite.number,
                "node": rewrite.node,
                "source": rewrite.source,
                "checked": rewrite.checked,
                "before": [_dump_step(step, lister) for step in rewrite.before],
                "after": [_dump_step(step, lister) for step in rewrite.after],
                "outputs": rewrite.outputs,
            }
            for rewrite in entry.rewrites
        ],
    }


def _load_pass(data: Any) -> PassReport:
    name, stage = _field(data, "name", str), _field(data, "stage", str)
    skipped, seconds = _field(data, "skipped", *_OPTIONAL_TEXT), _field(data, "seconds", int, float)
    entry = PassReport(name, stage, skipped, float(seconds))
    entry.matched = range(_count(data, "match_times"))  # type: ignore[assignment]  # only its length is kept
    for index, item in enumerate(_field(data, "rejections", list)):
        reason = _field(item, "reason", str)
        entry.refused[index] = {reason: Rejection(*_load_place(item), reason)}
    for item in _field(data, "rewrites", list):
        before, after = ([*map(_load_step, _field(item, side, list))] for side in ("before", "after"))
        number, checked = _count(item, "number"), _field(item, "checked", bool)
        outputs = [*map(_load_output, _field(item, "outputs", list))]
        entry.rewrites.append(
            AppliedRewrite(*_load_place(item), number, name, checked, before, after, outputs)
        )
    return entry


def _load_place(item: Any) -> tuple[str, dict[str, str]]:
    return _field(item, "node", str), {"forward_source": _field(item, "source", str)}


def _load_output(pair: Any) -> tuple[str, str]:
    if [*map(type, _checked(pair, "an output", list))] != [str, str]:
        raise ValueError(f"an output cannot be {brief(pair)}")
    return pair[0], pair[1]


def _dump_step(step: Step, lister: Lister) -> dict[str, Any]:
    def dump(item: Any) -> Any:
        if isinstance(item, Ref):
            return {"node": item.name, "type": lister.type(item.val)}
        if isinstance(item, (tuple, list)):
            return [*map(dump, item)]
        if item is None or type(item) in (bool, int, str) or (type(item) is float and math.isfinite(item)):
            return item
        return {"text": lister.argument(item)}

    return {
        "name": step.name,
        "op": step.op,
        "type": lister.type(step.val),
        "args": dump(step.args),
        "kwargs": {key: dump(item) for key, item in step.kwargs.items()},
    }


def _load_step(data: Any) -> Step:
    def load(item: Any) -> Any:
        if not isinstance(item, dict):
            return [*map(load, item)] if isinstance(item, list) else item
        if "node" in item:
            return Ref(_field(item, "node", str), _field(item, "type", *_OPTIONAL_TEXT))
        return Text(_field(item, "text", str))

    name, op, args = _field(data, "name", str), _field(data, "op", str), load(_field(data, "args", list))
    kwargs = {key: load(item) for key, item in _field(data, "kwargs", dict).items()}
    return Step(name, op, None, args, kwargs, _field(data, "type", *_OPTIONAL_TEXT))
