"""Each deliberately broken backend is caught, and the same backend without its flaw is not."""

import re

import pytest
import torch

from everyrank._front.api import run_context
from everyrank._front.api.specs import make_spec
from everyrank._tools.conform.cases import FAULTS, Grade, Graded
from everyrank._tools.conform.catalogue import END, START, catalogue
from everyrank._tools.conform.driver import run_cases
from everyrank._tools.conform.grading import find_culprit
from everyrank._tools.conform.selectors import Index
from everyrank._tools.conform.target import LIMIT, Target, load

IMPORTS = ("tools.conform.flawed_backend",)


def run(flaw, selector, size=3, limit=LIMIT):
    load(IMPORTS)
    cases = catalogue([size])
    chosen = set().union(*map(Index(cases).select, selector.split(",")))
    spec = make_spec(size, backend="flawed", check="off", env={"FLAW": flaw})
    target = Target(spec, run_context.current().runner, limit, IMPORTS)
    return run_cases(target, [case for case in cases if case in chosen])


def having(grade, results):
    return [result.case.id for result in results if result.grade is grade]


def test_without_a_flaw_it_passes_even_what_gloo_fails():
    selectors = [
        "all_reduce, broadcast, all_gather, barrier|all_gather_object|invalid_argument|timeout",
        "ddp|autograd.*|group.*|in_flight|sparse_all_reduce|send_recv_tags|recv_from_any float32",
        "float32 plain world sync, scalar|transposed|strided, all_to_all_uneven plain, future",
    ]
    results = run("none", ",".join(selectors))
    assert len(results) > 300
    if torch.__version__ < "2.11":
        # Functional collectives refuse these tensors before any backend sees them.
        results = [
            result for result in results if not re.search("is_contiguous|be contiguous", result.detail)
        ]
    assert [result for result in results if result.grade is not Grade.SUPPORTED] == []


@pytest.mark.parametrize(
    ("flaw", "selector", "detail"),
    [
        ("swapped-ranks", "all_gather sync world plain", "output 0 is wrong"),
        ("swapped-ranks", "all_gather_object world plain", ""),
        ("ignored-op", "all_reduce int32 product|min|max|band|bor|bxor", "is wrong"),
        ("ignored-root", "broadcast root1|root2", "is wrong"),
        ("ignored-tag", "send_recv_tags", "the message with tag"),
        ("ignored-strides", "all_reduce strided|transposed", ""),
        ("ignored-offset", "all_reduce offset", "outside the tensor"),
        ("early-wait", "all_reduce wait|late-wait|many", "is wrong"),
        ("early-future", "all_reduce future|late-future", "is wrong"),
        ("empty-future", "ddp default|allreduce-hook|no-sync", "the gradient of"),
        ("shared-buffer", "all_reduce many", "is wrong"),
        ("forgotten-rank", "all_reduce|reduce float32 sum world plain", "is wrong"),
        ("forgotten-rank", "ddp default|fp16-hook|unused|sparse|checkpoint world", "the gradient of"),
        ("forgotten-rank", "autograd.all_reduce|autograd.reduce_scatter world", "the result is wrong"),
        ("first-shard-for-all", "autograd.all_gather world", "the gradient is wrong"),
        ("narrow-arithmetic", "all_reduce float64", "is wrong"),
        ("average-over-world", "all_reduce avg subgroup|halves", "is wrong"),
        ("dropped-tail", "broadcast|all_reduce large", "is wrong"),
        ("one-too-many", "broadcast offset", "1 elements outside the tensor"),
        ("accumulates", "all_gather|scatter float32 world plain", "is wrong"),
        ("clobbered-input", "all_gather float32 world plain", "the input, which must not change"),
        ("first-shard-for-all", "*reduce_scatter* float32 world plain", "is wrong"),
        ("first-tensor-only", "group.allreduce float32 two-tensors", "is wrong"),
        ("reversed-exchange", "*all_to_all_single*|autograd.all_to_all float32 world", "is wrong"),
        ("sparse-unreduced", "sparse_all_reduce world", "is wrong"),
        ("wrong-sender", "recv_from_any world", "recv named the senders"),
        ("no-validation", "invalid_argument broadcast-root|all_gather-list-length", "accepted an invalid"),
    ],
)
def test_a_wrong_answer_is_caught(flaw, selector, detail):
    # An empty tensor is right whatever is done to it.
    results = [result for result in run(flaw, selector)[1:-1] if result.case.layout != "empty"]
    assert results
    assert [
        result for result in results if result.grade is not Grade.WRONG or detail not in result.detail
    ] == []


