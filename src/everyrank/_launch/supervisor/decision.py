"""What is known of each rank, and the verdict that follows. No I/O."""

from __future__ import annotations

import pickle
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from everyrank._core.model.errors import UsageError
from everyrank._core.model.findings import Finding
from everyrank._core.model.messages import ErrorRaised
from everyrank._core.model.names import name_ranks
from everyrank._core.model.outcomes import Outcome, Stage, Status, Verdict
from everyrank._launch.supervisor.policy import OWN_FAULT, Evidence
from everyrank._rank.worker import exceptions

_FAILURES = (Status.FAILED, Status.CRASHED, Status.TIMED_OUT)


@dataclass(eq=False)
class Incident:
    outcome: Outcome
    order: float
    late: bool = False
    """It came after we had begun to stop the ranks."""
    lost_peer: bool = False


@dataclass(eq=False)
class Record:
    rank: int
    stage: Stage | None = None
    """None until the rank's first message."""
    incidents: dict[object, Incident] = field(default_factory=dict)
    ran: bool = False
    """It was let into the test's body."""
    done: bool = False
    excused: bool = False
    """A planned fault has taken it out, so the others decide."""
    result: object = None
    stdout: str = ""
    stderr: str = ""

    def new_outcome(self, message: ErrorRaised) -> Outcome | None:
        """None if the message only renders a known exception better, which is taken over."""
        if known := self.incidents.get(message.serial):
            known.outcome = replace(known.outcome, details=message.outcome.details)
            return None
        error = None if message.error is None else exceptions.unpack(message.error)
        return replace(message.outcome, exception=error)

    def load_result(self, pickled: bytes | None) -> Outcome | None:
        """Returns a failure if the result cannot be loaded."""
        try:
            self.result = None if pickled is None else pickle.loads(pickled)
        except Exception as error:
            problem = UsageError(f"The rank's result cannot be unpickled in the caller: {error!r}")
            return replace(exceptions.describe(problem, self.rank, Stage.CALL, ""), exception=problem)
        return None


def decide(records: Sequence[Record], evidence: Evidence) -> Verdict:
    advice = tuple(evidence.advice)
    findings = [finding for finding in evidence.findings if finding not in advice]
    verdict = _merge(records, findings, evidence.fatal, evidence.spec.require)
    verdict = replace(verdict, advice=advice, observed=evidence.observed)
    if evidence.own_fault and verdict.status not in _FAILURES:
        verdict = _refused(verdict, f"{OWN_FAULT}.")
    if evidence.own_fault or any(map(_is_inexcusable, verdict.causes)):
        verdict = replace(verdict, inexcusable=True)
    if evidence.left_out:
        verdict = replace(verdict, left_out=evidence.left_out)
    if evidence.unchecked:
        note, forbidden = evidence.judge_unchecked()
        verdict = replace(verdict, unchecked=evidence.unchecked)
        if forbidden and verdict.status is Status.PASSED:
            return _refused(verdict, note)
        verdict = replace(verdict, notes=(*verdict.notes, note), inexcusable=verdict.inexcusable or forbidden)
    return verdict


def _merge(records: Sequence[Record], findings: Sequence[Finding], fatal: bool, require: bool) -> Verdict:
    incidents = sorted(
        (one for record in records for one in record.incidents.values()), key=lambda i: i.order
    )
    causes = _causes(incidents, fatal)
    outcomes = tuple(_outcome(record, causes) for record in records)
    verdict = Verdict(Status.PASSED, Stage.DESTROY, outcomes, findings=tuple(findings))
    failures = tuple(cause for cause in causes if cause.status in _FAILURES)
    if fatal:
        return replace(verdict, status=Status.FAILED, stage=Stage.CALL, causes=failures)
    if failures:
        return replace(verdict, status=failures[0].status, stage=failures[0].stage, causes=failures)
    if causes:
        skipping = {cause.rank for cause in causes}
        if require and len(skipping) < len(records):
            return _refused(
                verdict,
                f"Only {name_ranks(skipping)} skipped ({causes[0].summary}), which --ranks-require forbids.",
            )
        return replace(verdict, status=Status.SKIPPED, stage=causes[0].stage, causes=tuple(causes))
    deciding = [outcome for outcome in outcomes if not records[outcome.rank].excused]
    if not deciding:
        return _refused(
            verdict, "The planned faults left no rank to finish the test. Spare one, or restart them."
        )
    if unfinished := [outcome.rank for outcome in deciding if outcome.status is not Status.PASSED]:
        who = name_ranks(unfinished).capitalize()
        return _refused(verdict, f"{who} did not run the test to its end, and no rank said why.")
    return verdict


def _refused(verdict: Verdict, why: str) -> Verdict:
    """A failure that no rank has caused."""
    return replace(verdict, status=Status.FAILED, stage=Stage.CALL, causes=(), notes=(why,), inexcusable=True)


def _is_inexcusable(cause: Outcome) -> bool:
    """It says nothing about the test: the world could not be made, lost its server, or was misused."""
    lost = cause.status is Status.CRASHED and cause.exit_code is None
    return cause.stage < Stage.SETUP or lost or isinstance(cause.exception, UsageError)


def _causes(incidents: Sequence[Incident], fatal: bool) -> list[Outcome]:
    real = [incident for incident in incidents if incident.outcome.status is not Status.STOPPED]
    first_hand = [incident for incident in real if not _may_be_consequence(incident, fatal)]
    if not first_hand and not fatal:
        # Nothing explains the lost connections, so they are all that there is to show.
        return [incident.outcome for incident in real if not incident.late]
    origins = {incident.outcome.origin for incident in first_hand} - {""}
    # A rank that failed in the same way just after the stop began is a cause too.
    return [
        incident.outcome
        for incident in real
        if incident in first_hand or (not incident.lost_peer and incident.outcome.origin in origins)
    ]


def _may_be_consequence(incident: Incident, fatal: bool) -> bool:
    outcome = incident.outcome
    # gloo aborts when it is sent more bytes than it expects.
    aborted = outcome.exit_code == -signal.SIGABRT
    if incident.lost_peer or (aborted and fatal):
        return True
    return incident.late and (outcome.stage <= Stage.CALL or aborted)


def _outcome(record: Record, causes: Sequence[Outcome]) -> Outcome:
    own = [cause for cause in causes if cause.rank == record.rank]
    incidents = list(record.incidents.values())
    if own:
        outcome = next((cause for cause in own if cause.status in _FAILURES), own[0])
    elif incidents and (incidents[0].outcome.exit_code or 0) < 0:
        outcome = incidents[0].outcome
    elif incidents:
        summary = "lost the connection" if incidents[0].lost_peer else "was stopped"
        outcome = replace(incidents[0].outcome, status=Status.STOPPED, summary=summary)
    elif record.ran and record.done:
        outcome = Outcome(record.rank, Status.PASSED, Stage.DESTROY)
    else:
        outcome = Outcome(
            record.rank, Status.STOPPED, min(record.stage or Stage.IMPORT, Stage.CALL), "was stopped"
        )
    return replace(outcome, result=record.result, stdout=record.stdout, stderr=record.stderr)
