"""Compares with a reference that itself ran on several ranks.

Runs that hold the same things on each rank are compared rank by rank, so that dropout, batch norm and shards
cut by hand are no obstacle. Otherwise the reference's ranks are joined into what one process would have seen.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from everyrank._core.model.errors import UsageError
from everyrank._tools.parity.assembly import Hints, assemble
from everyrank._tools.parity.comparison import compare_runs
from everyrank._tools.parity.histories import histories
from everyrank._tools.parity.pieces import OF_GRADIENTS, Capture, Key, Perturbation, Phase, Piece, Values
from everyrank._tools.parity.results import Agreement, Comparison, TensorResult


def compare_with_ranks(
    unperturbed: Sequence[Capture],
    run_reference: Callable[[Perturbation], Sequence[Capture]],
    captures: Sequence[Capture],
    hints: Hints,
    folder: str,
) -> Comparison:
    runs = {0.0: assemble(unperturbed, Hints(), folder)}

    def reference(change: Perturbation) -> list[Capture]:
        if change.size not in runs:
            runs[change.size] = assemble(run_reference(change), Hints(), folder)
        return runs[change.size]

    wanted, found = reference(Perturbation()), assemble(captures, Hints(hints.names), folder)
    uncut = _cut_by_hand(wanted)
    if len(wanted) == len(found) and (uncut or list(map(_beginning, wanted)) == list(map(_beginning, found))):
        hints.require_use([*wanted, *found])
        return _merged([_compare_rank(reference, found, rank, hints, folder) for rank in range(len(found))])
    if uncut:
        raise UsageError(
            f"The reference's ranks hold different values of {uncut}, and nothing says how those fit "
            "together. Run it on one rank, or on as many as the other run."
        )
    shapes = {p.name: _whole_shape(p) for capture in found for p in capture.pieces if p.phase is Phase.START}
    return next(
        compare_runs(lambda change: _as_one(reference(change), shapes, folder), [captures], hints, folder)
    )


def _whole_shape(piece: Piece) -> tuple[int, ...]:
    return piece.placement.whole if piece.placement else piece.values.shape


def _beginning(capture: Capture) -> object:
    """How a rank's weights are cut, and its first data."""
    starts = {p.name: (p.values.shape, p.placement) for p in capture.pieces if p.phase is Phase.START}
    return starts, next((piece.values for piece in capture.pieces if piece.is_data), None)


def _cut_by_hand(captures: Sequence[Capture]) -> str | None:
    """The name of a parameter that is neither replicated nor declared to be a shard."""
    seen: dict[str, object] = {}
    for capture in captures:
        for name, history in histories(capture).items():
            start = history.pieces[0]
            ends = start.values, history.last.values
            if not start.placement and not start.is_buffer and seen.setdefault(name, ends) != ends:
                return name
    return None


def _compare_rank(
    reference: Callable[[Perturbation], Sequence[Capture]],
    found: Sequence[Capture],
    rank: int,
    hints: Hints,
    folder: str,
) -> Comparison:
    def alone(capture: Capture) -> Capture:
        return dataclasses.replace(
            capture, pieces=[dataclasses.replace(p, placement=None) for p in capture.pieces]
        )

    labels = {piece.label for piece in found[rank].pieces}
    used = {p: join for p, join in hints.layouts.items() if any(fnmatchcase(label, p) for label in labels)}
    runs = [[alone(found[rank])]]
    return next(compare_runs(lambda change: alone(reference(change)[rank]), runs, Hints({}, used), folder))


