"""Applies every rule to what the ranks observed."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._core.system.frames import own_error
from everyrank._rules.advice.bad_values import lost_in_checkpoints, not_finite
from everyrank._rules.advice.data_division import undivided
from everyrank._rules.advice.file_races import racing
from everyrank._rules.advice.observations import (
    Broken,
    NoGroup,
    NotObserved,
    Observations,
    Pass,
    ReducedTooOften,
    Settled,
    Step,
    UnusedParameters,
    of_kind,
)
from everyrank._rules.advice.replica_drift import drifting
from everyrank._rules.advice.text import advice, listed, not_observed, own_fault

_MOST = 10


def advise(
    observations: Observations,
    ignore: Collection[str],
    *,
    failed: Collection[int] = (),
    killed: Collection[int] = (),
) -> list[Finding]:
    """`failed` ranks did not reach the program's end. Of `killed` ones that is not known."""
    silenced = partial(_silenced, ignore)
    broken = list(of_kind(observations, Broken))
    found: list[Finding] = []

    def apply(subject: str, rule: Callable[..., Iterable[Finding]], *arguments: object) -> None:
        """What a rank saw of a subject before it broke is still true, so every rule is applied."""
        try:
            found.extend(one for one in rule(observations, *arguments) if one.code not in ignore)
        except Exception as error:
            broken.extend((rank, Broken(subject, own_error(error))) for rank in range(len(observations)))

    apply("unused parameters", _unused, ignore, failed)
    apply("values that are not finite", not_finite)
    # A program that was cut short might still have averaged its weights, or made its group.
    if not failed:
        apply("the division of the data", undivided)
        # Replicas are bound to drift if they get different inputs, or if DDP leaves a bucket unreduced.
        unreduced = any(of_kind(observations, UnusedParameters))
        if not unreduced and all(finding.code != "inputs-differ" for finding in found):
            apply("replicas", drifting, partial(silenced, "replicas-drift"))
        # Without the calls that followed, any access would seem unordered.
        if all(one.subject != "files" for _, one in broken) and not _cut_short(observations, killed):
            apply("files", racing, silenced)
        apply("checkpoints", lost_in_checkpoints, partial(silenced, "checkpoint-key-differs"))
        apply("reductions", _reduced_too_often)
        apply("groups", _no_group)
        apply("gaps", _gaps, killed)
    # A mistake is told once, though it may recur on other ranks and with other files.
    told: dict[object, Finding] = {}
    for finding in found:
        lines = frozenset(line.rpartition("   ")[2] for line in finding.details if line.startswith("  "))
        told.setdefault((finding.code, lines or finding.summary), finding)
    return list(told.values())[:_MOST] + ([own_fault(broken)] if broken else [])


def _silenced(ignore: Collection[str], code: str, name: str) -> bool:
    patterns = (entry.removeprefix(f"{code}:") for entry in ignore if entry.startswith(f"{code}:"))
    return any(fnmatchcase(name, one) or fnmatchcase(os.path.basename(name), one) for one in patterns)


def _cut_short(observations: Observations, killed: Collection[int]) -> list[int]:
    """The ranks that were killed with something left to report."""
    return [rank for rank in killed if not _is_settled(observations[rank])]


def _is_settled(observations: Sequence[object]) -> bool:
    marks = (one for one in reversed(observations) if isinstance(one, Settled | Pass | Step))
    return isinstance(next(marks, None), Settled)


def _gaps(observations: Observations, killed: Collection[int]) -> Iterator[Finding]:
    gaps = [(rank, gap.reason) for rank, gap in of_kind(observations, NotObserved)]
    # A helper's world is often killed, as is that of an asynchronous checkpoint.
    trained = {rank for kind in (Pass, Step) for rank, _ in of_kind(observations, kind)}
    ranks = [rank for rank in _cut_short(observations, killed) if rank in trained]
    for rank in ranks:
        reason = "before destroy_process_group(), so the last weights and the files were not compared"
        gaps.append((rank, f"something killed {name_ranks(ranks)} {reason}"))
    if gaps:
        yield not_observed({rank for rank, _ in gaps}, dict.fromkeys(reason for _, reason in gaps))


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


def _reduced_too_often(observations: Observations) -> Iterator[Finding]:
    reports = list(of_kind(observations, ReducedTooOften))
    for _, report in reports:
        yield advice(
            "reduced-too-often",
            {rank for rank, other in reports if other.wrapped == report.wrapped},
            f"DDP reduces the gradients {report.times} times in a step, where once would do.",
            (("DDP wraps the model", report.wrapped), ("the backward pass", report.backward)),
            "Put the forward and backward of all but the last micro-batch inside `with model.no_sync():`.",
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
