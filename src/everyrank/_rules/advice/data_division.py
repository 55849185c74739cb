"""Data and randomness that data-parallel ranks should divide among them, and do not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._rules.advice.models import Model, assemble
from everyrank._rules.advice.observations import (
    Broken,
    Epoch,
    Evaluated,
    Loader,
    Observations,
    Pass,
    Place,
    RepeatedShuffle,
    Rows,
    Step,
    of_kind,
)
from everyrank._rules.advice.text import advice, alike, listed, not_observed

_Passes = Sequence[Mapping[int, Pass]]
"""Each by rank."""
_Rows = Mapping[int, Mapping[int, int]]
"""Digests, by rank and index."""
_LEAST_ROWS = 8
"""So many equal rows are no accident."""


def undivided(observations: Observations) -> Iterator[Finding]:
    stepped, broken = any(of_kind(observations, Step)), any(of_kind(observations, Broken))
    groups = [(model, model.data_parallel()) for model in assemble(observations)[0]]
    # A loss that is computed in chunks makes several models of one, and only some are seen to get inputs.
    compared = {ranks for model, some in groups for ranks in some if broken or model.has_inputs(ranks[0])}
    for model, data_parallel in groups:
        # A test of gradients alone may well give every rank the same inputs.
        if not (stepped or any(one.changed for by_rank in model.passes.values() for one in by_rank.values())):
            continue
        epochs = {rank: epoch for rank, epoch in of_kind(observations, Epoch) if epoch.model == model.key}
        rows: dict[int, dict[int, int]] = {rank: {} for rank in epochs}
        for rank, more in of_kind(observations, Rows):
            if more.model == model.key:
                rows[rank].update(more.digests)
        for ranks in data_parallel:
            passes = [by_rank for by_rank in model.passes.values() if by_rank.keys() >= set(ranks)]
            own = {rank: epochs[rank] for rank in ranks if rank in epochs}
            # Each of these would also show as those after it.
            found = (
                _same_batches(passes, ranks)
                or _split_differs(own, passes)
                or _same_rows(own, rows, passes)
                or _overlap(own, rows)
                or _left_out(own, epochs)
                or (None if ranks in compared else _unseen_batches(passes, ranks))
            )
            if found:
                yield found
            noise = _same_randomness(passes, ranks) or _same_random_inputs(passes, ranks)
            if noise and not (found and found.code == "same-batches"):
                yield noise
        yield from _inputs_differ(model)
    if repeats := dict(of_kind(observations, RepeatedShuffle)):
        yield advice(
            "shuffle-repeats",
            repeats,
            "Every epoch repeats one shuffle.",
            _loader_lines(repeats[min(repeats)].loader),
            "Call sampler.set_epoch(epoch) before each epoch.",
        )


def _same_batches(passes: _Passes, ranks: tuple[int, ...]) -> Finding | None:
    seen = [by_rank for by_rank in passes if all(by_rank[rank].forward.inputs for rank in ranks)]
    inputs = {
        rank: tuple(given.digest for by_rank in seen if (given := by_rank[rank].forward.inputs))
        for rank in ranks
    }
    # Data may also enter between the modules and the loss. Only chance explains unequal losses otherwise.
    by_chance = any(one.forward.random or one.forward.draw for by_rank in seen for one in by_rank.values())
    losses = {rank: () if by_chance else tuple(by_rank[rank].loss for by_rank in seen) for rank in ranks}
    classes = alike({rank: (inputs[rank], losses[rank]) for rank in ranks})
    # An input that never changes is a fixed table or a benchmark's, and no batch of a dataset.
    twins = [same for same in classes if len(same) > 1 and len(set(inputs[same[0]])) > 1]
    if not twins:
        return None
    first, second = (seen[0][rank] for rank in twins[0][:2])
    # The seed is no cause where the generators differ.
    return _undivided(twins, first if first.drew == second.drew else first._replace(seeded=None))


def _same_rows(epochs: Mapping[int, Epoch], rows: _Rows, passes: _Passes) -> Finding | None:
    """The loaders give the same batches, though noise is added, or the rows enter only with the loss."""
    for (rank, one), (other_rank, _) in combinations(sorted(epochs.items()), 2):
        mine, theirs = rows[rank], rows[other_rank]
        pairs = [(by_rank[rank], by_rank[other_rank]) for by_rank in passes]
        if len(mine) < _LEAST_ROWS or any(a != b for a, b in zip(mine.items(), theirs.items(), strict=False)):
            continue
        # Ranks may cut one batch among them.
        lengths = set().union(*(own.forward.lengths for own, _ in pairs))
        whole = one.batch_size > 1 and min(lengths, default=0) == one.batch_size and _are_telling(mine)
        same_losses = len({own.loss for own, _ in pairs} - {None}) > 1 and all(
            (own.loss, own.forward.inputs) == (other.loss, other.forward.inputs) for own, other in pairs
        )
        if len(theirs) >= _LEAST_ROWS and (whole or same_losses):
            return _undivided([[rank, other_rank]], pairs[-1][0], one.loader)
    return None


def _are_telling(rows: Mapping[int, int]) -> bool:
    """Whether the contents tell the rows apart."""
    return len(set(rows.values())) > max(1, len(rows) // 2)


def _undivided(twins: Sequence[Sequence[int]], first: Pass, loader: Loader | None = None) -> Finding:
    loader, given = loader or first.loader, first.forward.inputs
    return advice(
        "same-batches",
        [rank for same in twins for rank in same],
        f"The data is not divided: {listed(map(name_ranks, twins))} train on the same batches.",
        (
            *(
                _loader_lines(loader)
                if loader
                else [("the seed is set", first.seeded if first.drew else None)]
            ),
            ("the forward", given and given.place),
        ),
        _how_to_divide(
            loader, "The DistributedSampler gives them one shard. Give it each rank's own number."
        ),
    )


def _how_to_divide(loader: Loader | None, with_a_sampler: str) -> str:
    if loader is not None and loader.divides:
        return with_a_sampler
    if loader is not None and loader.sampler is not None:
        return "This loader does not use that sampler. Pass it as sampler=, or pick the rows by the rank."
    return "Pick each rank's rows by its rank in the whole world, as a DistributedSampler does."


def _unseen_batches(passes: _Passes, ranks: tuple[int, ...]) -> Finding | None:
    # The forward before the first pass is never seen.
    own = [by_rank[rank] for by_rank in passes[1:] for rank in ranks]
    if not own:
        return None
    losses = {tuple(by_rank[rank].loss for by_rank in passes) for rank in ranks}
    if len(losses) == len(ranks) and not all(one.drew for one in own):
        return None
    reason = (
        "no module was called outside compiled code after the first pass, so the batches were not compared"
    )
    return not_observed(ranks, [reason])


def _split_differs(epochs: Mapping[int, Epoch], passes: _Passes) -> Finding | None:
    # A DistributedSampler takes for granted that every rank gives it the same rows.
    subsets = {rank: epoch.subset for rank, epoch in epochs.items() if epoch.subset and epoch.shards > 1}
    if len({subset.digest for subset in subsets.values()}) < 2:
        return None
    rank = min(subsets)
    return advice(
        "split-differs",
        subsets,
        f"The training set differs between {name_ranks(subsets)}, so no row is held out by all.",
        (
            ("the split", subsets[rank].place),
            ("the seed is set", passes[0][rank].seeded),
            *_loader_lines(epochs[rank].loader),
        ),
        "Split with a generator that has the same seed on every rank.",
    )


def _overlap(epochs: Mapping[int, Epoch], rows: _Rows) -> Finding | None:
    for (rank, one), (other_rank, other) in combinations(sorted(epochs.items()), 2):
        mine, theirs = rows[rank], rows[other_rank]
        common = mine.keys() & theirs.keys()
        if one.length != other.length:
            continue
        # Unless a sampler declares one dataset, each rank may have its own, so the contents must agree too.
        if not one.shards == other.shards == len(epochs):
            # Ranks may cut one batch among them. If they do not, their inputs show it.
            same_order = all(a == b for a, b in zip(mine.items(), theirs.items(), strict=False))
            if same_order or not _are_telling(mine):
                continue
            same_places = one.streams or all(a == b for a, b in zip(mine, theirs, strict=False))
            common = set() if same_places else {row for row in common if mine[row] == theirs[row]}
            common = common or _copied(mine, theirs)
        if common:
            return advice(
                "shards-overlap",
                epochs,
                f"The data is not divided: ranks {rank} and {other_rank} both train on "
                f"{'rows' if len(common) > 1 else 'row'} {listed(map(str, sorted(common)))}"
                f"{f' of the stream of rank {rank}' if one.streams else ''} in one epoch.",
                _loader_lines(one.loader),
                _how_to_divide(
                    one.loader, "Give the sampler one seed and epoch on all ranks, and each its own rank."
                ),
            )
    return None


def _copied(mine: Mapping[int, int], theirs: Mapping[int, int]) -> set[int]:
    """My rows whose contents they have too, if those are far more than the data's own repeats explain."""
    contents = set(theirs.values())
    common = {row for row, digest in mine.items() if digest in contents}
    repeats = len(mine) - len(set(mine.values())) + len(theirs) - len(contents)
    return common if len(common) >= max(_LEAST_ROWS + 8 * repeats, len(mine) // 8) else set()


def _left_out(epochs: Mapping[int, Epoch], everybody: Mapping[int, Epoch]) -> Finding | None:
    if len(epochs) < 2:
        return None
    first = epochs[min(epochs)]
    absent = set(range(first.shards)) - {epoch.shard for epoch in everybody.values()}
    if not absent:
        return None
    return advice(
        "rows-left-out",
        epochs,
        f"No rank trains on {len(absent)} of the {first.shards} shards of the data.",
        _loader_lines(first.loader),
        "Give the sampler the size of the data-parallel group, and each rank's place in it.",
    )


def _same_randomness(passes: _Passes, ranks: tuple[int, ...]) -> Finding | None:
    for by_rank in passes:
        draws = {rank: draw for rank in ranks if (draw := by_rank[rank].forward.draw)}
        twins = [same for same in alike({rank: draw.digest for rank, draw in draws.items()}) if len(same) > 1]
        if twins:
            rank = twins[0][0]
            draw = draws[rank]
            return _same_numbers(twins, f"in {draw.name}", by_rank[rank], ("the draw", draw.place))
    return None


def _same_random_inputs(passes: _Passes, ranks: tuple[int, ...]) -> Finding | None:
    """One of several modules gets the same ever new numbers, as a generator gets its noise."""
    shared: dict[tuple[tuple[int, ...], int, Place], set[int]] = {}
    for by_rank in passes:
        for same in alike({rank: by_rank[rank].drew for rank in ranks if by_rank[rank].drew}):
            calls = zip(*(by_rank[rank].forward.real for rank in same), strict=False)
            for at, given in enumerate(calls if len(same) > 1 else ()):
                if len(set(given)) == 1:
                    shared.setdefault((tuple(same), at, given[0].place), set()).add(given[0].digest)
    for (twins, _, place), digests in shared.items():
        if len(digests) > 1:
            return _same_numbers([twins], "for a module's input", passes[-1][twins[0]], ("the call", place))
    return None


def _same_numbers(twins: Sequence[Sequence[int]], where: str, one: Pass, line: tuple[str, Place]) -> Finding:
    return advice(
        "same-randomness",
        [rank for same in twins for rank in same],
        f"Data-parallel {listed(map(name_ranks, twins))} draw the same numbers {where}.",
        (("the seed is set", one.seeded), line),
        "Once the model is built, seed each rank differently: torch.manual_seed(seed + rank).",
    )


def _inputs_differ(model: Model) -> Iterator[Finding]:
    for by_rank in model.passes.values():
        given = {rank: one.forward.replicated for rank, one in by_rank.items() if one.forward.replicated}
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


def padded(observations: Observations) -> Iterator[str]:
    """A note for each set that a sampler has padded, and that nothing trained on."""
    loaders: dict[tuple[Loader, int, int, int], dict[int, int]] = {}
    for _, one in of_kind(observations, Evaluated):
        loaders.setdefault((one.loader, one.number, one.length, one.shards), {})[one.shard] = one.highest
    for (loader, _, length, shards), highest in loaders.items():
        rows = max(highest.values()) + 1
        if len(highest) == shards and rows < length:
            where = f" at {loader.sampler}" if loader.sampler else ""
            yield (
                f"the DistributedSampler{where} padded a validation set of {rows} rows to {length}, by "
                "repeating some. A metric must not count those rows."
            )


def _loader_lines(loader: Loader | None) -> tuple[tuple[str, Place], ...]:
    if loader is None:
        return ()
    return (
        ("the sampler is made" if loader.divides else "a DistributedSampler is made", loader.sampler),
        ("the loader is made", loader.made),
        ("it is read", loader.read),
    )
