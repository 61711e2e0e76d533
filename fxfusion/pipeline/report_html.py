"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from fxfusion.pipeline.report import Report
from fxfusion.pipeline.report_picture import draw
from fxfusion.rewriting.listing import Lister
from fxfusion.rewriting.records import AppliedRewrite, PassReport, Step

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1d2430; --faint: #5d6878; --line: #d5dae2;
  --panel: #f5f7fa; --link: #1558c0; --old: #fdeae4; --new: #e0f4e6 }
@media (prefers-color-scheme: dark) { :root { --page: #14181f; --ink: #e3e8ef; --faint: #9aa6b6;
  --line: #39424f; --panel: #1c222b; --link: #86b4ff; --old: #4a2a23; --new: #1d3f2a } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1280px; margin: 0 auto; padding: 16px 20px 60px;
  background: var(--page); color: var(--ink); overflow-wrap: anywhere }
a { color: var(--link) }
h2 { margin: 36px 0 4px; font-size: 20px } h3 { margin: 14px 0 6px; font-size: 15px }
h4 { margin: 0 0 6px; font-size: 13px; color: var(--faint) }
p { margin: 6px 0 } .faint { color: var(--faint) }
code, pre, svg { font-family: ui-monospace, "DejaVu Sans Mono", Menlo, Consolas, monospace; font-size: 12px }
pre { margin: 0 0 10px; padding: 8px 10px; background: var(--panel); border-radius: 5px;
  white-space: pre-wrap }
pre span { display: block; padding-left: 2em; text-indent: -2em }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100%; min-width: 640px }
th, td { padding: 5px 10px; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
th { font-size: 13px; color: var(--faint); white-space: nowrap }
.passes td:not(:last-child), .refusals td:first-child { white-space: nowrap }
.passes :is(th, td):nth-child(n+3):not(:last-child) { text-align: right; font-variant-numeric: tabular-nums }
details { border: 1px solid var(--line); border-radius: 6px; margin: 6px 0; padding: 6px 12px }
summary { cursor: pointer }
.sides { display: grid; gap: 20px; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr));
  margin: 10px 0 6px }
