"""Words a comparison: the state that was lost, the lines that saved and loaded, and what to do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from everyrank._core.model.names import counted, name_ranks
from everyrank._tools.resume.comparison import Comparison
from everyrank._tools.resume.differences import Difference, lost_variables, rows
from everyrank._tools.resume.readings import coarsest_dtype
from everyrank._tools.resume.trace import Access, Kind, Origin, Run

_NOUNS = {
    Kind.WEIGHT: "the weights",
    Kind.BUFFER: "the buffers",
    Kind.COPY: "weights that the optimizer does not hold",
    Kind.LOOSE_COPY: "weights that the optimizer does not hold",
    Kind.OPTIMIZER: "the optimizer's state",
    Kind.SCHEDULE: "the learning rate schedule",
    Kind.SCHEDULER: "the learning rate schedule",
    Kind.SCALER: "the scaler",
    Kind.GENERATOR: "a random generator",
    Kind.BATCH: "the data",
    Kind.INPUT: "an input of the model",
    Kind.PENDING: "the accumulated gradients",
    Kind.MODE: "the model's mode",
    Kind.FROZEN: "which weights are frozen",
    Kind.CACHE: "the buffers",
    Kind.GRADIENT: "the gradients",
}
_FIXES = {
    Kind.WEIGHT: "Save every rank's shard in its own dtype, and load on every rank.",
    Kind.BUFFER: "Save the model's state_dict(), and each rank's if they have their own buffers.",
    Kind.COPY: "Save and load these too. An average of the weights cannot be made again from the model.",
    Kind.LOOSE_COPY: "Save and load these too.",
    Kind.OPTIMIZER: "Save the optimizer's state_dict(), and load it on every rank.",
    Kind.SCHEDULE: "Save the scheduler after its step. Make it before you load it and the optimizer.",
    Kind.SCHEDULER: "Save the scheduler's state_dict() after its step, and load it.",
    Kind.SCALER: "Save the scaler's state_dict() after its update(), and load it.",
    Kind.GENERATOR: "Save each rank's generators, and restore them last: a DataLoader's iter() draws too.",
    Kind.BATCH: "Restore each rank's epoch, its shuffle, and its place in it, counted in micro-batches.",
    Kind.INPUT: "Its other inputs are right. Save what a step hands to the next, such as a hidden state.",
    Kind.PENDING: "Save just after an update, or save each weight's .grad too.",
    Kind.MODE: "No state_dict() has that. Call train() after an evaluation.",
    Kind.FROZEN: "Freeze and thaw weights by the step that has been reached, also after loading.",
    Kind.CACHE: "A buffer with persistent=False is in no state_dict(). Make it persistent, or save it too.",
    Kind.GRADIENT: "Does the loss use a count, targets or a generator that the checkpoint lacks?",
}
_AT_RESTART = (Kind.WEIGHT, Kind.BUFFER, Kind.COPY, Kind.LOOSE_COPY, Kind.OPTIMIZER)
"""If the checkpoint lacks these, the restart's first step shows it."""
_LATER = "That was right at the restart. Does its update use a count or a tensor that the checkpoint lacks?"
_RESIZED_DRAWS = "Other ranks cannot draw the same numbers. Set dropout to 0, or leave out randomness."
_MOST_NAMES = 5


def title(comparison: Comparison) -> str:
    size = comparison.found.size
    resized = f" on {counted(size, 'rank')}" if size != comparison.wanted.size else ""
    return f"The restart{resized} from step {comparison.start}"


def first_difference(comparison: Comparison) -> list[str]:
    """What differs in that step, on a line for each kind of state."""
    lines = [f"  step {comparison.step}, {line}" for line in _table(comparison, comparison.lost)]
    names = [one.key.name for one in comparison.lost]
    origins = {origin.prefix: origin.description for _, origin in comparison.found.records(Origin)}
    for one in [one for one in comparison.lost if one.key.kind is Kind.OPTIMIZER][:1]:
        held = [own.trained_by for own in comparison.wanted.steps[comparison.step].values()]
        weight = one.key.name.rpartition(".")[0]
        lines += {f"  that optimizer is {own[weight]}" for own in held if weight in own}
    return lines + [
        f"  {prefix} is {description}"
        for prefix, description in origins.items()
        if any(name.startswith(f"{prefix}.") for name in names)
    ]


