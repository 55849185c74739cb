"""Writes a test's calls in the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from everyrank._checker import phrases
from everyrank._checker.calls import GATE, POINT_TO_POINT
from everyrank._checker.checker import Checker
from everyrank._checker.state import Op
from everyrank._report.trace_page import render_page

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


def _events(lanes: Sequence[Sequence[Op]], blamed: set[Op]) -> Iterator[dict[str, Any]]:
    ops = [op for lane in lanes for op in lane]
    start = min((op.began for op in ops), default=0.0)
    end = max((op.ended or op.began for op in ops), default=0.0) + 0.001
    for rank, lane in enumerate(lanes):
        yield {"ph": "M", "pid": rank + 1, "name": "process_name", "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "pid": rank + 1, "name": "process_sort_index", "args": {"sort_index": rank}}
        # Slices on one track must nest, so calls that are in flight together get tracks of their own.
        free_at: list[float] = []
        for op in lane:
            until = op.ended or (op.began if op.released else end)
            track = next((at for at, time in enumerate(free_at) if time <= op.began), len(free_at))
            where = {"pid": rank + 1, "tid": (rank + 1) * 1000 + track}
            if track == len(free_at):
                free_at.append(until)
                yield {"ph": "M", **where, "name": "thread_name", "args": {"name": "calls"}}
            free_at[track] = until
            began, ended = round((op.began - start) * 1e6), round((until - start) * 1e6)
            name = op.call.site.api or op.call.op
            details = _details(op, op in blamed)
            yield {
                "ph": "X",
                **where,
                "ts": began,
                "dur": max(ended - began, 0),
                "name": name,
                "args": details,
            }
            if op.call.op in POINT_TO_POINT and op.index is not None:
                flow = {**where, "cat": "message", "name": "message", "id": op.index + 1}
                if op.call.op == "send":
                    yield {"ph": "s", "ts": began, **flow}
                else:
                    yield {"ph": "f", "ts": max(began, ended - 1), "bp": "e", **flow}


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
