import os
import select
import subprocess
import sys
import time
import uuid
from dataclasses import replace

import psutil
import pytest

import everyrank
from everyrank._front.api import run_context
from everyrank._launch.engines.runner import library_runner
from everyrank._rank.platform import device_of, leases, locks
from everyrank._rank.platform.leases import lease
from everyrank._rank.platform.locks import try_lock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and select on pipes")

# Leases as many as each line of input says, one lease inside the other, and prints what it got.
HOLDER = """
import contextlib, sys
from everyrank._rank.platform.leases import lease
with contextlib.ExitStack() as stack:
    for line in sys.stdin:
        print(*stack.enter_context(lease(sys.argv[1], sys.argv[2], int(line))), sep="", flush=True)
"""


class Holder:
    def __init__(self, kind, devices):
        self.process = subprocess.Popen(
            [sys.executable, "-c", HOLDER, kind, devices],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def ask(self, count):
        self.process.stdin.write(b"%d\n" % count)
        return self

    def answered(self, within=0.0):
        return bool(select.select([self.process.stdout], [], [], within)[0])

    def got(self):
        assert self.answered(within=120)
        return self.process.stdout.readline().decode().strip()

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(120) == 0


@pytest.fixture
def kind():
    return uuid.uuid4().hex


@pytest.fixture
def holder(kind):
    made = []
    yield lambda devices, kind=kind: made.append(Holder(kind, devices)) or made[-1]
    for each in made:
        each.process.kill()
        with each.process:
            pass


def taken(name):
    release = try_lock(name)
    if release:
        release()
    return release is None


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stands_at(kind, place):
    until(lambda: taken(f"{kind} queue {place}") and not taken(f"{kind} queue {place + 1}"))


def test_worlds_that_fit_run_side_by_side_and_the_next_waits(kind, holder):
    first, second, third = (holder("abcd") for _ in range(3))
    assert (first.ask(2).got(), second.ask(2).got()) == ("ab", "cd")
    assert not leases._has_queue(kind)
    third.ask(1)
    until(lambda: leases._has_queue(kind))
    assert not third.answered(within=0.1)
    second.finish()
    assert third.got() in ("c", "d")


def test_small_worlds_do_not_overtake_a_large_one_or_each_other(kind, holder):
    running, large, *small = (holder("ab") for _ in range(5))
    assert running.ask(1).got() == "a"
    large.ask(2)
    stands_at(kind, 0)
    for place, each in enumerate(small, start=1):
        each.ask(1)
        stands_at(kind, place)
    assert not any(each.answered() for each in (large, *small))

    running.finish()
    assert large.got() == "ab"
    assert not any(each.answered() for each in small)
    large.finish()
    assert {small[0].got(), small[1].got()} == {"a", "b"}
    assert not small[2].answered(within=0.1)
    small[1].finish()
    assert small[2].got() in ("a", "b")


def test_a_killed_holder_or_waiter_frees_its_place_and_leaves_no_file(kind, holder, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    running, waiting, last = (holder("a") for _ in range(3))
    running.ask(1).got()
    for place, each in enumerate((waiting, last)):
        each.ask(1)
        stands_at(kind, place)
    waiting.process.kill()
    running.process.kill()
    assert last.got() == "a"
    assert not list(tmp_path.iterdir())


def test_a_lease_inside_a_lease_takes_free_devices_and_then_its_own(kind):
    with lease(kind, "abc", 2) as outer:
        with lease(kind, "abc", 1) as free, lease(kind, "abc", 3) as every:
            assert (outer, free, every) == (["a", "b"], ["c"], ["a", "b", "c"])
        assert [taken(f"{kind} device {name}") for name in "abc"] == [True, True, False]
    assert not any(taken(f"{kind} device {name}") for name in "abc")


def test_two_processes_that_each_want_the_others_device_both_finish(kind, holder):
    first, second = holder("ab"), holder("ab")
    assert (first.ask(1).got(), second.ask(1).got()) == ("a", "b")
    first.ask(2)
    stands_at(kind, 0)
    second.ask(2)
    assert first.got() == "ab"
    first.finish()
    assert second.got() == "ab"


def test_idle_ranks_give_their_devices_to_a_run_that_waits(install, holder, monkeypatch, request):
    source = """
        def nothing(index): pass
        ACME = Device(
            "acme", backend="gloo", torch_type="cpu", count=lambda: 1, select=nothing, synchronize=nothing
        )
    """
    install(source, devices=["acme"])
    # The session's fork server began before the package was installed.
    here = replace(run_context.current(), runner=library_runner(print))
    request.addfinalizer(here.runner.close)
    monkeypatch.setattr(run_context, "current", lambda: here)

    def rank_pid():
        return everyrank.run(lambda world: os.getpid(), 1, device="acme", engine="pool")

    first = rank_pid()
    assert rank_pid() == first and taken("cpu device 0")
    waiting = holder("0", "cpu")
    assert waiting.ask(1).got() == "0" and not psutil.pid_exists(first[0])


def test_what_an_ancestor_has_leased_is_not_ours_to_give(acme, monkeypatch):
    kind = device_of("acme").torch_type
    release = try_lock(f"{kind} queue 0")
    assert leases.awaited("acme")
    monkeypatch.setenv(f"EVERYRANK_LEASED_{kind.upper()}", "0")
    assert not leases.awaited("acme")
    release()


def test_an_interrupted_wait_keeps_nothing(kind, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    release = try_lock(f"{kind} device b")
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", interrupt)
        with pytest.raises(KeyboardInterrupt), lease(kind, "ab", 2):
            pass
    release()
    assert not taken(f"{kind} device a") and not leases._has_queue(kind)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_lease(kind):
    reading, writing = os.pipe()
    with lease(kind, "a", 1):
        if (child := os.fork()) == 0:
            try:
                os.close(writing)
                os.read(reading, 1)
            finally:
                os._exit(0)
    try:
        until(lambda: not taken(f"{kind} device a"))
    finally:
        os.close(writing)
        os.close(reading)
        os.waitpid(child, 0)


def test_the_lock_of_other_systems(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(locks.tempfile, "tempdir", str(tmp_path))
    release = locks._lock_file(kind)
    assert locks._lock_file(kind) is None
    release()
    locks._lock_file(kind)()
