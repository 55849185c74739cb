"""What a dump of a rank's threads proves."""

import pytest
from support.scripted_calls import Ranks

from everyrank._core.system.stacks import StackFrame
from everyrank._rules.checker import idle_threads


def frames(*places):
    return [StackFrame(file, 1, function) for file, function in places]


WAITING = frames(("/env/everyrank/_rank/tap/waits.py", "_blocked"), ("train.py", "main"))
INSIDE = frames(("backend.py", "barrier"), ("/env/everyrank/_rank/tap/kernels.py", "_in_backend"))
BUSY = frames(("train.py", "main"))


@pytest.mark.parametrize(
    "python", ["/usr/lib/python3.11", "/opt/py", "/usr/lib64/python3", "C:\\Python\\Lib"]
)
@pytest.mark.parametrize(
    ("files", "idle"),
    [
        ([], False),
        (["/home/me/lib/train.py"], False),
        (["/env/tqdm/_monitor.py"], True),
        (["/env/tqdm/_monitor.py", "/home/me/lib/train.py"], False),
        (["/env/tqdm/std.py", "/env/tqdm/_monitor.py"], True),
        (["{}/multiprocessing/queues.py"], True),
        (["{}/multiprocessing/queues.py", "/home/me/threading.py"], False),
        (["{}/concurrent/futures/thread.py"], True),
        (["/home/me/lib/train.py", "{}/concurrent/futures/thread.py"], False),
    ],
)
def test_a_thread_is_idle_by_where_it_began_whatever_the_folders_are_called(python, files, idle):
    start = [(f"{python}/threading.py", name) for name in ("run", "_bootstrap_inner", "_bootstrap")]
    stack = [(file.format(python), "_worker") for file in files]
    if "\\" in python:
        stack = [(file.replace("/", "\\"), name) for file, name in stack]
    assert idle_threads.is_idle(frames(*stack, *start)) == idle
    assert not idle_threads.is_idle(frames(*stack, start[0]))


def test_a_thread_without_python_frames_is_idle_and_another_function_of_the_pool_is_not():
    assert idle_threads.is_idle([])
    assert not idle_threads.is_idle(
        frames(("/py/concurrent/futures/thread.py", "shutdown"), ("threading.py", "_bootstrap"))
    )


@pytest.mark.parametrize(
    ("calls", "stacks", "proved"),
    [
        ({1: "wait"}, {1: WAITING}, True),
        ({0: "wait"}, {0: WAITING}, True),
        ({1: "wait", -1: "wait"}, {1: WAITING}, True),
        ({1: "wait"}, {1: BUSY}, False),
        ({1: "wait"}, {1: BUSY + WAITING}, False),
        ({1: "wait"}, {1: []}, False),
        ({1: "wait"}, {2: []}, False),
        ({}, {}, False),
        ({1: "wait"}, {1: WAITING, 2: BUSY}, False),
        ({1: "wait"}, {1: WAITING, **{thread: [] for thread in range(2, 100)}}, True),
        ({1: "wait"}, {1: WAITING, **{thread: [] for thread in range(2, 101)}}, False),
        ({1: "inside"}, {1: INSIDE}, True),
        ({1: "inside"}, {1: BUSY}, False),
        ({1: "wait", 2: "inside"}, {1: INSIDE}, True),
        ({1: "wait", 2: "inside"}, {1: WAITING}, False),
        ({1: "inside"}, {1: INSIDE, 2: INSIDE}, False),
    ],
)
def test_the_stacks_must_show_what_the_rank_reported(calls, stacks, proved):
    ranks = Ranks()
    for thread, then in calls.items():
        ranks.call(0, "barrier", then, thread=thread)
    assert idle_threads.all_waiting(stacks, ranks.matcher.ranks[0]) == proved


def test_a_wait_that_names_no_frame_may_be_anywhere():
    ranks = Ranks()
    ranks.matcher.waits(0, 1, [], None, "")
    assert idle_threads.all_waiting({1: BUSY}, ranks.matcher.ranks[0])
