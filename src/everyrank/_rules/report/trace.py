"""Writes a test's calls in the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

import hashlib
import heapq
import json
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from everyrank._rules.checker import phrases
from everyrank._rules.checker.calls import GATE, POINT_TO_POINT
from everyrank._rules.checker.checker import Checker
from everyrank._rules.checker.state import Op
from everyrank._rules.report.trace_page import render_page

VERSION = 1


def write_trace(folder: Path, name: str, checker: Checker, *, failed: bool) -> list[Path]:
    """The trace, and for a failed test also a page. An earlier run's files for this test are replaced."""
    lanes = [[op for op in rank.recent if op.call.group.epoch != GATE] for rank in checker.matcher.ranks]
    folder.mkdir(parents=True, exist_ok=True)
    stem = _stem(name, folder)
    trace, page = folder / f"{stem}.json", folder / f"{stem}.html"
    document = {
        "traceEvents": list(_events(lanes, set(checker.blamed))),
        "displayTimeUnit": "ms",
        "otherData": {"version": VERSION, "test": name, "findings": list(map(str, checker.findings))},
    }
    trace.write_text(json.dumps(document), encoding="utf-8")
    if not failed:
        page.unlink(missing_ok=True)
        return [trace]
    page.write_text(render_page(name, lanes, checker), encoding="utf-8", errors="backslashreplace")
    return [trace, page]


_written: set[Path] = set()


def _stem(name: str, folder: Path) -> str:
    """Readable, safe on any file system, and different for different names and for each job of one test."""
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[-120:].lstrip("-.")
    base = f"{readable}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
    stems = (base if number == 1 else f"{base}-{number}" for number in count(1))
    stem = next(stem for stem in stems if folder / stem not in _written)
    _written.add(folder / stem)
    return stem


class _Slice(NamedTuple):
    """A call, in microseconds from the start of the trace."""

    op: Op
    began: int
    ended: int


def _spans(lanes: Sequence[Sequence[Op]]) -> list[list[_Slice]]:
    timed = [op for lane in lanes for op in lane if op.began]
    start = min((op.began for op in timed), default=0.0)
    end = max((op.ended or op.began for op in timed), default=0.0) + 0.001
    spans: list[list[_Slice]] = [[] for _ in lanes]
    for lane, own in zip(lanes, spans, strict=True):
        for op in lane:
            if op.began:
                until = max(op.began, op.ended or (op.began if op.released else end))
                own.append(_Slice(op, round((op.began - start) * 1e6), round((until - start) * 1e6)))
            else:
                # The thread engine does not time a new_group that the rank is no member of.
                at = own[-1].ended if own else 0
                own.append(_Slice(op, at, at))
        own.sort(key=lambda span: span.began)
    return spans


class _Tracks:
    """Slices on one track must nest, so calls that are in flight together get tracks of their own."""

    def __init__(self) -> None:
        self._busy: list[tuple[int, int]] = []
        self._free: list[int] = []

    def take(self, began: int, ended: int) -> int:
        """The lowest track that is free. Ask in the order of `began`."""
        while self._busy and self._busy[0][0] <= began:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        track = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (ended, track))
        return track


def _events(lanes: Sequence[Sequence[Op]], blamed: set[Op]) -> Iterator[dict[str, Any]]:
    spans = _spans(lanes)
    sent = {op.index: began for lane in spans for op, began, _ in lane if op.call.op == "send"}
    sent.pop(None, None)
    # No two ranks may share a thread's id, however many tracks they have.
    stride = max([1000, *map(len, lanes)])
    for rank, lane in enumerate(spans):
        yield {"ph": "M", "pid": rank + 1, "name": "process_name", "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "pid": rank + 1, "name": "process_sort_index", "args": {"sort_index": rank}}
        tracks, named = _Tracks(), 0
        for span in lane:
            op, began, ended = span
            arrow = list(_arrow(span, sent))
            track = tracks.take(began, max([ended, *(each["ts"] + each.get("dur", 0) for each in arrow)]))
            where = {"pid": rank + 1, "tid": (rank + 1) * stride + track}
            if track == named:
                named += 1
                yield {"ph": "M", **where, "name": "thread_name", "args": {"name": "calls"}}
            name, details = op.call.site.api or op.call.op, _details(op, op in blamed)
            yield {"ph": "X", **where, "ts": began, "dur": ended - began, "name": name, "args": details}
            yield from ({**each, **where} for each in arrow)


def _arrow(span: _Slice, sent: dict[int | None, int]) -> Iterator[dict[str, Any]]:
    """This call's end of the arrow from a send to its receive."""
    op, began, ended = span
    if op.call.op not in POINT_TO_POINT or op.index is None or op.index not in sent:
        return
    flow = {"cat": "message", "name": "message", "id": op.index + 1}
    if op.call.op == "send":
        yield {"ph": "s", "ts": began, **flow}
        return
    # Perfetto drops an arrow whose end it reads before its start.
    arrived = max(began, ended - 1, sent[op.index] + 1)
    if began < sent[op.index] or arrived >= ended:
        # It also points an arrow at whichever slice began later, so this one needs a slice of its own.
        yield {"ph": "X", "ts": arrived, "dur": 1, "cat": "message", "name": "arrived", "args": {}}
    yield {"ph": "f", "ts": arrived, "bp": "e", **flow}


def _details(op: Op, blamed: bool) -> dict[str, Any]:
    call = op.call
    details: dict[str, Any] = {
        "call": phrases.call(call, inner=True),
        "group": phrases.group(call.group),
        "line": phrases.place(call.site),
        "bytes": call.nbytes,
        "outcome": phrases.outcome(op),
    }
    if op.index is not None and call.op not in (*POINT_TO_POINT, "new_group"):
        details["number"] = op.index + 1
    if blamed:
        details["in_finding"] = True
    return details
