"""Plain values for tests of the code that decides and words a verdict."""

from everyrank._core.model.findings import Finding
from everyrank._core.model.messages import CheckingOff, OwnFault
from everyrank._core.model.outcomes import Outcome, Stage, Status
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.supervisor.decision import Incident, Record, decide
from everyrank._launch.supervisor.policy import Evidence

ERROR = Finding("deadlock", "error", (0, 1), "Ranks 0-1 wait for each other.", ("  at a.py:3",))
WARNING = Finding("shape-differs", "warning", (0, 1), "The shapes differ.")


def event(rank, status, summary, stage=Stage.CALL, *, late=False, lost_peer=False, **fields):
    return Incident(Outcome(rank, status, stage, summary, **fields), 0, late, lost_peer)


def raised(rank, error=None, **more):
    error = error or ValueError("planted")
    return event(rank, Status.FAILED, f"{type(error).__name__}: {error}", exception=error, **more)


def lost(rank, **more):
    return raised(rank, RuntimeError("closed by peer"), lost_peer=True, **more)


def skipped(rank, reason="not here", **more):
    return event(rank, Status.SKIPPED, reason, **more)


def stopped(rank, **more):
    return event(rank, Status.STOPPED, "was stopped", late=True, **more)


def died(rank, code=-9, **more):
    return event(rank, Status.CRASHED, f"was killed by signal {-(code or 0)}", exit_code=code, **more)


def timed_out(rank, **more):
    return event(rank, Status.TIMED_OUT, "timed out after 5 s", **more)


def judged(*incidents, size=2, findings=(), records=None, spec=None, unchecked="", own_fault=False):
    """The verdict of ranks that ran to their end, apart from `incidents`, which come in order of time."""
    records = records or [Record(rank, Stage.DESTROY, ran=True, done=True) for rank in range(size)]
    for order, incident in enumerate(incidents):
        incident.order = order
        records[incident.outcome.rank].incidents[order] = incident
    evidence = Evidence(WorldSpec(len(records), **(spec or {})))
    for one in (*findings, CheckingOff(unchecked), OwnFault("a traceback" * own_fault)):
        evidence.add(one)
    return decide(records, evidence)
