"""From what is known of each rank to the verdict, without processes."""

import itertools
import signal

import pytest
from support.records import ERROR, WARNING, died, judged, lost, raised, skipped, stopped, timed_out

import everyrank
from everyrank._core.model.outcomes import Outcome, Stage
from everyrank._front.api.run import is_expected
from everyrank._launch.supervisor.decision import Incident, Record

ABORT = -signal.SIGABRT
TEARDOWN, SETUP = Stage.TEARDOWN, Stage.SETUP


def brief(verdict):
    return verdict.status.value, verdict.stage.name, [cause.rank for cause in verdict.causes]


@pytest.mark.parametrize(
    ("incidents", "wanted"),
    [
        ([], ("passed", "DESTROY", [])),
        ([raised(1), raised(0)], ("failed", "CALL", [1, 0])),
        ([died(1, stage=SETUP), raised(0)], ("crashed", "SETUP", [1, 0])),
        ([timed_out(0), stopped(1)], ("timed out", "CALL", [0])),
        ([skipped(0), raised(1)], ("failed", "CALL", [1])),
        ([skipped(1, stage=SETUP), skipped(0)], ("skipped", "SETUP", [1, 0])),
        ([skipped(0), lost(1)], ("skipped", "CALL", [0])),
        ([lost(0), died(1)], ("crashed", "CALL", [1])),
        ([lost(0), lost(1, late=True)], ("failed", "CALL", [0])),
        ([raised(0), raised(1, late=True)], ("failed", "CALL", [0])),
        ([raised(0, origin="a"), raised(1, late=True, origin="b")], ("failed", "CALL", [0])),
        ([raised(0, origin="a"), raised(1, late=True, origin="a")], ("failed", "CALL", [0, 1])),
        ([raised(0, origin="a"), lost(1, origin="a")], ("failed", "CALL", [0])),
        ([skipped(0), raised(1, late=True, stage=TEARDOWN)], ("failed", "TEARDOWN", [1])),
        ([skipped(0), died(1, ABORT, late=True, stage=TEARDOWN)], ("skipped", "CALL", [0])),
        ([skipped(0), died(1, ABORT)], ("crashed", "CALL", [1])),
        ([stopped(0, stage=TEARDOWN)], ("failed", "CALL", [])),
    ],
)
def test_causes_and_consequences(incidents, wanted):
    assert brief(judged(*incidents)) == wanted


def test_no_mixture_of_incidents_passes_and_an_early_failure_always_fails():
    kinds = (raised, lost, skipped, died, timed_out)
    for first, second, late, stage in itertools.product(kinds, kinds, (False, True), Stage):
        verdict = judged(first(0), second(1, late=late, stage=stage))
        assert verdict.status != "passed"
        if {first, *([] if late else [second])} & {raised, died, timed_out}:
            assert verdict.status != "skipped" and verdict.causes


def test_an_incident_is_a_cause_unless_it_is_marked():
    record = Record(0, Stage.CALL, {0: Incident(Outcome(0, skipped(0).outcome.status, Stage.CALL), 0)})
    assert brief(judged(raised(1), records=[record, Record(1)])) == ("failed", "CALL", [1])
    assert judged(raised(1), records=[record, Record(1)]).outcomes[0].status == "skipped"


def test_findings():
    assert judged(findings=[WARNING]).findings == (WARNING,)
    fatal = {"findings": [ERROR]}
    assert brief(judged(**fatal)) == ("failed", "CALL", [])
    assert brief(judged(lost(0), died(1, ABORT), **fatal)) == ("failed", "CALL", [])
    assert brief(judged(skipped(0), died(1, stage=SETUP), **fatal)) == ("failed", "CALL", [1])


def test_each_ranks_outcome():
    records = [Record(rank, Stage.DESTROY, ran=True, done=True) for rank in range(6)]
    records += [Record(6), Record(7, SETUP), Record(8, TEARDOWN, ran=True)]
    records[5].result, records[5].stdout, records[5].stderr = 5, "out", "err"
    verdict = judged(
        *(skipped(0), raised(0, stage=TEARDOWN), skipped(1), skipped(1, "again")),
        *(lost(2), raised(2, late=True), died(3, -1, late=True), stopped(3), died(4, 1, late=True)),
        records=records,
    )
    assert [(one.status.value, one.stage.name, one.summary) for one in verdict.outcomes] == [
        ("failed", "TEARDOWN", "ValueError: planted"),
        ("skipped", "CALL", "not here"),
        ("stopped", "CALL", "lost the connection"),
        ("crashed", "CALL", "was killed by signal 1"),
        ("stopped", "CALL", "was stopped"),
        ("passed", "DESTROY", ""),
        ("stopped", "IMPORT", "was stopped"),
        ("stopped", "SETUP", "was stopped"),
        ("stopped", "CALL", "was stopped"),
    ]
    assert (verdict.outcomes[5].result, verdict.outcomes[5].stdout, verdict.outcomes[5].stderr) == (
        5,
        "out",
        "err",
    )


