"""`everyrank.conformance`, as a vendor uses it."""

import unittest

import pytest
import torch

from everyrank import RankCrashedError, RankFailedError, UsageError, WorldTimeoutError
from everyrank.conformance import repeat, suite

FLAWED = {"backend": "flawed", "device": "cpu", "imports": ["tools.conform.flawed_backend"]}


def outcome(name, **keywords):
    result = unittest.TestResult()
    suite(**FLAWED | {"ranks": [2]} | keywords)(name).run(result)
    assert (result.testsRun, result.errors) == (1, [])
    return "".join(text for _, text in result.failures + result.skipped)


def test_a_new_gap_fails_until_it_is_listed_and_again_when_it_closes(monkeypatch):
    gaps = ["wrong: group.allreduce two-tensors"]
    monkeypatch.setenv("FLAW", "first-tensor-only")
    assert f"New gap: {gaps[0]!r}" in outcome("test_group_allreduce_ranks2")
    assert outcome("test_group_allreduce_ranks2", gaps=gaps) == ""
    monkeypatch.delenv("FLAW")
    assert f"Closed gap: {gaps[0]!r}" in outcome("test_group_allreduce_ranks2", gaps=gaps)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("no-start", "The ranks did not start"),
        pytest.param(
            "crashes-at-the-end",
            "'crashed: destroy_process_group'",
            marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 does not call shutdown()"),
        ),
    ],
)
def test_a_world_that_starts_or_ends_badly_fails_its_tests(monkeypatch, flaw, message):
    monkeypatch.setenv("FLAW", flaw)
    assert message in outcome("test_gather_object_ranks2")


def test_missing_hardware_skips_and_says_what_is_missing():
    assert "cuda" in outcome("test_barrier_ranks63", backend="nccl", device="cuda", ranks=[63])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gaps": ["wrong: allreduce"]}, "Did you mean 'all_reduce'"),
        ({"ranks": 2}, "list of world sizes"),
        ({"ranks": []}, "list of world sizes"),
        ({"ranks": [64]}, "from 1 to 63"),
        ({"timeout": 0}, "seconds that one case may take"),
        ({"backend": 3}, "backend must be a name"),
    ],
)
def test_a_mistake_is_refused_at_collection(keywords, message):
    with pytest.raises(UsageError, match=message):
        suite(**keywords)


@pytest.mark.parametrize(
    ("flaw", "error", "message"),
    [
        ("forgotten-rank", RankFailedError, "the tensor is wrong in"),
        ("crashes", RankCrashedError, "flawed_backend.py"),
        ("hangs", WorldTimeoutError, "flawed_backend.py"),
    ],
)
def test_repeat_shows_where_the_backend_was(monkeypatch, flaw, error, message):
    monkeypatch.setenv("FLAW", flaw)
    with pytest.raises(error, match=message):
        repeat("all_reduce int8 sum ranks2", timeout=1 if flaw == "hangs" else 60, **FLAWED)


@pytest.mark.parametrize(
    ("case", "message"),
    [("all_reduce int8 sum", "one world size"), ("all_reduce int8 ranks2", "names 7 cases")],
)
def test_repeat_takes_one_case(case, message):
    with pytest.raises(UsageError, match=message):
        repeat(case)
