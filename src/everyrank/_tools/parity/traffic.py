"""How the collectives of a step have changed between two runs, by line."""

from __future__ import annotations

import linecache
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from everyrank._core.model.names import counted
from everyrank._core.model.observed import size_in_words
from everyrank._rules.checker import phrases
from everyrank._rules.checker.calls import Call
from everyrank._tools.parity.pieces import Capture, Communication

_ROWS = 12


class _Load(NamedTuple):
    calls: int = 0
    nbytes: int = 0

    def __str__(self) -> str:
        return f"{counted(self.calls, 'call')}, {size_in_words(self.nbytes)}" if self.calls else "none"


def note_call(capture: Capture, call: Call) -> None:
    """In a rank."""
    site = call.site
    lines = [f"{line.file} {linecache.getline(line.file, line.number).strip()}" for line in site.lines[:1]]
    source = " ".join([*lines, site.via])
    capture.calls.append(Communication(capture.steps, call.op, source, phrases.place(site), call.nbytes))


def explain_traffic(before: Sequence[Capture], after: Sequence[Capture]) -> str:
    was, now = _usual_step(before), _usual_step(after)
    totals = [
        _Load(sum(one.calls for one in run.values()), sum(one.nbytes for one in run.values()))
        for run in (was, now)
    ]
    places = {(call.op, call.source): call.place for run in (*before, *after) for call in run.calls}
    changed = [key for key in was | now if was.get(key) != now.get(key)]
    if not changed:
        return f"The collectives of a step are unchanged: {totals[1]}."
    changed.sort(key=lambda key: -abs(now.get(key, _Load()).nbytes - was.get(key, _Load()).nbytes))
    rows = [
        (key[0], f"{was.get(key, _Load())} -> {now.get(key, _Load())}", places[key])
        for key in changed[:_ROWS]
    ]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    return "\n".join(
        [
            f"The collectives of a step have changed: {totals[0]} -> {totals[1]}.",
            *(f"  {op:{widths[0]}}  {change:{widths[1]}}   {place}".rstrip() for op, change, place in rows),
            *([f"  and {len(changed) - _ROWS} more"] if len(changed) > _ROWS else []),
        ]
    )


def _usual_step(captures: Sequence[Capture]) -> dict[tuple[str, str], _Load]:
    """On the rank with the most. The median leaves out what is done once, as in setting up."""
    usual: dict[tuple[str, str], _Load] = {}
    for capture in captures:
        steps = max(capture.steps, 1)
        sizes: dict[tuple[str, str], list[list[int]]] = defaultdict(lambda: [[] for _ in range(steps)])  # noqa: B023
        for call in capture.calls:
            sizes[call.op, call.source][min(call.step, steps - 1)].append(call.nbytes)
        for key, by_step in sizes.items():
            load = statistics.median_low(_Load(len(own), sum(own)) for own in by_step)
            if load.calls:
                usual[key] = max(usual.get(key, load), load)
    return usual
