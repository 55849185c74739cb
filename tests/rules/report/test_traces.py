"""Traces of scripted calls. To accept a changed snapshot, copy the new file that the failure names."""

import json
import random
import sys
from itertools import count
from pathlib import Path

from everyrank._rules.checker.calls import Call, Group, Line, Site
from everyrank._rules.checker.checker import Checker
from everyrank._rules.report.trace import write_trace

SNAPSHOTS = Path(__file__).with_name("snapshots")
NOW = 1_700_000_000


class Calls:
    def __init__(self, size):
        self.checker, self.numbers = Checker(size, history=50_000), count()
        self.group = Group(1, "0", tuple(range(size)), "gloo", True)
        for rank in range(size):
            self.checker.matcher.joined(rank, 1, rank, size)

    def add(self, rank, op, began, ended=None, *, line=1, released=False, **fields):
        """Times are in microseconds."""
        matcher, number = self.checker.matcher, next(self.numbers)
        fields = {"dtype": "float32", "shapes": ((4,),), "counts": (4,), "nbytes": 16, **fields}
        site = Site((Line("<train>.py", line, "step"), Line("<train>.py", 40, "main")), op)
        matcher.issued(rank, number, Call(op, self.group, site, **fields), NOW + began / 1e6)
        matcher.accepted(rank, number)
        if ended is not None:
            matcher.completed(rank, number, None, NOW + ended / 1e6)
        elif released:
            matcher.released(rank, number)

    def write(self, folder, *, failed=False):
        self.checker.close()
        return write_trace(folder, "test_train.py::test_step[a&b]", self.checker, failed=failed)

    def events(self, folder):
        return json.loads(self.write(folder)[0].read_text())["traceEvents"]


def test_snapshots(tmp_path):
    calls = Calls(2)
    calls.add(1, "recv", 0, 300, line=3, peer=0)
    calls.add(0, "send", 100, 200, line=2, peer=1)
    for rank in range(2):
        calls.add(rank, "all_reduce", 400, 700, line=5, reduce="SUM")
        calls.add(rank, "broadcast", 500, 600, line=6 + rank, peer=0)
        calls.add(rank, ("all_reduce", "all_gather")[rank], 800, line=9 + rank)
    trace, page = calls.write(tmp_path, failed=True)
    document = json.loads(trace.read_text())
    lines = [*document.pop("traceEvents"), document]
    readable = tmp_path / "trace.jsonl"
    readable.write_text("".join(f"{json.dumps(line, sort_keys=True)}\n" for line in lines))
    for found, name in ((readable, "trace.jsonl"), (page, "page.html")):
        assert found.read_text("utf-8") == (SNAPSHOTS / name).read_text("utf-8"), found


def arrows(events):
    """The ranks that each arrow leads from and to, by the rules of Perfetto's flow tracker."""
    latest, starts, found = {}, {}, []
    for event in sorted((each for each in events if each["ph"] != "M"), key=lambda each: each["ts"]):
        if event["ph"] == "X":
            latest[event["tid"]] = event
            continue
        bound = latest[event["tid"]]
        assert bound["ts"] <= event["ts"] <= bound["ts"] + bound["dur"]
        assert bound["name"] in (("send",) if event["ph"] == "s" else ("recv", "arrived"))
        if event["ph"] == "s":
            starts[event["id"]] = bound
        elif start := starts.get(event["id"]):
            ends = (bound, start) if start["ts"] > bound["ts"] else (start, bound)
            found.append(tuple(each["pid"] - 1 for each in ends))
    return found


def test_every_arrow_leads_from_the_send_and_the_slices_of_a_track_nest(tmp_path):
    draw = random.Random(0)
    for sender in (0, 1):
        calls = Calls(2)
        for tag in range(300):
            for rank, op in ((sender, "send"), (1 - sender, "recv")):
                began = 4 * tag + draw.randrange(12)
                ended = draw.choice([None, began, began + 1, began + 9])
                calls.add(rank, op, began, ended, released=True, peer=1 - rank, tag=tag)
        events = calls.events(tmp_path)
        assert arrows(events) == [(sender, 1 - sender)] * 300
        free_at = {}
        for event in (each for each in events if each["ph"] == "X"):
            end, before = event["ts"] + event["dur"], free_at.get(event["tid"], 0)
            assert event["ts"] >= before or (event["name"] == "arrived" and end <= before)
            free_at[event["tid"]] = max(end, before)


def test_a_call_without_a_time_does_not_stretch_the_trace(tmp_path):
    calls = Calls(2)
    calls.add(0, "barrier", 0, 50)
    calls.checker.matcher.issued(0, -1, Call("new_group", Group(1, "1", (1,), "gloo")))
    calls.checker.matcher.accepted(0, -1)
    calls.checker.matcher.completed(0, -1)
    slices = [(each["name"], each["ts"]) for each in calls.events(tmp_path) if each["ph"] == "X"]
    assert slices == [("barrier", 0), ("new_group", 50)]


def test_work_grows_in_step_with_the_calls_in_flight(tmp_path):
    def lines_run(number):
        calls, lines = Calls(2), count()
        for at in range(number):
            for rank in range(2):
                calls.add(rank, "all_reduce", at, number + at)

        def tracer(*_):
            next(lines)
            return tracer

        before = sys.gettrace()
        sys.settrace(tracer)
        try:
            events = calls.events(tmp_path)
        finally:
            sys.settrace(before)
        assert len({each["tid"] for each in events if each["ph"] == "X"}) == 2 * number
        return next(lines)

    assert lines_run(1200) < 11 * lines_run(120)