def nouns(lost: Iterable[Difference]) -> str:
    kinds = {one.key.kind for one in lost}
    *most, last = dict.fromkeys(noun for kind, noun in _NOUNS.items() if kind in kinds)
    return f"{', '.join(most)} and {last}" if most else last


def _count(comparison: Comparison, subject: str) -> str:
    left = len(comparison.wanted.steps) - comparison.start
    return f"{subject} took {counted(len(comparison.found.steps), 'step')}, where {left} were left."


def explain_failure(comparison: Comparison, stopped: Run) -> str:
    lost, wanted, found = comparison.lost, comparison.wanted, comparison.found
    lines = []
    if lost:
        lines += [f"{title(comparison)} differs from the unbroken run in {nouns(lost)}."]
        lines += first_difference(comparison)
    if comparison.miscounted:
        subject = "It" if lost else title(comparison)
        lines.append(f"{_count(comparison, subject)} Is the count of steps or epochs restored?")
    lines += places(stopped, found, comparison.start)
    fixes = {_NOUNS[kind]: fix for kind, fix in _FIXES.items() if any(one.key.kind is kind for one in lost)}
    if wanted.size != found.size and _NOUNS[Kind.GENERATOR] in fixes:
        fixes[_NOUNS[Kind.GENERATOR]] = _RESIZED_DRAWS
    # Of two optimizers that take turns, the second is first seen a step later.
    seen = wanted.readings(comparison.start) if comparison.step > comparison.start else {}
    is_update = bool(lost) and all(one.key.kind in _AT_RESTART and one.key in seen for one in lost)
    lines += [_LATER] if is_update else fixes.values()
    suspects = [key.name for key in comparison.others]
    if is_update or any(one.key.kind in (Kind.GRADIENT, Kind.SCHEDULE) for one in lost):
        suspects += _variables(comparison, stopped)
    if suspects:
        lines.append(f"Not restored either, which may be the cause: {_listed(suspects)}.")
    return "\n".join(lines)


def _variables(comparison: Comparison, stopped: Run) -> list[str]:
    lost = lost_variables(comparison.wanted, stopped, comparison.found, comparison.start)
    return [
        f"{name} ({own.text}, not {right.text})" if own.text and right.text else name
        for name, (own, right) in lost.items()
    ]


def explain_success(comparison: Comparison, stopped: Run) -> str:
    steps = comparison.compared
    how = "bit for bit"
    if comparison.worst_error is not None:
        how = f"within rounding (the largest error is {comparison.worst_error:.1e})"
    end = min(at for at in (comparison.parted_at, comparison.noisy_at, steps.stop) if at is not None)
    keys = comparison.wanted.readings(comparison.start).keys() & comparison.found.readings(0).keys()
    count = sum(key.kind not in (Kind.INPUT, Kind.MODE, Kind.FROZEN) for key in keys)
    state = f"Compared {counted(count, 'piece')} of state at the restart"
    if end >= steps.stop:
        lines = [f"{title(comparison)} agrees with the unbroken run {how}."]
        lines.append(f"{state}, and the {counted(len(steps), 'step')} after it.")
    else:
        why = "what was left out" if comparison.parted_at is not None else "rounding"
        lines = [f"{title(comparison)} agrees with the unbroken run, apart from {why}."]
        lines.append(
            f"{state}. From step {end} on, {why} takes the runs apart, "
            "so only the schedule and the loaders' batches were compared."
        )
    if comparison.miscounted:
        lines.append(_count(comparison, "It"))
    names = [key.name for key in comparison.others]
    if comparison.parted_at is None and comparison.worst_error is None:
        names += _variables(comparison, stopped)
    if names:
        lines.append(f"Not restored, with no effect that was seen: {_listed(names)}.")
    return "\n".join(lines)


