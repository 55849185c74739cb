"""Applies every rule to what the ranks observed."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial

from everyrank._core.model.findings import Finding
from everyrank._rules.advice.data_division import undivided
from everyrank._rules.advice.file_races import racing
from everyrank._rules.advice.observations import NoGroup, NotObserved, Observations, UnusedParameters, of_kind
from everyrank._rules.advice.replica_drift import drifting
from everyrank._rules.advice.text import advice, listed

_MOST = 10


def advise(
    observations: Observations, ignore: Collection[str], *, failed: Collection[int] = ()
) -> list[Finding]:
    """`failed` are the ranks that did not reach the program's end."""
    silenced = partial(_silenced, ignore)
    found = list(_unused(observations, ignore, failed))
    gaps = list(of_kind(observations, NotObserved))
    # A program that was cut short might still have averaged its weights, or made its group.
    if not failed and not any(gap.ended for _, gap in gaps):
        found += (finding for finding in undivided(observations) if finding.code not in ignore)
        # Replicas are bound to drift if they get different inputs, or if DDP leaves a bucket unreduced.
        unreduced = any(of_kind(observations, UnusedParameters))
        if not unreduced and all(finding.code != "inputs-differ" for finding in found):
            found += drifting(observations, partial(silenced, "replicas-drift"))
        found += [*racing(observations, silenced), *_no_group(observations)]
    if gaps and not failed:
        found.append(not_observed({rank for rank, _ in gaps}, dict.fromkeys(gap.reason for _, gap in gaps)))
    # A mistake is told once, though it may recur on other ranks and with other files.
    told: dict[object, Finding] = {}
    for finding in found:
        lines = frozenset(line.rpartition("   ")[2] for line in finding.details if line.startswith("  "))
        if finding.code not in ignore:
            told.setdefault((finding.code, lines), finding)
    return list(told.values())[:_MOST]


def not_observed(ranks: Iterable[int], reasons: Iterable[str]) -> Finding:
    summary = f"The ranks were not fully observed: {'; '.join(reasons)}."
    return advice("not-observed", ranks, summary, (), "So a lack of other advice proves nothing.")


def _silenced(ignore: Collection[str], code: str, name: str) -> bool:
    patterns = (entry.removeprefix(f"{code}:") for entry in ignore if entry.startswith(f"{code}:"))
    return any(fnmatchcase(name, one) or fnmatchcase(os.path.basename(name), one) for one in patterns)


def _unused(
    observations: Observations, ignore: Collection[str], failed: Collection[int]
) -> Iterator[Finding]:
    reports = list(of_kind(observations, UnusedParameters))
    for rank, unused in reports:
        # A test that catches torch's error knows of it.
        caught = rank not in failed and any(other.raised for at, other in reports if at == rank)
        names = [name for name in unused.names if not _silenced(ignore, "unused-parameters", name)]
        if names and not caught:
            yield advice(
                "unused-parameters",
                {at for at, other in reports if other.wrapped == unused.wrapped},
                f"DDP waits for gradients that rank {rank} never computes: {listed(names, 12)}.",
                (("DDP wraps the model", unused.wrapped),),
                "Use them in the loss, freeze them before wrapping, or pass find_unused_parameters=True.",
            )


def _no_group(observations: Observations) -> Iterator[Finding]:
    if len(observations) > 1 and len(dict(of_kind(observations, NoGroup))) == len(observations):
        yield advice(
            "nothing-distributed",
            range(len(observations)),
            f"Nothing distributed happened: none of the {len(observations)} ranks made a process group.",
            (),
            "So nothing was checked. Call torch.distributed.init_process_group(), or turn on the script's "
            "own option for that.",
        )