def refused(verdict, phrase):
    return brief(verdict) == ("failed", "CALL", []) and verdict.inexcusable and phrase in verdict.notes[0]


@pytest.mark.parametrize("state", [{"ran": True}, {"done": True}])
def test_silence_is_no_pass(state):
    records = [Record(0, ran=True, done=True), Record(1, **state)]
    assert refused(judged(records=records), "Rank 1 did not run the test to its end")


def test_the_survivors_of_planned_faults_decide():
    assert judged(records=[Record(0, excused=True), Record(1, ran=True, done=True)]).status == "passed"
    assert refused(judged(records=[Record(0, excused=True)]), "left no rank")


def test_require_forbids_a_skip_on_some_ranks():
    require = {"require": True}
    assert refused(judged(skipped(1), spec=require), "Only rank 1 skipped (not here)")
    assert judged(skipped(0), skipped(1), spec=require).status == "skipped"


def test_our_own_fault_fails_and_keeps_the_tests_failure():
    assert refused(judged(own_fault=True), "everyrank itself failed")
    assert refused(judged(skipped(0), own_fault=True), "everyrank itself failed")
    verdict = judged(died(1), own_fault=True)
    assert brief(verdict) == ("crashed", "CALL", [1]) and verdict.inexcusable


@pytest.mark.parametrize("spec", [{"check": "strict"}, {"require": True}])
def test_an_unchecked_run_where_that_is_forbidden(spec):
    assert refused(judged(unchecked="no tap", spec=spec), "forbids: no tap.")
    assert judged(spec=spec).status == "passed"
    assert judged(skipped(0), skipped(1), unchecked="no tap", spec=spec).status == "skipped"
    failed = judged(raised(0), unchecked="no tap", spec=spec)
    assert failed.causes and failed.inexcusable and failed.unchecked == "no tap"


def test_an_unchecked_run_elsewhere():
    for spec in ({}, {"check": "off", "schedule": 1}, {"check": "off", "faults": (object(),)}):
        verdict = judged(unchecked="no tap", spec=spec)
        assert (verdict.status, verdict.unchecked, verdict.notes) == (
            "passed",
            "no tap",
            ("Checking was off: no tap.",),
        )
    assert judged(unchecked="no tap", spec={"check": "off", "require": True}) == judged()
    assert not judged(raised(0), unchecked="no tap").inexcusable
    assert judged(raised(0), unchecked="no tap", own_fault=True).inexcusable


class Matcher:
    """Like `pytest.RaisesExc`."""

    def matches(self, error):
        return isinstance(error, ValueError)


@pytest.mark.parametrize(
    ("incidents", "raises", "expected"),
    [
        ([raised(0)], None, True),
        ([raised(0, stage=SETUP)], None, True),
        ([raised(0), stopped(1)], ValueError, True),
        ([raised(0), raised(1, KeyError())], ValueError, False),
        ([raised(0), raised(1, KeyError())], (ValueError, KeyError), True),
        ([raised(0)], Matcher(), True),
        ([raised(0), raised(1, KeyError())], Matcher(), False),
        ([raised(0)], everyrank.RankCrashedError, False),
        ([raised(0), died(1)], None, False),
        ([died(1)], Exception, False),
        ([timed_out(1)], None, False),
        ([died(1)], everyrank.WorldError, True),
        ([timed_out(1)], (KeyError, everyrank.WorldTimeoutError), True),
        ([died(1, None)], everyrank.WorldError, False),
        ([raised(0, stage=Stage.RENDEZVOUS)], None, False),
        ([raised(0, stage=Stage.IMPORT)], ValueError, False),
        ([raised(0), raised(1, everyrank.UsageError())], None, False),
    ],
)
def test_what_xfail_expects(incidents, raises, expected):
    assert is_expected(judged(*incidents), raises) is expected


def test_xfail_and_findings():
    assert is_expected(judged(findings=[ERROR]))
    assert not is_expected(judged(findings=[WARNING], spec={"check": "strict"}), ValueError)
    assert not is_expected(judged(raised(0), findings=[WARNING, ERROR]), ValueError)
    assert is_expected(judged(raised(0), findings=[WARNING]), ValueError)
