"""Words what the monitor saw, and says what it means for a test that its own harness has judged."""

from __future__ import annotations

from collections.abc import Iterable

from everyrank._core.model.names import name_ranks
from everyrank._core.system.oscalls import describe_exit
from everyrank._launch.fast_spawn.interceptor import Tally
from everyrank._launch.fast_spawn.monitor import SpawnEvidence
from everyrank._launch.fast_spawn.monitored import MonitoredProcess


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
    ignored: list[tuple[int | None, int | None, MonitoredProcess | None, str]] = [
        (rank, code, child, "torch's test class looks at rank 0 alone")
        for rank, code, child in tally.overlooked
    ]
    ignored += [
        (child.rank, child.exit_code, child, "nothing looked at its exit code")
        for child in dead_ranks(evidence)
        if not child.judged and not any(child is known for _, _, known, _ in ignored)
    ]
    return [
        describe_death(rank, code, child, f"the test passed because {why}")
        for rank, code, child, why in ignored
    ]


def dead_ranks(evidence: SpawnEvidence) -> list[MonitoredProcess]:
    """Those that raised, crashed or were killed, unless that was their launcher's doing."""
    ranks = [child for child in evidence.troubled if child.rank is not None and evidence.checking]
    return [child for child in ranks if child.exit_code and not child.ended_on_purpose]


def describe_death(rank: int | None, code: int | None, child: MonitoredProcess | None, sequel: str) -> str:
    how = "died" if child and child.guessed else describe_exit(code)
    return f"Rank {rank} {how}, and {sequel}.\n{child.stack if child else ''}".strip()


def _fate(child: MonitoredProcess) -> str:
    if child.stopped:
        return "stopped here"
    if child.exit_code is None:
        return "still running"
    return "died" if child.guessed else describe_exit(child.exit_code).removeprefix("was ")


def _who(children: Iterable[MonitoredProcess]) -> str:
    ranks = [child.rank for child in children if child.rank is not None]
    names = [f"process {child.name!r}" for child in children if child.rank is None]
    listed = ", ".join([name_ranks(ranks), *names] if ranks else names)
    return listed[0].upper() + listed[1:]
