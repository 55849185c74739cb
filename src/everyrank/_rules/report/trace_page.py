"""One page for a failed test: the ranks side by side, with the calls that met on one row."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from html import escape

from everyrank._rules.checker import phrases
from everyrank._rules.checker.calls import POINT_TO_POINT
from everyrank._rules.checker.checker import Checker
from everyrank._rules.checker.state import Op, RankState

_BEFORE, _AFTER = 200, 30
"""The rows that are shown around the first difference."""

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --soft: #5b6675; --paper: #fff; --card: #f3f5f8;
  --line: #8aa0bd; --bad: #b3261e; --bad-card: #fdecea; --odd: #8a5a00; --odd-card: #fff6e0 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #9aa6b6; --paper: #14181f;
  --card: #212833; --line: #5f7796; --bad: #ff8a80; --bad-card: #3d1d1b;
  --odd: #f0c36a; --odd-card: #382d14 } }
body { margin: 24px; font: 14px/1.4 system-ui, sans-serif; color: var(--ink); background: var(--paper) }
h1 { font-size: 18px; overflow-wrap: anywhere }
pre, code { font: 13px/1.45 ui-monospace, monospace }
pre { padding: 12px; overflow-x: auto; background: var(--card); border-left: 4px solid var(--bad) }
p, small, tbody th { color: var(--soft) }
a { color: var(--bad) }
small { display: block; overflow-wrap: anywhere }
table { border-collapse: collapse }
thead th { position: sticky; top: 0; padding: 8px; background: var(--paper); z-index: 1 }
tbody th { padding-right: 12px; font-weight: normal; text-align: right; max-width: 14em }
td { padding: 4px 14px; min-width: 16em; max-width: 36em; --left: transparent; --right: transparent;
  background: linear-gradient(to right, var(--left) 50%, var(--right) 50%) center / 100% 3px no-repeat }
td.left { --left: var(--line) } td.right { --right: var(--line) }
td div { padding: 5px 9px; border: 1px solid var(--line); border-radius: 5px; background: var(--card) }
tr.parted { --line: var(--odd); --card: var(--odd-card) } tr.parted b { color: var(--odd) }
tr.blamed { --line: var(--bad); --card: var(--bad-card); scroll-margin-top: 50vh }
tr.blamed b { color: var(--bad) }
tfoot td { text-align: center; color: var(--soft); padding-top: 10px }
"""

Row = dict[int, Op]


def render_page(name: str, lanes: Sequence[Sequence[Op]], checker: Checker) -> str:
    rows, blamed = align(lanes), set(checker.blamed)
    first = next((at for at, row in enumerate(rows) if not blamed.isdisjoint(row.values())), None)
    centre = len(rows) if first is None else first
    start = max(0, centre - _BEFORE)
    shown = rows[start : centre + _AFTER]
    endings = [_ending(rank) for rank in checker.matcher.ranks]

    alike: dict[Hashable, list[int]] = {}
    for rank, ending in enumerate(endings):
        cells = tuple(_card(row[rank]) if rank in row else "" for row in shown)
        alike.setdefault(rank if len(lanes) <= 4 else (cells, ending), []).append(rank)
    columns = list(alike.values())

    body = [_row(row, columns, blamed, is_first=at == first) for at, row in enumerate(shown, start)]
    notes = ["Time runs downwards. A line joins the calls that met."]
    if len(shown) < len(rows):
        notes.append(f"These are rows {start + 1} to {start + len(shown)} of {len(rows)}.")
    if first is not None:
        notes.append('<a href="#first">Go to the first difference.</a>')
    reports = "".join(f"<pre>{escape(str(finding))}</pre>" for finding in checker.findings)
    heads = "".join(f'<th scope="col">{phrases.ranks(column)}</th>' for column in columns)
    feet = "".join(f"<td>{endings[column[0]]}</td>" for column in columns)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(name)}</title><style>{_STYLE}</style>\n<h1>{escape(name)}</h1>\n"
        f"{reports or '<p>The checker found nothing wrong with the calls.</p>'}<p>{' '.join(notes)}</p>\n"
        f"<table><thead><tr><th></th>{heads}</tr></thead>\n<tbody>{''.join(body)}</tbody>"
        f"<tfoot><tr><th></th>{feet}</tr></tfoot></table></html>\n"
    )


def align(lanes: Sequence[Sequence[Op]]) -> list[Row]:
    """Rows that keep each rank's order, and hold the calls that met wherever those orders allow it."""
    left = Counter(_match(op) for lane in lanes for op in lane)
    queues = [deque(lane) for lane in lanes]
    heads: dict[Hashable, Row] = {}

    def advance(rank: int) -> None:
        if queues[rank]:
            op = queues[rank].popleft()
            heads.setdefault(_match(op), {})[rank] = op

    for rank in range(len(lanes)):
        advance(rank)
    rows = []
    while heads:
        match = min(
            heads, key=lambda key: (len(heads[key]) < left[key], next(iter(heads[key].values())).began)
        )
        rows.append(heads.pop(match))
        left[match] -= len(rows[-1])
        for rank in rows[-1]:
            advance(rank)
    return rows


def _match(op: Op) -> Hashable:
    call = op.call
    if op.index is None:
        return op
    if call.op == "new_group":
        return call.group.epoch, call.group.name
    return op.index if call.op in POINT_TO_POINT else (call.group, op.index)


def _row(row: Row, columns: list[list[int]], blamed: set[Op], *, is_first: bool) -> str:
    op = next(iter(row.values()))
    collective = op.call.op not in (*POINT_TO_POINT, "new_group") and op.index is not None
    label = f"call {(op.index or 0) + 1}" if collective else ""
    if op.call.op != "new_group" and not op.call.group.default:
        label += f"<small>{phrases.group(op.call.group)}</small>"
    marks = ""
    if not blamed.isdisjoint(row.values()):
        marks = ' class="blamed" id="first"' if is_first else ' class="blamed"'
        label = f"<b>first difference</b><br>{label}" if is_first else label
    elif collective and len({each.call.site.lines for each in row.values()}) > 1:
        marks, label = ' class="parted"', f"<b>different lines</b><br>{label}"
    taken = [at for at, column in enumerate(columns) if column[0] in row]
    cells = []
    for at, column in enumerate(columns):
        left = "left " if taken[0] < at <= taken[-1] else ""
        right = "right" if taken[0] <= at < taken[-1] else ""
        cells.append(f'<td class="{left}{right}">{_card(row[column[0]]) if at in taken else ""}</td>')
    return f'<tr{marks}><th scope="row">{label}</th>{"".join(cells)}</tr>\n'


def _ending(rank: RankState) -> str:
    if rank.failed:
        return "failed"
    return "finished" if rank.finished else "stopped"


def _card(op: Op) -> str:
    site = op.call.site
    lines = [phrases.place(site), *(f"from {line}" for line in site.lines[1:2])]
    if (outcome := phrases.outcome(op)) != "completed":
        lines.append(outcome)
    below = "".join(f"<small>{escape(line)}</small>" for line in lines)
    return f"<div><code>{escape(phrases.call(op.call))}</code>{below}</div>"
