"""The watch, given scripted streams, stacks and times."""

import json
import re
import tracemalloc

import pytest

from everyrank._core.model.spec import WorldSpec
from everyrank._launch.supervisor.live_checker import LiveChecker
from everyrank._rules.checker import event_stream
from everyrank._rules.checker.calls import UNCHECKED, Call, Group, Line, Site

WAITING = 'Thread 0x01 (most recent call first):\n  File "waits.py", line 1 in _blocked\n'


def thread(*frames):
    frames = (*frames, ("/lib/threading.py", "run"), ("/lib/threading.py", "_bootstrap"))
    lines = (f'  File "{file}", line 1 in {function}\n' for file, function in frames)
    return "Thread 0x02 (most recent call first):\n" + "".join(lines)


class Script:
    def __init__(self, size=2, *, dump=WAITING, backend="gloo", **options):
        spec = WorldSpec(size=size, **options)
        self.watch = LiveChecker(spec, stacks=lambda ranks: dict.fromkeys(ranks, dump))
        self.group = Group(1, "0", tuple(range(size)), backend, True)
        self.now, self.numbers = 0.0, [0] * size
        for rank in range(size):
            self.send(rank, ("joined", 1, rank, size))

    def send(self, rank, *events):
        data = event_stream.encode(list(events))
        for piece in (data[:3], data[3:9], data[9:]):
            self.watch.feed(rank, piece)

    def call(self, rank, op, *, then="wait", file="train.py", line=1, **fields):
        number = self.numbers[rank] = self.numbers[rank] + 1
        fields = {"dtype": "float32", "shapes": ((4,),), "counts": (4,), **fields}
        call = Call(op, self.group, Site((Line(file, line, "main"),)), **fields)
        self.send(rank, ("define", number, call), ("issued", number, number, float(number)))
        if then != "abort":
            self.send(rank, ("accepted", number), ("waits", 1, [number], None, "_blocked"))
        if then == "end":
            self.send(rank, ("resumed", 1), ("completed", number, None, number + 0.5))
        elif then == "raise":
            self.send(rank, ("resumed", 1), ("broke", [number], number + 0.5))

    def finish(self, rank):
        self.send(rank, ("closed",))
        self.watch.ended(rank, cleanly=True)

    def ring(self, **fields):
        for rank in self.group.members:
            self.call(rank, "recv", peer=(rank + 1) % len(self.numbers), **fields)
        return self

    def codes_after(self, seconds):
        for _ in range(round(seconds / 0.05)):
            self.now += 0.05
            self.watch.poll(self.now)
        return [finding.code for finding in self.watch.evidence.findings]

    def codes_at_close(self):
        self.watch.close()
        return self.codes_after(0)


def test_a_deadlock_is_proved_within_a_second():
    script = Script().ring()
    assert script.codes_after(0.6) == ["deadlock"]
    assert script.watch.stuck and script.watch.evidence.fatal


@pytest.mark.parametrize(
    ("dump", "codes"),
    [
        ("", []),
        (WAITING.replace("_blocked", "compute"), []),
        (WAITING + thread(("helper.py", "send_later")), []),
        (WAITING + thread(("/lib/threading.py", "wait")), []),
        (WAITING + thread(("helper.py", "job"), ("/lib/concurrent/futures/thread.py", "_worker")), []),
        (WAITING + thread(("/lib/concurrent/futures/thread.py", "_worker")), ["deadlock"]),
        (WAITING + thread(("/lib/threading.py", "wait"), ("/env/tqdm/_monitor.py", "run")), ["deadlock"]),
    ],
)
def test_a_deadlock_needs_every_thread_to_be_known(dump, codes):
    assert Script(dump=dump).ring().codes_after(10) == codes


def test_an_ignored_deadlock_is_left_to_the_timeout():
    script = Script(ignore=("deadlock",)).ring()
    assert script.codes_after(10) == [] and not script.watch.stuck


@pytest.mark.parametrize(("caught", "codes"), [(True, []), (False, ["deadlock"])])
def test_a_short_timeout_is_a_finding_only_if_it_fails_the_test(caught, codes):
    script = Script().ring(timeout=30)
    assert script.codes_after(30) == []
    for rank in range(2):
        script.send(rank, ("resumed", 1), ("broke", [1], 0.0))
        script.watch.ended(rank, cleanly=caught)
    assert script.codes_at_close() == codes


@pytest.mark.parametrize(("then", "codes"), [("end", ["argument-mismatch"]), ("raise", [])])
def test_a_mismatch_under_a_short_timeout_waits_for_the_outcome(then, codes):
    script = Script()
    for rank, reduce in enumerate(["SUM", "MAX"]):
        script.call(rank, "all_reduce", reduce=reduce, timeout=5, then=then)
        script.watch.ended(rank, cleanly=True)
    assert script.codes_at_close() == codes


def test_an_abort_is_explained_though_the_call_was_never_confirmed():
    script = Script()
    script.call(0, "all_reduce", counts=(2,), then="abort")
    script.call(1, "all_reduce")
    assert script.codes_after(5) == []
    script.watch.ended(0, cleanly=False)
    assert script.codes_at_close() == ["argument-mismatch"]


