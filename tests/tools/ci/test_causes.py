import hashlib

import pytest

from everyrank._tools.ci.causes import cause_of, is_report


@pytest.mark.parametrize(
    ("template", "one", "other"),
    [
        ("ValueError: <Model object at {}>", "0x7f3a9c2b1d90", "0x55d0c0ffee00"),
        (
            "OSError: no '{}'",
            "/tmp/pytest-of-a/pytest-1/test_a0/x.pt",
            "/tmp/pytest-of-b/pytest-9/test_b0/x.pt",
        ),
        ("OSError: no '{}'", "/private/var/folders/ab/T/tmp1", "/tmp/tmpx_9"),
        (
            "OSError: no '{}'",
            r"C:\Users\a\AppData\Local\Temp\tmp1\x",
            r"C:\Users\a\AppData\Local\Temp\tmp2\x",
        ),
        ("RuntimeError: Connection closed by peer {}", "[127.0.0.1]:4711", "[10.0.0.7]:53122"),
        ("RuntimeError: Connection closed by peer {}", "[::1]:4711", "[::ffff:127.0.0.1]:53122"),
        ("RuntimeError: cannot reach {}", "localhost:29500", "node-3.cluster.local:29511"),
        ("RuntimeError: cannot reach {}", "tcp://node1:29500", "tcp://node2:29511"),
        ("DistNetworkError: timed out connecting to {}.", "(127.0.0.1, 29500)", "(localhost, 40001)"),
        ("DistNetworkError: failed to listen. port: {}, useIpv6: false", "29500", "41234"),
        ("RuntimeError: Timed out waiting {}ms for recv", "30000", "30012"),
        ("Deadlock: {} waited", "rank 3", "ranks 0-2, 5"),
    ],
)
def test_what_changes_between_runs_is_ignored(template, one, other):
    assert cause_of(template.format(one), "").key == cause_of(template.format(other), "").key


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("KeyError: 'a'", "KeyError: 'b'"),
        ("KeyError: 'a'", "IndexError: 'a'"),
        ("assert 1 == 2", "assert 1 == 3"),
        ("Error at train.py:1088", "Error at model.py:1088"),
        ("OSError: no 'data/tmp/a'", "OSError: no 'data/tmp/b'"),
    ],
)
def test_different_causes_stay_apart(one, other):
    assert cause_of(one, "").key != cause_of(other, "").key


