"""Parameters that were equal on several ranks and stopped being so, and what differed first."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._rules.advice.observations import (
    Final,
    Observations,
    Parameter,
    Place,
    Sample,
    Step,
    of_kind,
    reducing_groups,
    steps_of,
)
from everyrank._rules.advice.text import advice, alike, listed

_Steps = Mapping[int, Mapping[int, Step]]
_History = dict[int, dict[int, Sample]]
"""Of one parameter: by step and rank."""


class _DriftCause(NamedTuple):
    text: str
    lines: tuple[tuple[str, Place], ...]
    fix: str


class _Drift(NamedTuple):
    when: str
    ranks: tuple[int, ...]
    cause: _DriftCause


def drifting(observations: Observations, silenced: Callable[[str], bool]) -> Iterator[Finding]:
    finals = {(final.optimizer, rank): final.digests for rank, final in of_kind(observations, Final)}
    for optimizer, steps in steps_of(observations).items():
        found: dict[_Drift, list[str]] = {}
        for parameter, history, ranks in _replicas(steps):
            last = {rank: finals.get((optimizer, rank), {}).get(parameter.name) for rank in ranks}
            if not silenced(parameter.name) and (drift := _drift(steps, history, ranks, last)):
                found.setdefault(drift, []).append(parameter.name)
        # What drifts later for the same reason is a consequence, or the same mistake on other ranks.
        told = set()
        for drift, names in found.items():
            if drift.cause.fix not in told:
                told.add(drift.cause.fix)
                yield _word(drift, names)


def _replicas(steps: _Steps) -> Iterator[tuple[Parameter, _History, list[int]]]:
    """Each parameter with each set of ranks on which it is meant to stay equal."""
    histories: dict[Hashable, _History] = {}
    for number, by_rank in steps.items():
        for rank, step in by_rank.items():
            for sample in step.samples:
                one = sample.parameter
                key = one.name, one.shape, one.shard, one.replicas
                histories.setdefault(key, {}).setdefault(number, {})[rank] = sample
    firsts = [next(iter(history.values())) for history in histories.values()]
    traffic = {call for by_rank in steps.values() for step in by_rank.values() for call in step.traffic}
    data_parallel = reducing_groups(steps)
    for history, first in zip(histories.values(), firsts, strict=True):
        parameter = next(iter(first.values())).parameter
        if parameter.replicas is not None:
            classes = [sorted(first)]
        else:
            classes = alike({rank: sample.before for rank, sample in first.items()})
        for ranks in classes:
            ops = {call.op for call in traffic if len(set(ranks).intersection(call.members)) > 1}
            # Pipeline stages and experts that are built from one seed begin equal too.
            apart = ops & {"send", "recv", "all_to_all"}
            telling = not parameter.constant or tuple(ranks) in data_parallel
            if len(ranks) > 1 and (
                parameter.replicas
                or (not apart and (telling or (ops and _is_norm(parameter, ranks, firsts))))
            ):
                yield parameter, history, ranks


def _is_norm(parameter: Parameter, ranks: Sequence[int], firsts: Sequence[Mapping[int, Sample]]) -> bool:
    """Whether it is a vector of a module that began equal as a whole. A bias is sharded if its weight is."""
    module = parameter.name.rpartition(".")[0]
    siblings = (
        {first[rank].before for rank in ranks if rank in first}
        for first in firsts
        if next(iter(first.values())).parameter.name.rpartition(".")[0] == module
    )
    return bool(module) and len(parameter.shape) <= 1 and all(len(one) <= 1 for one in siblings)


def _drift(
    steps: _Steps, history: _History, ranks: list[int], last: Mapping[int, int | None]
) -> _Drift | None:
    shared = {
        number: {rank: by_rank[rank] for rank in ranks}
        for number, by_rank in history.items()
        if by_rank.keys() >= set(ranks)
    }
    snapshots: list[tuple[int, bool, Mapping[int, int | None]]] = [
        (number, after, {rank: sample.after if after else sample.before for rank, sample in samples.items()})
        for number, samples in shared.items()
        for after in (False, True)
    ]
    at = next((at for at, (_, _, digests) in enumerate(snapshots) if len(set(digests.values())) > 1), None)
    if at is None:
        return None
    number, after, digests = snapshots[at]
    # Under local SGD replicas differ on purpose, which shows when they become equal again.
    later = [values for _, _, values in snapshots[at + 1 :]] + [last] * (None not in last.values())
    if any(len({digests[rank] for rank in same}) > 1 for values in later for same in alike(values)):
        return None
    previous = snapshots[at - 1][0] if at else 0
    if after:
        when = f"at step {number}"
    else:
        when = f"between steps {previous} and {number}" if previous else f"before step {number}"
    unseen_steps = not after and previous < number - 1
    evidence = [n for n in shared if n < number or (n == number and (after or unseen_steps))]
    # The latest step comes first, since a difference that had no effect on the weights was harmless.
    for n in reversed(evidence if after or unseen_steps else []):
        if cause := _cause({rank: steps[n][rank] for rank in ranks}, shared[n], steps):
            return _Drift(when, tuple(ranks), cause)
    text = "The optimizers were given the same gradients, options and state, so something else changed them."
    fix = "Look for code that loads, resets or clamps weights on some ranks only, or draws random numbers."
    return _Drift(when, tuple(ranks), _DriftCause(text, (("the step", steps[number][ranks[0]].place),), fix))


def _cause(step: Mapping[int, Step], samples: Mapping[int, Sample], steps: _Steps) -> _DriftCause | None:
    def differs(field: str) -> bool:
        return len({getattr(sample, field) for sample in samples.values()}) > 1

    def lines(what: str, name: str) -> tuple[tuple[str, Place], ...]:
        ranks = {rank: one.lines[name] for rank, one in step.items() if name in one.lines}
        return tuple((f"{what} on {name_ranks(same)}", ranks[same[0]]) for same in alike(ranks))

    rank = min(step)
    made = (("the optimizer is made", step[rank].lines.get("made")), ("it steps", step[rank].place))
    if differs("gradient"):
        forwards = (by_rank[rank].forward for by_rank in steps.values() if rank in by_rank)
        forward = next((seen.place for seen in forwards if seen), None)
        return _unreduced(step[rank], list(samples.values()), forward, made)
    if differs("options"):
        options = {rank: dict(sample.options) for rank, sample in samples.items()}
        names = sorted({name for own in options.values() for name in own})
        name = next(name for name in names if len({own.get(name) for own in options.values()}) > 1)
        values = {rank: own.get(name) for rank, own in options.items()}
        shown = listed(f"{values[same[0]]} on {name_ranks(same)}" for same in alike(values))
        return _DriftCause(
            f"The gradients were equal, but {'the learning rate' if name == 'lr' else name} was {shown}.",
            lines("the scheduler steps", "scheduled") or lines("state is loaded", "loaded") or made,
            "Step the scheduler on every rank, and reduce any metric before it is given to the scheduler.",
        )
    if differs("state"):
        return _DriftCause(
            "The gradients were equal, but the optimizer's state was not.",
            lines("state is loaded", "loaded") or made,
            "Load the optimizer's state on every rank.",
        )
    return None


def _unreduced(
    step: Step, samples: Sequence[Sample], forward: Place, made: tuple[tuple[str, Place], ...]
) -> _DriftCause:
    sample = next((sample for sample in samples if sample.route in ("no_sync", "bypassed")), samples[0])
    wrapped = "DDP wraps the model", sample.parameter.wrapped
    if sample.route == "no_sync":
        return _DriftCause(
            "The gradients were never reduced: the last micro-batch before the step ran under no_sync.",
            (("no_sync", sample.route_at), made[1]),
            "Run the last forward and backward of each step outside no_sync.",
        )
    if sample.route == "bypassed":
        return _DriftCause(
            "The gradients were never reduced: the forward went round DDP.",
            (("the forward", forward), wrapped),
            "Call the DDP wrapper itself, and not its .module or the model that was passed to it.",
        )
    if sample.route == "reduced":
        return _DriftCause(
            "The gradients differed, though the forward went through DDP.",
            (wrapped, made[1]),
            "Look for unused parameters, a backward with no forward of its own, or code that changes .grad.",
        )
    created = "the module is made", sample.parameter.made
    if ddp := next((other.parameter for other in step.samples if other.route), None):
        return _DriftCause(
            "The gradients were never reduced: the optimizer has these parameters, but DDP does not.",
            (created, ("DDP wraps the others", ddp.wrapped), made[0]),
            "Make them part of the module that DDP wraps, or give them a DDP of their own.",
        )
    return _DriftCause(
        "The gradients differed, so they were never reduced.",
        (created, made[1]),
        "All-reduce the gradients of replicated parameters before the step.",
    )


def _common_module(names: Sequence[str]) -> str:
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _word(drift: _Drift, names: Sequence[str]) -> Finding:
    subject = f"{names[0]} differs" if len(names) == 1 else f"{len(names)} parameters differ"
    pattern = names[0] if len(names) == 1 else (shared := _common_module(names)) and f"{shared}.*"
    which = [f"They are {listed(names)}."] if len(names) > 1 else []
    return advice(
        "replicas-drift",
        drift.ranks,
        f"Replicas drift: {subject} between {name_ranks(drift.ranks)}, first {drift.when}. "
        + drift.cause.text,
        drift.cause.lines,
        *which,
        drift.cause.fix,
        name=pattern,
    )
