"""The catalogue, the words that name its cases, and known gaps."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everyrank._core.model.errors import UsageError
from everyrank._tools.conform import tables
from everyrank._tools.conform.cases import Grade, Graded
from everyrank._tools.conform.catalogue import DTYPES, NO_DTYPE, WAYS, catalogue
from everyrank._tools.conform.gaps import GAP_GRADES, gap_line, parse_gaps, surprises
from everyrank._tools.conform.selectors import Index, selections

CASES = catalogue([2, 3, 4])
INDEX = Index(CASES)
REDUCE = [case for case in CASES if case.operation == "reduce"]


def graded(grades, cases=REDUCE):
    """`grades` maps a selector to a grade, and the last that names a case wins."""
    chosen = {case: grade for selector, grade in grades.items() for case in INDEX.select(selector)}
    return [Graded(case, chosen.get(case, Grade.SUPPORTED), "why") for case in cases]


def judged(grades, *gaps):
    return surprises(graded(grades), parse_gaps(gaps), lambda case: f"run({case.id!r})")


def test_there_are_thousands_of_cases_and_each_has_its_own_id_and_a_cell():
    assert len({case.id for case in CASES}) == len(CASES) > 2000
    assert {case.column for case in CASES} == {*DTYPES, NO_DTYPE, *WAYS}


def test_an_id_names_its_case_alone():
    for case in CASES[::7]:
        assert INDEX.select(case.id) == {case}


def test_one_rank_is_given_nothing_that_needs_a_peer():
    assert not Index(catalogue([1])).select("*send*|*recv*|timeout")


def test_a_selector_has_alternatives_and_wildcards():
    found = INDEX.select("ranks2 all_reduce|reduce *int8 bxor")
    assert {(case.operation, case.dtype) for case in found} == {
        (operation, dtype) for operation in ("all_reduce", "reduce") for dtype in ("int8", "uint8")
    }
    assert len(found) == 4


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("allreduce", "Did you mean 'all_reduce'"),
        ("all_reduce int8|int7", "Unknown word 'int7'"),
        ("int8 int16", "No case has all the words"),
        ("", "No case has all the words"),
    ],
)
def test_a_selector_that_names_nothing_is_refused(selector, message):
    with pytest.raises(UsageError, match=message):
        INDEX.check(selector)


@pytest.mark.parametrize("gaps", [["reduce int8"], ["broken: reduce"], ["wrong:"], [3], "wrong: reduce"])
def test_a_malformed_gap_is_refused(gaps):
    with pytest.raises(UsageError, match="gap"):
        parse_gaps(gaps)


def test_clusters_name_the_cause_and_nothing_else():
    results = graded({"reduce|gather strided": Grade.WRONG, "reduce int16|int8": Grade.UNSUPPORTED}, CASES)
    assert [gap_line(selection) for selection in selections(results, GAP_GRADES)] == [
        "wrong: reduce|gather strided",
        "unsupported: reduce int16|int8",
    ]


SELECTORS = st.lists(
    st.sampled_from(sorted({word for case in REDUCE for word in case.id.split()})), max_size=2
)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.dictionaries(SELECTORS.map(" ".join), st.sampled_from(Grade), max_size=5))
def test_the_gaps_that_a_run_prints_are_exactly_what_the_suite_needs(grades):
    gaps = [gap_line(selection) for selection in selections(graded(grades), GAP_GRADES)]
    assert judged(grades, *gaps) == []
    for grade in {gap.partition(":")[0] for gap in gaps}:
        assert judged(grades, *(gap for gap in gaps if not gap.startswith(grade)))


def test_a_new_gap_comes_with_its_line_and_its_script():
    (message,) = judged({"strided": Grade.WRONG})
    assert message.startswith("New gap: 'wrong: reduce strided'")
    assert "run('reduce float32 sum root0 sync world strided ranks2')" in message


def test_a_gap_excuses_only_its_own_grades():
    (message,) = judged({"int8": Grade.CRASHED}, "unsupported: int8")
    assert message.startswith("New gap: 'crashed: reduce int8'")
    assert judged({"int8": Grade.CRASHED}, "wrong|crashed: int8") == []


def test_an_unsupported_gap_closes_case_by_case_and_a_fault_when_none_is_left():
    assert judged({"int8 sum": Grade.UNSUPPORTED}, "unsupported: int8")[0].startswith("Closed gap")
    assert judged({"int8 sum": Grade.WRONG}, "wrong: int8") == []
    assert judged({}, "wrong: int8")[0].startswith("Closed gap: 'wrong: int8'")


def test_a_cell_shows_the_worst_of_its_cases():
    grades = {"int8|int32": Grade.UNSUPPORTED, "int8|int16 max": Grade.WRONG, "bool min": Grade.UNSUPPORTED}
    by_dtype, by_way = tables.tables(graded(grades | {"large ranks4": Grade.HUNG}))
    row = dict(zip(by_dtype.header, by_dtype.rows[0], strict=True))
    assert [row[name] for name in ("f32", "i32", "i16", "i8", "bool")] == [
        "ok",
        "no",
        "WRONG",
        "WRONG",
        "some",
    ]
    assert by_way.rows[0][by_way.header.index("large")] == "HUNG"
