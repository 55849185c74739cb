"""Parameters that were equal on several ranks and end unequal, and what differed first.

Whether they differ is decided by all their elements. The samples of a few steps only tell why.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from everyrank._core.model.findings import Finding
from everyrank._core.model.names import counted, name_ranks
from everyrank._rules.advice.models import Weight, assemble
from everyrank._rules.advice.observations import EXCHANGES, Observations, Place, Sample, Step, of_kind
from everyrank._rules.advice.text import advice, alike, listed

_Ranks = tuple[int, ...]


class _Moment(NamedTuple):
    """One parameter in one step, by rank."""

    number: int
    steps: dict[int, Step]
    samples: dict[int, Sample]

    def on(self, ranks: _Ranks) -> _Moment:
        steps = {rank: self.steps[rank] for rank in ranks}
        return _Moment(self.number, steps, {rank: self.samples[rank] for rank in ranks})

    def differs(self, field: str) -> bool:
        return len({getattr(sample, field) for sample in self.samples.values()}) > 1


class _DriftCause(NamedTuple):
    text: str
    lines: tuple[tuple[str, Place], ...]
    fix: str


class _Drift(NamedTuple):
    when: str
    ranks: _Ranks
    cause: _DriftCause


_SOMETHING_ELSE = "Look for code that loads, resets or updates weights on some ranks only, or by chance."
_SCHEDULE_ALIKE = (
    "Step the scheduler on every rank, and reduce any metric before it is given to the scheduler."
)


def drifting(observations: Observations, silenced: Callable[[str], bool]) -> Iterator[Finding]:
    histories: dict[Hashable, dict[Hashable, _Moment]] = {}
    for rank, step in of_kind(observations, Step):
        for sample in step.samples:
            by_step = histories.setdefault(sample.parameter.key, {})
            moment = by_step.setdefault((step.optimizer, step.number), _Moment(step.number, {}, {}))
            moment.steps[rank], moment.samples[rank] = step, sample
    found: dict[_Drift, list[str]] = {}
    models, weights = assemble(observations)
    divided = {ranks for model in models for ranks in model.data_parallel()}
    for key, weight in weights.items():
        history = list(histories.get(key, {}).values())
        # DDP declares replicas that no rank may ever train.
        if silenced(weight.parameter.name) or not (history or weight.model):
            continue
        # One that is made anew for each batch, as an adversary's perturbation is, belongs to that batch.
        if weight.parameter.loose and (weight.parameter.key[0], 2) in weights:
            continue
        for ranks in _candidates(weight, history):
            moments = [moment.on(ranks) for moment in history if moment.steps.keys() >= set(ranks)]
            # The last sample stands in for a rank that was killed.
            if (unequal := weight.ends_unequal(ranks)) is None:
                unequal = bool(moments) and moments[-1].differs("after")
            if unequal and _is_replica(weight, ranks, moments, ranks in divided):
                found.setdefault(_drift(weight, ranks, moments), []).append(weight.parameter.name)
    # What drifts later for the same reason is a consequence, or the same mistake on other ranks.
    told = set()
    for drift, names in sorted(found.items(), key=lambda entry: entry[0].cause.fix == _SOMETHING_ELSE):
        if drift.cause.fix not in told:
            told |= {drift.cause.fix, _SOMETHING_ELSE}
            yield _word(drift, names)


def _candidates(weight: Weight, history: Sequence[_Moment]) -> list[_Ranks]:
    """The ranks that always gave it one gradient, or else share its model, or else began with it equal."""
    reducing = weight.model.reducing_groups() if weight.model and not weight.parameter.replicas else set()
    for ranks in sorted(reducing):
        shared = [moment.on(ranks) for moment in history if moment.steps.keys() >= set(ranks)]
        if len(ranks) > 1 and shared and not weight.began_equal(ranks) and all(map(_stepped_alike, shared)):
            return [ranks]
    for ranks in weight.model.sharing_only_gradients() if weight.model and history else ():
        if not weight.parameter.replicas and weight.parameters.keys() >= set(ranks):
            return [ranks]
    classes = alike({rank: parameter.first for rank, parameter in weight.parameters.items()})
    return [tuple(ranks) for ranks in classes if len(ranks) > 1]


def _is_replica(weight: Weight, ranks: _Ranks, moments: Sequence[_Moment], divided: bool) -> bool:
    """Whether it is meant to stay equal on these ranks. They are data-parallel if `divided`."""
    parameter, model = weight.parameter, weight.model
    # A copy whose change is reduced later, as in local SGD or an inner loop, differs on purpose.
    if _is_averaged(moments) or (model is not None and model.averaged and not parameter.replicas):
        return False
    if parameter.replicas or (moments and _stepped_alike(moments[0])):
        return True
    if model is None:
        return not parameter.constant
    calls = model.calls_among(ranks)
    # Pipeline stages and experts that are built from one seed begin equal too.
    if calls & EXCHANGES:
        return False
    if not parameter.constant or ranks in model.declared_groups:
        return True
    # Shards may begin as one constant. A bias is sharded if its weight is, and a norm has only vectors.
    own = [other for other in model.weights.values() if ranks[0] in other.parameters]
    module = parameter.name.rpartition(".")[0]
    if calls and module and len(parameter.shape) <= 1:
        siblings = (other for other in own if other.parameter.name.rpartition(".")[0] == module)
        return all(other.began_equal(ranks) for other in siblings)
    drawn = [other for other in own if not other.parameter.constant]
    return all(other.began_equal(ranks) for other in drawn) if drawn else divided or not calls


def _stepped_alike(moment: _Moment) -> bool:
    """Whether the ranks gave it one gradient, as they give no shard."""
    return not moment.differs("gradient") and all(one.gradient is not None for one in moment.samples.values())


def _is_averaged(moments: Sequence[_Moment]) -> bool:
    """Whether ranks that had parted were equal again after a reduction."""
    parted: dict[int, int] = {}
    for _, steps, samples in moments:
        if parted and all(step.after_reduction for step in steps.values()):
            classes = alike({rank: sample.before for rank, sample in samples.items()})
            if any(len({parted[rank] for rank in same}) > 1 for same in classes):
                return True
        parted = {rank: sample.after for rank, sample in samples.items()}
    return False


def _drift(weight: Weight, ranks: _Ranks, moments: Sequence[_Moment]) -> _Drift:
    updates = {rank: weight.ends[rank].updates for rank in ranks if rank in weight.ends}
    stepping = (("the step", next((one.place for one in updates.values() if one.place), None)),)
    if len(classes := alike({rank: one.steps for rank, one in updates.items()})) > 1:
        took = listed(
            f"{name_ranks(same)} took {counted(updates[same[0]].steps, 'step')}" for same in classes
        )
        fix = "Step on every rank, and let the ranks agree before one skips a step."
        return _Drift("by the end", ranks, _DriftCause(f"{took.capitalize()}.", stepping, fix))
    # DDP makes its replicas equal, and nothing does so for FSDP's or a DTensor's.
    declared = weight.parameter.shard is not None and bool(moments) and moments[0].number == 1
    unreduced = not weight.parameter.replicas and bool(moments) and moments[0].differs("gradient")
    if not unreduced and (not weight.began_equal(ranks) or (declared and moments[0].differs("before"))):
        lines = (("the module is made", weight.parameter.made),)
        fix = "Broadcast the weights from one rank, or build the model from one seed."
        return _Drift("from the start", ranks, _DriftCause("Yet their gradients are reduced.", lines, fix))
    when, evidence = _parting(moments) if weight.began_equal(ranks) else ("from the start", moments[:1])
    passes = weight.model.passes.values() if weight.model else ()
    forwards = (one.forward.inputs for by_rank in passes for one in by_rank.values())
    forward = next((inputs.place for inputs in forwards if inputs), None)
    # The latest step comes first, since a difference that had no effect on the weights was harmless.
    cause = next(filter(None, (_cause(moment, forward) for moment in reversed(evidence))), None)
    if cause is None and len({one.rates for one in updates.values()}) > 1:
        cause = _DriftCause("The learning rate differed in some step.", stepping, _SCHEDULE_ALIKE)
    loaded = {rank: place for rank in ranks if rank in weight.ends and (place := weight.ends[rank].loaded)}
    if cause is None and 0 < len(loaded) < len(ranks):
        loading = (("the weights are loaded", loaded[min(loaded)]),)
        cause = _DriftCause(f"Only {name_ranks(loaded)} loaded them.", loading, "Load them on every rank.")
    if cause is None and moments:
        text = "The steps that were observed do not explain it, so something else changed them."
        cause = _DriftCause(text, (("the step", moments[0].steps[ranks[0]].place),), _SOMETHING_ELSE)
    if cause is None:
        where = ("the module is made", weight.parameter.made), ("the forward", forward)
        cause = _DriftCause("No optimizer steps them, so other code changed them.", where, _SOMETHING_ELSE)
    return _Drift(when, ranks, cause)


def _parting(moments: Sequence[_Moment]) -> tuple[str, Sequence[_Moment]]:
    """When the samples first differ, and the steps that may tell why."""
    previous = 0
    for at, moment in enumerate(moments):
        number = moment.number
        if moment.differs("before"):
            when = f"between steps {previous} and {number}" if previous else f"before step {number}"
            return f"first {when}", moments[: at + 1] if previous < number - 1 else ()
        if moment.differs("after"):
            return f"first at step {number}", moments[: at + 1]
        previous = number
    return "by the end", moments


def _cause(moment: _Moment, forward: Place) -> _DriftCause | None:
    _, steps, samples = moment

    def lines(what: str, name: str) -> tuple[tuple[str, Place], ...]:
        ranks = {rank: one.lines[name] for rank, one in steps.items() if name in one.lines}
        return tuple((f"{what} on {name_ranks(same)}", ranks[same[0]]) for same in alike(ranks))

    step = steps[min(steps)]
    made = (("the optimizer is made", step.lines.get("made")), ("it steps", step.place))
    # A sample may miss the few rows of an embedding that have a gradient.
    missed = all(one.gradient is None and one.route in ("no_sync", "bypassed") for one in samples.values())
    if moment.differs("gradient") or missed:
        return _unreduced(step, list(samples.values()), forward, made)
    if moment.differs("options"):
        options = {rank: dict(sample.options) for rank, sample in samples.items()}
        names = sorted({name for own in options.values() for name in own})
        name = next(name for name in names if len({own.get(name) for own in options.values()}) > 1)
        values = {rank: own.get(name) for rank, own in options.items()}
        shown = listed(f"{values[same[0]]} on {name_ranks(same)}" for same in alike(values))
        return _DriftCause(
            f"The gradients were equal, but {'the learning rate' if name == 'lr' else name} was {shown}.",
            lines("the scheduler steps", "scheduled") or lines("state is loaded", "loaded") or made,
            _SCHEDULE_ALIKE,
        )
    if moment.differs("state"):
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
    if sample.route == "frozen":
        return _DriftCause(
            "The gradients were never reduced: these parameters were frozen when DDP wrapped the model.",
            (wrapped, made[1]),
            "Wrap the model again after unfreezing them.",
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
        f"Replicas drift: {subject} between {name_ranks(drift.ranks)}, {drift.when}. " + drift.cause.text,
        drift.cause.lines,
        *which,
        drift.cause.fix,
        name=pattern,
    )
