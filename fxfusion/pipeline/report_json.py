"""The report as versioned JSON, and back."""

from __future__ import annotations

import json
import math
from typing import Any

from fxfusion.pipeline.report import Report
from fxfusion.rewriting.listing import Lister, Text
from fxfusion.rewriting.records import AppliedRewrite, PassReport, Ref, Rejection, Step
from fxfusion.support.errors import ConfigError

FORMAT = "fxfusion-report"
VERSION = 1


def dump_report(report: Report) -> str:
    lister = Lister(report.size_names)
    data = {
        "format": FORMAT,
        "version": VERSION,
        "nodes_before": report.nodes_before,
        "nodes_after": report.nodes_after,
        "notes": report.notes,
        "passes": [_dump_pass(entry, lister) for entry in report.values()],
    }
    return json.dumps(data, allow_nan=False)


def load_report(text: str | bytes) -> Report:
    try:
        data = json.loads(text)
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] > VERSION:
            raise ConfigError(
                f"This report is in format {data['version']}, from a newer fxfusion. Upgrade to read it."
            )
        report = Report()
        report.nodes_before, report.nodes_after = int(data["nodes_before"]), int(data["nodes_after"])
        report.notes = [str(note) for note in data["notes"]]
        report.passes = {entry.name: entry for entry in map(_load_pass, data["passes"])}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"This is not the JSON text of an fxfusion report: {problem}") from error
    return report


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


def _load_pass(data: dict[str, Any]) -> PassReport:
    entry = PassReport(data["name"], data["stage"], data["skipped"], float(data["seconds"]))
    entry.matched = set(range(data["match_times"]))
    for index, item in enumerate(data["rejections"]):
        entry.refused[index] = {item["reason"]: Rejection(*_load_place(item), item["reason"])}
    for item in data["rewrites"]:
        before, after = ([*map(_load_step, item[side])] for side in ("before", "after"))
        outputs = [(old, new) for old, new in item["outputs"]]
        entry.rewrites.append(
            AppliedRewrite(
                *_load_place(item), int(item["number"]), entry.name, item["checked"], before, after, outputs
            )
        )
    return entry


def _load_place(item: dict[str, Any]) -> tuple[str, dict[str, str]]:
    return item["node"], {"forward_source": item["source"]}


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


def _load_step(data: dict[str, Any]) -> Step:
    def load(item: Any) -> Any:
        if isinstance(item, dict):
            return Ref(item["node"], item["type"]) if "node" in item else Text(item["text"])
        return [*map(load, item)] if isinstance(item, list) else item

    kwargs = {key: load(item) for key, item in data["kwargs"].items()}
    return Step(data["name"], data["op"], None, load(data["args"]), kwargs, data["type"])