def _merged(comparisons: Sequence[Comparison]) -> Comparison:
    """One result for each tensor of each stage of a pipeline: the worst of its ranks'."""
    stages: list[set[str]] = []
    results: dict[object, TensorResult] = {}
    worst = (Agreement.UNMATCHED, Agreement.AGREES, Agreement.DIFFERS)
    for rank, comparison in enumerate(comparisons):
        if set(comparison.classes) not in stages:
            stages.append(set(comparison.classes))
        stage = stages.index(set(comparison.classes))
        for result in comparison.results:
            piece, (step, part, *rest) = result.piece, result.order
            result.order = (
                step,
                part,
                stage if piece.phase in (Phase.START, Phase.FORWARD) else -stage,
                *rest,
            )
            result.ranks = (rank,) if result.agreement is Agreement.DIFFERS else ()
            earlier = results.setdefault(key := (stage, piece.step, piece.phase, piece.name), result)
            if earlier is not result:
                results[key] = max(earlier, result, key=lambda one: worst.index(one.agreement))
                results[key].ranks, results[key].order = earlier.ranks + result.ranks, earlier.order
    return Comparison(
        len(comparisons),
        sorted(results.values(), key=lambda result: result.order),
        {name: kind for one in comparisons for name, kind in one.classes.items()},
        (max(one.steps[0] for one in comparisons), max(one.steps[1] for one in comparisons)),
        any(one.skipped_unlike for one in comparisons),
        faults=[fault for one in comparisons for fault in one.faults],
    )


def _as_one(captures: Sequence[Capture], shapes: Mapping[str, tuple[int, ...]], folder: str) -> Capture:
    """What cannot be joined is dropped, and shows as unmatched. `shapes` are for flattened weights."""
    weights = [histories(capture) for capture in captures]
    own_buffers = {
        name
        for name, history in weights[0].items()
        if history.last.is_buffer
        and not history.last.placement
        and any(name in own and own[name].last.values != history.last.values for own in weights)
    }
    held: dict[tuple[Key, int], dict[int, Piece]] = defaultdict(dict)
    for rank, capture in enumerate(captures):
        # A pipeline's stage has the model's name, and only some of its layers.
        lacked = [name for own in weights for name in own if name not in weights[rank]]
        for key, calls in capture.by_tensor().items():
            prefix = f"{calls[0].module}.".lstrip(".")
            if key[1] is not Phase.FORWARD or not any(name.startswith(prefix) for name in lacked):
                for call, piece in enumerate(calls):
                    held[key, call][rank] = piece
    pieces: list[Piece] = []
    for ((step, phase, name), _), given in held.items():
        first = next(iter(given.values()))
        if phase is Phase.FORWARD:
            # The ranks' samples are like the micro-batches of one process.
            if all(piece.values.shape == _whole_shape(piece) for piece in given.values()):
                pieces += {p.values: dataclasses.replace(p, placement=None) for p in given.values()}.values()
        elif phase is Phase.RECORD:
            pieces.append(first)
        elif phase is not Phase.BACKWARD and name not in own_buffers:
            if phase is Phase.UPDATE:
                given = {rank: own[name].after(step) for rank, own in enumerate(weights) if name in own}
            if (whole := _joined(list(given.values()), shapes.get(name), folder)) is not None:
                pieces.append(dataclasses.replace(first, values=whole, placement=None, reduced_by=""))
    return dataclasses.replace(
        max(captures, key=lambda capture: capture.steps),
        pieces=pieces,
        classes={name: kind for capture in captures for name, kind in capture.classes.items()},
        faults=[fault for capture in captures for fault in capture.faults],
    )


def _joined(parts: Sequence[Piece], shape: tuple[int, ...] | None, folder: str) -> Values | None:
    parts = [part for part in parts if math.prod(part.values.shape)] or parts
    first = parts[0]
    if first.placement is None:
        if len({part.values for part in parts}) == 1:
            return first.values
        if first.phase not in OF_GRADIENTS or first.reduced_by != "AVG":
            return None
        whole = torch.stack([part.values.load() for part in parts]).mean(0)
    else:
        whole = torch.zeros(first.placement.whole, dtype=torch.float64, device="cpu")
        for part in parts:
            if part.placement:
                whole[part.placement.index()] = part.values.load().double()
        if shape is not None and whole.ndim == 1 and math.prod(shape) == len(whole):
            whole = whole.view(shape)
    return Values.save(whole.to(first.values.dtype), folder)