def test_what_follows_a_failure_is_no_finding():
    script = Script()
    script.call(1, "all_reduce")
    script.send(0, ("failed",))
    script.call(0, "barrier")
    assert script.codes_after(5) == script.codes_at_close() == []


def test_a_wait_that_does_not_block_still_needs_its_peers():
    script = Script(backend="nccl")
    script.call(0, "all_reduce", then="end")
    assert script.codes_after(5) == []
    script.watch.ended(1, cleanly=True)
    assert script.codes_after(5) == []  # Its call may still be on the way.
    script.send(1, ("closed",))
    assert script.codes_after(0.05) == ["peer-finished"]


def test_a_gather_that_may_not_need_the_absent_rank_gets_longer():
    script = Script(3)
    script.call(0, "gather", peer=0)
    script.call(1, "gather", peer=0)
    script.call(2, "recv", peer=1)
    assert script.codes_after(2) == []
    assert script.codes_after(3) == ["deadlock"]


@pytest.mark.parametrize("kind", ["ring", "sizes", "one operation", "finished"])
def test_a_report_for_64_ranks_fits_on_a_screen(kind):
    script = Script(64)
    for rank in range(64):
        if kind == "sizes":
            script.call(rank, "all_gather", counts=(rank + 1,), shapes=((rank + 1,),))
        elif kind == "one operation":
            script.call(rank, "barrier" if rank == 37 else "all_gather")
        elif kind == "finished":
            script.call(rank, "barrier") if rank % 2 else script.finish(rank)
    assert len((script.ring() if kind == "ring" else script).codes_after(1)) == 1
    lines = str(script.watch.evidence.findings[0]).splitlines()
    assert len(lines) <= 12 and max(map(len, lines)) <= 160


def test_memory_stays_flat_even_if_no_two_calls_are_alike(monkeypatch):
    monkeypatch.setattr(event_stream, "MOST_KEYS", 16)
    script, sizes = Script(), []
    tracemalloc.start()
    try:
        for step in range(1200):
            for rank in range(2):
                script.call(rank, "all_reduce", counts=(step,), line=rank * (step % 2), then="end")
                script.call(rank, ("send", "recv")[rank], peer=1 - rank, tag=step, then="end")
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(sizes[900:]) - max(sizes[300:600]) < 100_000


def test_a_trace_has_a_lane_for_each_rank_and_a_page_marks_the_difference(tmp_path):
    script, name = Script(trace=tmp_path), "../tests/test_x.py::test[<script>]"
    for rank in range(2):
        script.call(rank, ("send", "recv")[rank], peer=1 - rank, then="end")
        script.call(rank, ("barrier", "all_gather")[rank], file="<b>.py")
    assert script.codes_at_close() == ["collective-mismatch"]
    notes = script.watch.write_trace(name, print, failed=True)
    page, trace = sorted(tmp_path.iterdir())
    assert notes == [f"Trace: {trace}", f"Trace: {page}"]

    events = json.loads(trace.read_text())["traceEvents"]
    lanes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [(lanes[event["pid"]], event["name"]) for event in events if event["ph"] == "X"] == [
        *[("rank 0", "send"), ("rank 0", "barrier")],
        *[("rank 1", "recv"), ("rank 1", "all_gather")],
    ]
    assert len({event["id"] for event in events if event["ph"] in "sf"}) == 1

    text = page.read_text()
    matched, differing = re.findall(r'<tr[^>]*><th scope="row">.*', text)
    assert "send(" in matched and "recv(" in matched and "first difference" not in matched
    assert "barrier(" in differing and "all_gather(" in differing and "first difference" in differing
    assert not re.search(r"<script|<b>\.py|https?:|\bsrc=\"", text)

    [second] = script.watch.write_trace(name, print, failed=False)
    assert second != notes[0]


def test_a_gap_in_the_record_ends_the_checking_and_says_why():
    script = Script()
    script.send(1, ("went_blind", "a strange tensor"))
    script.call(0, "all_reduce")
    script.call(1, "barrier")
    assert script.codes_after(5) == script.codes_at_close() == []
    assert script.watch.evidence.unchecked == "a strange tensor"


@pytest.mark.parametrize(
    ("size", "backend", "check", "told"),
    [
        (2, "gloo", "default", True),
        (1, "gloo", "default", False),
        (2, "fake", "default", False),
        (2, "gloo", "off", False),
    ],
)
def test_a_call_on_a_group_of_strangers_is_named(size, backend, check, told):
    script = Script(check=check)
    script.group = Group(UNCHECKED, "own", tuple(range(size)), backend)
    script.call(0, "all_reduce", then="end")
    script.call(0, "barrier", then="end")
    script.watch.close()
    assert (
        script.watch.evidence.left_out.startswith(
            "all_reduce(float32[4]) at train.py:1 in main was not checked"
        )
        == told
    )
    assert bool(script.watch.evidence.left_out) == told and not script.watch.evidence.unchecked
