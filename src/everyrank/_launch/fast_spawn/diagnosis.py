"""Words what the monitor saw, and says what it means for a test that its own harness has judged."""

from __future__ import annotations

import signal
from collections.abc import Iterable

from everyrank._core.model.names import name_ranks
from everyrank._core.system.oscalls import describe_exit
from everyrank._launch.fast_spawn.interceptor import Tally
from everyrank._launch.fast_spawn.monitor import SpawnEvidence
from everyrank._launch.fast_spawn.monitored import MonitoredProcess

# A test of fault tolerance sends these itself.
_DELIBERATE = (-signal.SIGTERM, -signal.SIGINT, -getattr(signal, "SIGKILL", signal.SIGTERM))


def explanation(evidence: SpawnEvidence) -> str:
    """For a test that failed. Exceptions are left out, since the harness shows them."""
    return "\n\n".join(filter(None, [*map(str, evidence.findings), where_ranks_were(evidence)]))


def where_ranks_were(evidence: SpawnEvidence) -> str:
    alike: dict[tuple[str, str], list[MonitoredProcess]] = {}
    for child in sorted(evidence.troubled, key=lambda child: (child.stopped, child.rank or 0)):
        if child.stack or (child.ended is None and not child.stopped):
            alike.setdefault((_fate(child), child.stack), []).append(child)
    blocks = [f"{_who(same)}: {fate}.\n{stack}".strip() for (fate, stack), same in alike.items()]
    if alike and not evidence.findings:
        blocks.append("\n".join(evidence.last_calls))
    return "\n\n".join(filter(None, blocks))


def overlooked(evidence: SpawnEvidence, tally: Tally) -> list[str]:
    """For a test that passed: the ranks that did not."""
    ignored = [
        (rank, code, child, "torch's test class looks at rank 0 alone")
        for rank, code, child in tally.overlooked
    ]
    ignored += [
        (child.rank, child.exit_code, child, "nothing looked at its exit code")
        for child in evidence.troubled
        if child.rank is not None and child.exit_code and child.exit_code not in _DELIBERATE
        if evidence.checking and not child.stopped and not child.judged
    ]
    return [
        f"Rank {rank} {describe_exit(code)}, and the test passed because {why}."
        + (f"\n{child.stack}" if child and child.stack else "")
        for rank, code, child, why in ignored
    ]


def _fate(child: MonitoredProcess) -> str:
    if child.stopped:
        return "stopped here"
    if child.exit_code is None:
        return "still running"
    # Only its parent learns what killed a process that is not our fork.
    return "died" if child.attached else describe_exit(child.exit_code).removeprefix("was ")


def _who(children: Iterable[MonitoredProcess]) -> str:
    ranks = [child.rank for child in children if child.rank is not None]
    names = [f"process {child.name!r}" for child in children if child.rank is None]
    listed = ", ".join([name_ranks(ranks)] * bool(ranks) + names)
    return listed[0].upper() + listed[1:]