@pytest.mark.parametrize(
    ("message", "trouble"),
    [
        ("OSError: [Errno 98] Address already in use", "port"),
        ('failed on setup with "DistNetworkError: port: 29500, code: -98, name: EADDRINUSE"', "port"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out of memory"),
        ("RuntimeError: [enforce fail] DefaultCPUAllocator: can't allocate memory", "out of memory"),
        ("MemoryError", "out of memory"),
        ("Rank 1 of 2 was lost with node 1 (beta, 10.0.0.2) before the test had finished.", "lost node"),
        ('failed on setup with "Node 1 (beta, 10.0.0.2) was lost: the connection closed."', ""),
        ("OSError: [Errno 28] No space left on device", "full disk"),
        ("AssertionError: assert 'CUDA out of memory' in ''", ""),
        ("assert 'Address already in use' == ''", ""),
        ("Failed: DID NOT RAISE <class 'MemoryError'>", ""),
        ("NameError: name 'OutOfMemoryError' is not defined", ""),
        ("AttributeError: module 'errno' has no attribute 'EADDRINUSE'", ""),
        ("worker 'gw0' crashed while running 'test_a.py::test_MemoryError'", ""),
        ("RuntimeError: Connection closed by peer", ""),
        ("No space left on device was not said", ""),
        ("CheckError: expected 'No space left on device'", ""),
        ('FileNotFoundError: [Errno 2] No such file: "MemoryError.txt"', ""),
        ("ValueError: unknown message: Address already in use", ""),
        ("OSError: [Errno 28] No space left on device: 'a' -> 'b'", "full disk"),
    ],
)
def test_only_the_machines_own_faults_are_infrastructure(message, trouble):
    source = "    with raises(MemoryError):  # Address already in use"
    assert cause_of(message, source).infrastructure == trouble


def test_the_exception_inside_a_launchers_wrapper_is_the_cause():
    message = (
        "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 1 terminated with the following "
        'error:\nTraceback (most recent call last):\n  File "a.py", line 3, in main\nKeyError: 7'
    )
    text = "\n".join(f"E       {line}" for line in message.splitlines())
    assert cause_of(message, text).headline == "KeyError: 7"


def test_an_assertion_that_quotes_a_traceback_is_no_infrastructure():
    quoted = "Traceback (most recent call last):\nOSError: No space left on device"

    def trouble(exception):
        message = f"{exception}: the child said\n{quoted}"
        return cause_of(message, "\n".join(f"E   {line}" for line in message.splitlines())).infrastructure

    assert (trouble("RuntimeError"), trouble("AssertionError")) == ("full disk", "")
    assert cause_of("", f"AssertionError: {quoted}", "AssertionError").infrastructure == ""


@pytest.mark.parametrize(
    ("message", "text", "exception", "headline"),
    [
        ("1 != 2", "", "AssertionError", "AssertionError: 1 != 2"),
        ("KeyError: 1", "", "KeyError", "KeyError: 1"),
        ("", "Traceback\nKeyError: 1\nMemoryError\nmore", "MemoryError", "MemoryError"),
        ("", "first\n last \n\n", "", "last"),
        ("", "", "", "(no message)"),
        ("", "E KeyError: 1", "", "KeyError: 1"),
        ("TypeError: outer", "E   KeyError: inner", "", "TypeError: outer"),
        ("collection failure", "KeyError: source\nE   ImportError: a\nE   more", "", "ImportError: a"),
        ("collection failure", "one\ntwo", "", "collection failure"),
        ("ValueError:\n\n  second\nthird", "", "", "ValueError: second"),
        ("#x1B[31mKeyError\x1b[0m: 1\nsecond", "", "", "KeyError: 1"),
        ('failed on teardown with "OSError: leak"', "", "", "OSError: leak"),
    ],
)
def test_the_headline(message, text, exception, headline):
    assert cause_of(message, text, exception).headline == headline


def test_deadlocks_are_told_apart_by_where_they_are():
    def key(size, place):
        others = "rank 1 calls" if size == 2 else f"ranks 1-{size - 1} call"
        summary = f"Deadlock on {size} ranks: {others} barrier.  [collective-mismatch]"
        return cause_of(summary, f"{summary}\n  rank 0  barrier()  {place}").key

    assert key(4, "train.py:88 in fit") == key(2, "train.py:88 in fit") != key(4, "io.py:3 in save")


def test_our_reports_are_read_from_the_top_and_others_from_the_end():
    filler = "\nfiller" * 20_000
    first = "Deadlock.  [deadlock]"
    assert is_report(first)
    assert cause_of(first, f"{first}\n  train.py:8 in fit{filler}").key == "[deadlock] (train.py, in fit)"
    assert cause_of("", f"{filler}\nKeyError: 1").headline == "KeyError: 1"
    assert cause_of("MemoryError", "printed:\nRank 1 of 2 failed: KeyError: 3").infrastructure


def test_a_signature_stays_as_histories_hold_it():
    assert cause_of("assert 0.9 > 1e-3", "").signature == hashlib.sha256(b"assert 0 > 0").hexdigest()[:16]


def test_one_ranks_lack_of_memory_does_not_hide_anothers_bug():
    first = "Rank 0 of 2 failed: MemoryError"
    assert cause_of(first, f"{first}\n\nRank 1 was stopped.").infrastructure == "out of memory"
    assert cause_of(first, f"{first}\n\nRank 1 of 2 failed in teardown: KeyError: 3").infrastructure == ""
    assert (
        cause_of(first, f"{first}\n\nRank 1 of 2 failed: AssertionError: no MemoryError").infrastructure == ""
    )