def test_a_barrier_that_holds_nobody_is_caught():
    details = [result.detail for result in run("open-barrier", "barrier") if result.grade is Grade.WRONG]
    assert details
    assert all("the barrier let go before rank" in detail for detail in details)


@pytest.mark.parametrize(
    ("flaw", "grade", "detail"),
    [
        ("crashes", Grade.CRASHED, "rank 1: .*SIGSEGV"),
        ("typo", Grade.CRASHED, "KeyError"),
        ("refusal-closes-group", Grade.CRASHED, "no int8; after that the group no longer worked"),
        ("hangs", Grade.HUNG, "not over after 3 s"),
        ("one-rank-refuses", Grade.HUNG, "rank 1: RuntimeError: no int8; the other ranks were left waiting"),
    ],
)
def test_a_case_that_ends_its_world_is_blamed_and_the_rest_run(flaw, grade, detail):
    results = run(flaw, "all_reduce int32|int8|uint8 sum", size=2, limit=3 if grade is Grade.HUNG else LIMIT)
    assert [result.case.dtype for result in results] == ["", "int32", "int8", "uint8", ""]
    assert [result.grade for result in results] == [*[Grade.SUPPORTED] * 2, grade, *[Grade.SUPPORTED] * 2]
    assert re.search(detail, results[2].detail)


def test_an_error_that_spoils_later_cases_is_blamed_in_their_place():
    results = run("refusal-deafens", "all_to_all float16|int64|int16|int8|uint8|bool", size=2)
    assert {result.case.dtype: result.grade.value for result in results[1:-1]} == {
        **dict.fromkeys(("int64", "uint8", "bool"), "supported"),
        **dict.fromkeys(("float16", "int8"), "unsupported"),
        "int16": "crashed",
    }
    (detail,) = [result.detail for result in results if result.grade is Grade.CRASHED]
    assert "no such dtype; after that, all_to_all uint8 sync world plain ranks2 ended as wrong" in detail


def test_a_fault_that_does_not_happen_again_is_still_a_fault():
    refused, wrong = catalogue([2])[:2]
    (result,) = find_culprit(
        Graded(wrong, Grade.WRONG, "1, expected 2"),
        [Graded(refused, Grade.UNSUPPORTED)],
        lambda cases: Graded(cases[-1], Grade.SUPPORTED),
    )
    assert (result.case, result.grade) == (wrong, Grade.WRONG)
    assert result.detail == "1, expected 2; it did not happen again in a fresh world"


def test_a_timeout_that_never_fires_is_caught():
    assert having(Grade.HUNG, run("no-timeout", "timeout recv-group", 2, limit=2)) == [
        "timeout recv-group ranks2"
    ]


def test_a_backend_that_takes_longer_to_connect_than_the_timeout_under_test_is_not_blamed():
    assert {result.grade for result in run("slow-to-connect", "timeout recv-group", 2)} == {Grade.SUPPORTED}


def test_a_backend_that_cannot_start_is_a_fault_and_nothing_counts_as_run():
    start, *rest = run("no-start", "barrier")
    assert (start.case.operation, start.grade) == (START, Grade.CRASHED)
    assert "no licence" in start.detail
    assert {result.grade for result in rest} == {Grade.NOT_RUN}


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch does not shut a backend down")
def test_a_crash_after_the_last_case_is_a_fault():
    faults = [result for result in run("crashes-at-the-end", "barrier world") if result.grade in FAULTS]
    assert [(result.case.operation, result.grade) for result in faults] == [(END, Grade.CRASHED)]


def test_an_operation_that_always_hangs_is_given_up_and_the_others_are_run():
    results = run("hangs", "all_reduce|all_gather int8", size=2, limit=1.5)
    grades = [result.grade for result in results if result.case.operation == "all_reduce"]
    assert grades == [Grade.HUNG] * 3 + [Grade.NOT_RUN] * 4
    assert "all_gather int8 sync world plain ranks2" in having(Grade.SUPPORTED, results)


def test_a_clean_error_stays_clean_where_all_reduce_never_works():
    results = run("no-all-reduce", "all_reduce|all_gather int32|int8 sync")
    assert {(result.case.operation, result.grade) for result in results[1:-1]} == {
        ("all_reduce", Grade.UNSUPPORTED),
        ("all_gather", Grade.SUPPORTED),
    }