.picture { overflow-x: auto } .before { --call: var(--old) } .after { --call: var(--new) }
svg { display: block; margin: auto; max-width: max(100%, 560px); font-size: 11px; text-anchor: middle }
svg text { fill: var(--ink) } svg .type { fill: var(--faint) }
svg rect { fill: var(--page); stroke: var(--faint) } svg .operand rect { stroke-dasharray: 3 2 }
svg .call rect { fill: var(--call) } svg .result rect { stroke: var(--ink); stroke-width: 2 }
svg .edges { fill: none; stroke: var(--faint) }
"""
_HEAD = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    f"<title>fxfusion report</title><style>{_STYLE}</style></head><body>"
)
_PASS_COLUMNS = ("pass", "stage", "matched", "rewritten", "refused", "ms", "remarks")
_OPS_IN_SUMMARY = 6
_REWRITES_LISTED = 4


def render_report(report: Report) -> str:
    lister = Lister(report.size_names)
    anchors = {name: f"pass-{index}" for index, name in enumerate(report)}
    idle = [entry for entry in report.values() if entry.is_idle_builtin]
    shown = [entry for entry in report.values() if not entry.is_idle_builtin]
    refusals = sum(len(entry.rejections) for entry in shown)
    parts = [
        _HEAD,
        "<h1>fxfusion report</h1>",
        f"<p>Calls: <b>{report.nodes_before}</b> before, <b>{report.nodes_after}</b> after. "
        f"Rewrites: <b>{len(report.rewrites)}</b>. Refusals: <b>{refusals}</b>.</p>",
        *(f"<p>{escape(note)}</p>" for note in (report.summary, *report.checks, *report.notes) if note),
        _passes(shown, anchors) if shown else "",
    ]
    if idle:
        summary = f"Built-in passes that found nothing to match: {len(idle)}"
        parts.append(f"<details><summary>{summary}</summary>{_passes(idle, anchors)}</details>")
    parts += [_section(entry, anchors[entry.name], lister) for entry in shown if _has_section(entry)]
    # In plain ASCII, the page survives whatever encoding it is saved in.
    return "\n".join([*parts, "</body></html>\n"]).encode("ascii", "xmlcharrefreplace").decode()


def _has_section(entry: PassReport) -> bool:
    return bool(entry.rewrites or entry.rejections)


def _table(kind: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """The cells are markup already."""
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table class="{kind}"><tr>{head}</tr>\n{body}</table></div>'


def _passes(entries: Sequence[PassReport], anchors: Mapping[str, str]) -> str:
    def row(entry: PassReport) -> tuple[Any, ...]:
        name = escape(entry.name)
        return (
            f'<a href="#{anchors[entry.name]}">{name}</a>' if _has_section(entry) else name,
            f"<code>{escape(entry.stage)}</code>",
            entry.match_times,
            entry.effect_times,
            len(entry.rejections),
            f"{entry.seconds * 1e3:.1f}",
            escape("; ".join(entry.caveats)),
        )

    return _table("passes", _PASS_COLUMNS, map(row, entries))


def _section(entry: PassReport, anchor: str, lister: Lister) -> str:
    parts = [f'<h2 id="{anchor}">{escape(entry.name)}</h2>']
    rewrites = [_rewrite(rewrite, lister, index == 0) for index, rewrite in enumerate(entry.rewrites)]
    parts += rewrites[:_REWRITES_LISTED]
    if more := rewrites[_REWRITES_LISTED:]:
        parts += [f"<details><summary>{len(more)} more</summary>", *more, "</details>"]
    if rejections := entry.rejections:
        rows = [
            (f"<code>{escape(r.node)}</code>", escape(r.reason), f"<code>{escape(r.source)}</code>")
            for r in rejections
        ]
        parts.append(
            f"<details{' open' * (len(rows) <= 10)}><summary><b>Refused: {len(rows)}</b></summary>"
            f"{_table('refusals', ('node', 'reason', 'source'), rows)}</details>"
        )
    return "\n".join(parts)


def _rewrite(rewrite: AppliedRewrite, lister: Lister, opened: bool) -> str:
    vals = {step.name: step.val for step in rewrite.before}
    before = {old: vals.get(old) for old, _ in rewrite.outputs}
    after = {new: vals.get(old) for old, new in rewrite.outputs}
    becomes = _ops(rewrite.after) or ", ".join(after) or "nothing"
    return (
        f"<details{' open' * opened}><summary><b>#{rewrite.number}</b> <code>{escape(rewrite.node)}</code>: "
        f"{escape(_ops(rewrite.before))} → {escape(becomes)}"
        f"{'' if rewrite.checked else ' (unchecked)'}</summary>"
        f'<p class="faint"><code>{escape(rewrite.source)}</code></p><div class="sides">'
        f"{_side('before', rewrite.before, before, lister)}{_side('after', rewrite.after, after, lister)}"
        "</div></details>"
    )


def _ops(steps: Sequence[Step]) -> str:
    names = [step.op for step in steps if step.op != "getitem"] or [step.op for step in steps]
    more = len(names) - _OPS_IN_SUMMARY
    return ", ".join(names[:_OPS_IN_SUMMARY]) + (f" and {more} more" if more > 0 else "")


def _side(side: str, steps: Sequence[Step], outputs: Mapping[str, Any], lister: Lister) -> str:
    lines = [*map(lister.line, steps), f"return {', '.join(outputs)}"]
    code = "".join(f"<span>{escape(line)}</span>" for line in lines)
    return (
        f'<div class="{side}"><h4>{side.capitalize()}</h4><pre>{code}</pre>'
        f'<div class="picture">{draw(steps, outputs, lister)}</div></div>'
    )