def places(stopped: Run, restarted: Run, start: int | None = None) -> list[str]:
    saves = stopped.accesses(writes=True)
    step = start if start and start in stopped.saves else max(stopped.saves, default=0)
    saved = _lines_of([(rank, access) for rank, access in saves if access.step == step])
    loaded = _lines_of([(rank, a) for rank, a in restarted.accesses(writes=False) if a.step == 0])
    return [
        *(f"  saved after {counted(step, 'step')} {where}" for where in saved),
        *(f"  loaded {where}" for where in loaded),
        *([] if loaded else ["  no rank was seen to read a file of the folder"]),
    ]


def _lines_of(accesses: list[tuple[int, Access]]) -> list[str]:
    ranks = defaultdict(list)
    for rank, access in accesses:
        ranks[access.line].append(rank)
    return [f"by {name_ranks(own)}" + (f" at {line}" if line else "") for line, own in ranks.items()][:4]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _table(comparison: Comparison, lost: list[Difference]) -> Iterable[str]:
    for kind in Kind:
        if own := [one for one in lost if one.key.kind is kind]:
            ranks = name_ranks(rank for one in own for rank in one.ranks)
            more = f" (and {len(own) - 1} more)" if len(own) > 1 else ""
            fact = _batch_fact(comparison, own[0]) if kind is Kind.BATCH else _fact(comparison, own[0])
            yield f"{ranks}: {'the ' if kind is Kind.BATCH else ''}{own[0].key.name} {fact}{more}"


def _fact(comparison: Comparison, one: Difference) -> str:
    wanted, step, rank = comparison.wanted, comparison.step, one.ranks[0]
    theirs = wanted.readings(step).get(one.key, {})
    own = comparison.found.steps[step - comparison.start][rank].readings.get(one.key)
    if one.key.kind is Kind.PENDING:
        return "lacks the micro-batches that came before the save"
    if not theirs:
        return "move by more than rounding explains"
    if own is None:
        return "is missing"
    right = theirs.get(rank) or next(iter(theirs.values()))
    if own.text and right.text:
        return f"is {own.text}, and should be {right.text}"
    if one.is_reordered:
        return "has its values in another order"
    if wanted.size != comparison.found.size and one.key.kind is Kind.GENERATOR:
        return "is drawn from"
    if peers := [peer for peer, reading in theirs.items() if reading.digest == own.digest and peer != rank]:
        return f"is rank {peers[0]}'s"
    for earlier, ranks in enumerate(wanted.steps):
        reading = ranks[rank].readings.get(one.key) if rank in ranks else None
        if reading is not None and reading.digest == own.digest:
            return f"is that of step {earlier}" if earlier else "is as in a run that has just begun"
    if (dtype := coarsest_dtype(own)) not in ("", coarsest_dtype(right)):
        return f"has been rounded to {dtype}"
    return "differs"


def _batch_fact(comparison: Comparison, one: Difference) -> str:
    wanted, found, rank = comparison.wanted, comparison.found, one.ranks[0]
    batches = [wanted.readings(step).get(one.key, {}) for step in range(len(wanted.steps))]
    own = found.readings(comparison.step - comparison.start)[one.key]
    if wanted.size != found.size:
        new, owners = rows(own) - rows(batches[comparison.step]), {"": batches}
    else:
        new = set(own[rank].parts) - set(batches[comparison.step][rank].parts)
        order = sorted(range(wanted.size), key=lambda peer: peer != rank)
        owners = {
            f" on rank {peer}" if peer != rank else "": [
                {peer: b[peer]} if peer in b else {} for b in batches
            ]
            for peer in order
        }
    if not new:
        return "lacks some samples, or has them in another order"
    for whose, held in owners.items():
        by_step = [rows(batch) & new for batch in held]
        if new in by_step:
            return f"is that of step {by_step.index(new)}{whose}"
        steps = sorted({next((s for s, some in enumerate(by_step) if part in some), -1) for part in new})
        if steps[0] >= 0 and len(steps) == 2:
            return f"is made of those of steps {steps[0]} and {steps[1]}{whose}"
    loaded = [step[rank].loaded if rank in step else None for step in wanted.steps]
    own_loaded = found.steps[comparison.step - comparison.start][rank].loaded
    if own_loaded is not None and own_loaded != loaded[comparison.step] and own_loaded in loaded:
        return f"is made from that of step {loaded.index(own_loaded)}"
    return "is that of no step of the unbroken run"
