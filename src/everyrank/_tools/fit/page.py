"""A prediction as one page that needs no other file: memory over the steps, and the report's tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby

from everyrank._tools.fit import report
from everyrank._tools.fit.prediction import Prediction, RankClass
from everyrank._tools.fit.records import KINDS, Sample

_COLOURS = ("#3b6fb6", "#e08a2e", "#2f9e77", "#c95b7f", "#8a6fc4", "#c9b037", "#98a2b0")
_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 1040, 380, 72, 26, 12, 48
_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --soft: #5b6675; --paper: #fff; --card: #eef1f5;
  --bad: #b3261e; --good: #1c7049 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #9aa6b6; --paper: #14181f;
  --card: #262e3a; --bad: #ff8a80; --good: #6fd3a2 } }
body { max-width: 1040px; margin: 24px auto; padding: 0 16px; font: 14px/1.45 system-ui, sans-serif;
  color: var(--ink); background: var(--paper); overflow-wrap: anywhere }
h1 { font-size: 20px; color: var(--bad) } h1.fits { color: var(--good) }
h2 { font-size: 16px; margin: 32px 0 4px } p, li, th { color: var(--soft) }
pre { padding: 12px; overflow-x: auto; background: var(--card) }
div { display: flex; flex-wrap: wrap; gap: 8px 48px; align-items: start }
table { border-collapse: collapse; margin-top: 8px } th { text-align: left; font-weight: 600 }
th, td { padding: 3px 16px 3px 0; border-bottom: 1px solid var(--card) }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
i { display: inline-block; width: 11px; height: 11px; margin-right: 7px; border-radius: 2px }
svg { width: 100% } text { font-size: 12px; fill: var(--soft) } line { stroke: var(--card) }
polyline { fill: none; stroke: var(--ink); stroke-width: 1.5 } line.step { stroke: var(--soft) }
line.limit { stroke: var(--bad); stroke-width: 1.5; stroke-dasharray: 6 4 } text.limit { fill: var(--bad) }
circle { fill: var(--paper); stroke: var(--ink); stroke-width: 2 }
"""


def render(prediction: Prediction, name: str) -> str:
    body = [f'<h1 class="{prediction.answer}">{escape(report.headline(prediction))}</h1>']
    body += [f"<p>{escape(name)}, on {prediction.cast.size:,} of these GPUs.</p>"]
    if failure := report.failure(prediction):
        body += [f"<pre>{escape(failure)}</pre>"]
    elif not prediction.doubt:
        body += map(_section, prediction.classes)
    if guesses := report.guesses(prediction):
        rows = [[escape(guess.line), escape(guess.why)] for guess in guesses]
        body += ["<h2>Values that were not computed</h2>", _table(["Read at", "What"], rows, 2)]
    body += [
        "<h2>Notes</h2><ul>",
        *(f"<li>{escape(note)}</li>" for note in report.notes(prediction)),
        "</ul>",
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    title = f"<title>everyrank fit: {escape(name)}</title>"
    return "\n".join(['<!doctype html><html lang="en">', head, title, f"<style>{_STYLE}</style>", *body, ""])


def _section(each: RankClass) -> str:
    memory = each.memory
    kinds = [
        [f'<i style="background:{colour}"></i>{escape(kind)}', report.size(memory.by_kind[kind])]
        for kind, colour in zip(KINDS, _COLOURS, strict=True)
    ]
    modules = [
        [escape(path), report.size(nbytes)] for path, nbytes in report.largest_modules(memory.by_module)
    ]
    calls = [[*row[:3], f"{row[3]:,}", report.size(row[4])] for row in report.collectives(each.record)]
    tables = [_table(["Kind", "At the peak"], kinds[::-1], 1), _table(["Module", "At the peak"], modules, 1)]
    tables += [_table(["In each of", "Group", "Collective", "Calls", "Size"], calls, 3)]
    return (
        f"<h2>{escape(report.summary(each))}</h2>"
        f"<p>The peak is in {escape(report.moment(memory.moment))}.</p>"
        f"{_plot(memory.timeline, memory.reserved + each.room)}<div>{''.join(tables)}</div>"
    )


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> str:
    """Its cells are HTML. The columns after the first `words` hold numbers."""

    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = [""] * words + [' class="number"'] * len(cells)
        return (
            "<tr>" + "".join(f"<{tag}{kinds[at]}>{cell}</{tag}>" for at, cell in enumerate(cells)) + "</tr>"
        )

    return f"<table>{line('th', titles)}{''.join(line('td', row) for row in rows)}</table>" if rows else ""


def _plot(samples: Sequence[Sample], limit: int) -> str:
    """Allocations go from left to right, in their order."""
    highest = max(sample.reserved for sample in samples)
    # A limit far above the run would squash it.
    shows_limit = 0 < limit < 3 * highest
    top, right, bottom = 1.05 * max(highest, limit * shows_limit), _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x(at: float) -> float:
        return round(_LEFT + at * (right - _LEFT) / max(len(samples) - 1, 1), 1)

    def y(nbytes: float) -> float:
        return round(bottom - nbytes * (bottom - _TOP) / top, 1)

    def points(heights: Iterable[int]) -> str:
        return " ".join(f"{x(at)},{y(height)}" for at, height in enumerate(heights))

    def level(nbytes: int, kind: str = "") -> str:
        return f'<line class="{kind}" x1="{_LEFT}" x2="{right}" y1="{y(nbytes)}" y2="{y(nbytes)}"/>'

    def label(left: float, height: float, text: str, anchor: str, kind: str = "") -> str:
        return f'<text class="{kind}" x="{left}" y="{height}" text-anchor="{anchor}">{text}</text>'

    parts = []
    for nbytes in range(0, int(top), 1 << max(math.ceil(math.log2(top / 8)), 0)):
        parts += [
            level(nbytes),
            label(
                _LEFT - 8, y(nbytes) + 4, report.size(nbytes).replace(".00", "").replace(".0 ", " "), "end"
            ),
        ]
    for count in range(len(KINDS), 0, -1):
        area = f"{x(0)},{bottom} {points(sum(sample.by_kind[:count]) for sample in samples)} {right},{bottom}"
        title = f"<title>{escape(KINDS[count - 1])}</title>"
        parts.append(f'<polygon fill="{_COLOURS[count - 1]}" points="{area}">{title}</polygon>')
    parts.append(f'<polyline points="{points(sample.reserved for sample in samples)}"/>')
    parts.append(label(right, y(samples[-1].reserved) - 6, "reserved", "end"))
    for row, key in enumerate((lambda at: samples[at][:2], lambda at: samples[at][:1])):
        for (step, *phase), run in groupby(range(len(samples)), key):
            places = list(run)
            start, end, line = x(places[0]), x(places[-1]), bottom + 20 * row
            text = str(phase[0]) if phase else f"step {step}"
            if end - start > 6.5 * len(text) and (step or phase):
                parts.append(label((start + end) / 2, line + 16, text, "middle"))
                parts.append(f'<line class="step" x1="{start}" x2="{start}" y1="{line}" y2="{line + 20}"/>')
    if shows_limit:
        text = f"the most that torch can have: {report.size(limit)}"
        parts += [level(limit, "limit"), label(_LEFT + 6, y(limit) - 6, text, "start", "limit")]
    peak = max(range(len(samples)), key=lambda at: sum(samples[at].by_kind))
    parts.append(
        f'<circle r="4" cx="{x(peak)}" cy="{y(sum(samples[peak].by_kind))}"><title>peak</title></circle>'
    )
    start_tag = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Memory over the steps">'
    return f"{start_tag}{''.join(parts)}</svg>"
