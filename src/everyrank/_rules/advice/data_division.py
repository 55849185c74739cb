"""Data and randomness that data-parallel ranks should divide among them, and do not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations

from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._rules.advice.observations import (
    Epoch,
    Observations,
    Place,
    RepeatedShuffle,
    Step,
    of_kind,
    reducing_groups,
    steps_of,
)
from everyrank._rules.advice.text import advice, alike, listed

_Steps = Mapping[int, Mapping[int, Step]]


def undivided(observations: Observations) -> Iterator[Finding]:
    for optimizer, steps in steps_of(observations).items():
        epochs = {rank: epoch for rank, epoch in of_kind(observations, Epoch) if epoch.optimizer == optimizer}
        for ranks in _data_parallel(steps):
            own = {rank: epochs[rank] for rank in ranks if rank in epochs}
            # Each of these would also show as those after it.
            found = (
                _same_batches(steps, ranks) or _split_differs(own) or _overlap(own) or _left_out(own, epochs)
            )
            if found:
                yield found
            if not (found and found.code == "same-batches") and (noise := _same_randomness(steps, ranks)):
                yield noise
        yield from _inputs_differ(steps)
    if repeats := dict(of_kind(observations, RepeatedShuffle)):
        yield advice(
            "shuffle-repeats",
            repeats,
            "Every epoch repeats one shuffle.",
            _loader_lines(repeats[min(repeats)].loader),
            "Call sampler.set_epoch(epoch) before each epoch.",
        )


def _data_parallel(steps: _Steps) -> list[tuple[int, ...]]:
    """The sets of ranks that reduce gradients with each other, and share no other work."""
    every = [step for by_rank in steps.values() for step in by_rank.values()]
    traffic = {call for step in every for call in step.traffic}
    groups = reducing_groups(steps)
    # Hand-written data parallelism keeps all weights equal by means of all_reduce.
    for call in traffic:
        last = next((by for by in reversed([*steps.values()]) if by.keys() >= set(call.members)), None)
        if call.op == "all_reduce" and last is not None:
            weights = {tuple(sample.after for sample in last[rank].samples) for rank in call.members}
            if len(weights) == 1 and all(sample.parameter.shard is None for sample in every[0].samples):
                groups.add(call.members)
    # Context parallelism gives ranks one batch and averages their gradients, but they also trade activations.
    others = [
        call for call in traffic if call.members not in groups or call.op in ("send", "recv", "all_to_all")
    ]
    return sorted(
        group
        for group in groups
        if len(group) > 1 and not any(len(set(group).intersection(call.members)) > 1 for call in others)
    )


def _same_batches(steps: _Steps, ranks: tuple[int, ...]) -> Finding | None:
    seen = [by for by in steps.values() if all(rank in by and by[rank].forward for rank in ranks)]
    inputs = {rank: tuple(step.forward.digest for by in seen if (step := by[rank]).forward) for rank in ranks}
    # An input that never changes is a fixed table or a benchmark's, and no batch of a dataset.
    twins = [same for same in alike(inputs) if len(same) > 1 and len(set(inputs[same[0]])) > 1]
    if not twins:
        return None
    step = seen[0][twins[0][0]]
    return advice(
        "same-batches",
        [rank for same in twins for rank in same],
        f"The data is not divided: {listed(map(name_ranks, twins))} train on the same batches.",
        (*_loader_lines(step.loader), ("the forward", step.forward and step.forward.place)),
        "Give the loader a DistributedSampler, or pick each rank's rows by its rank in the whole world.",
    )


def _split_differs(epochs: Mapping[int, Epoch]) -> Finding | None:
    # A DistributedSampler takes for granted that every rank gives it the same rows.
    subsets = {rank: epoch.subset for rank, epoch in epochs.items() if epoch.subset and epoch.shards > 1}
    if len({subset.digest for subset in subsets.values()}) < 2:
        return None
    return advice(
        "split-differs",
        subsets,
        f"The training set differs between {name_ranks(subsets)}, so no row is held out by all.",
        (("the split", subsets[min(subsets)].place), *_loader_lines(epochs[min(subsets)].loader)),
        "Split with a generator that has the same seed on every rank.",
    )


def _overlap(epochs: Mapping[int, Epoch]) -> Finding | None:
    for (rank, one), (other_rank, other) in combinations(sorted(epochs.items()), 2):
        common = one.rows.keys() & other.rows.keys()
        if one.length != other.length:
            continue
        # Unless a sampler declares one dataset, each rank may have its own, so the contents must agree too.
        if not one.shards == other.shards == len(epochs):
            common = {row for row in common if one.rows[row] == other.rows[row]}
            # Ranks may cut one batch among them. If they do not, their inputs show it.
            if list(one.rows) == list(other.rows) or len(set(one.rows.values())) <= len(one.rows) // 2:
                continue
        if common:
            return advice(
                "shards-overlap",
                epochs,
                f"The data is not divided: ranks {rank} and {other_rank} both train on "
                f"row{'s' * (len(common) > 1)} {listed(map(str, sorted(common)))} in one epoch.",
                _loader_lines(one.loader),
                "Use a DistributedSampler, with one seed and epoch for all ranks and a rank for each.",
            )
    return None


def _left_out(epochs: Mapping[int, Epoch], everybody: Mapping[int, Epoch]) -> Finding | None:
    if not epochs:
        return None
    first = epochs[min(epochs)]
    absent = set(range(first.shards)) - {epoch.shard for epoch in everybody.values()}
    if len(epochs) < 2 or not absent:
        return None
    return advice(
        "rows-left-out",
        epochs,
        f"No rank trains on {len(absent)} of the {first.shards} shards of the data.",
        _loader_lines(first.loader),
        "Give DistributedSampler the size of the data-parallel group, and each rank's place in it.",
    )


def _same_randomness(steps: _Steps, ranks: tuple[int, ...]) -> Finding | None:
    for by_rank in steps.values():
        draws = {rank: draw for rank in ranks if rank in by_rank and (draw := by_rank[rank].draw)}
        twins = [same for same in alike({rank: draw.digest for rank, draw in draws.items()}) if len(same) > 1]
        if twins:
            draw = draws[twins[0][0]]
            return advice(
                "same-randomness",
                [rank for same in twins for rank in same],
                f"Data-parallel {listed(map(name_ranks, twins))} draw the same numbers in {draw.name}.",
                (("the draw", draw.place),),
                "Once the model is built, seed each rank differently: torch.manual_seed(seed + rank).",
            )
    return None


def _inputs_differ(steps: _Steps) -> Iterator[Finding]:
    for by_rank in steps.values():
        given = {rank: step.replicated for rank, step in by_rank.items() if step.replicated}
        for rank, own in given.items():
            peers = [given[peer] for peer in own.members if peer in given]
            if any(peer.digest != own.digest and peer.name == own.name for peer in peers):
                yield advice(
                    "inputs-differ",
                    own.members,
                    f"Tensor-parallel {name_ranks(own.members)} get different inputs for one {own.name}.",
                    (("the call", own.place), *_loader_lines(by_rank[rank].loader)),
                    "Give the ranks of a tensor-parallel group the same batches and the same seed.",
                )
                return


def _loader_lines(loader: tuple[Place, Place] | None) -> tuple[tuple[str, Place], ...]:
    return (("the loader is made", loader[0]), ("it is read", loader[1])) if loader else ()
