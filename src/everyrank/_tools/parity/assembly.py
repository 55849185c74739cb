"""Applies what is known of the ranks' pieces before any is compared: names, layouts and partial sums."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch

from everyrank._core.model.errors import UsageError
from everyrank._tools.parity.histories import WeightHistory, histories
from everyrank._tools.parity.pieces import OF_GRADIENTS, Capture, Key, Phase, Piece, Values

Names = Mapping[str, str] | Callable[[str, int], str]
Layouts = Mapping[str, Callable[[list[torch.Tensor]], Any] | None]


@dataclass(frozen=True)
class Hints:
    """What the user supplies."""

    names: Names = field(default_factory=dict)
    layouts: Layouts = field(default_factory=dict)

    def __post_init__(self) -> None:
        names, layouts = self.names, self.layouts
        if not callable(names) and not (
            isinstance(names, Mapping)
            and all(isinstance(word, str) for pair in names.items() for word in pair)
        ):
            raise UsageError(
                "names must be a dict from a module's name on the ranks to that in the reference, such as "
                f'{{"stage": "layers"}}, or a function of the name and the rank, not {names!r}.'
            )
        if not isinstance(layouts, Mapping) or not all(
            isinstance(pattern, str) and (join is None or callable(join)) for pattern, join in layouts.items()
        ):
            raise UsageError(
                "layouts must be a dict from a tensor's name to a function that joins the ranks' tensors, "
                f'or to None, such as {{"*.qkv.weight": torch.cat}}, not {layouts!r}.'
            )

    def rename(self, module: str, rank: int) -> str:
        if callable(self.names):
            if not isinstance(name := _call("names", self.names, module, rank), str):
                raise UsageError(f"names({module!r}, {rank}) must return a module's name, not {name!r}.")
            return name
        for old in sorted(self.names, key=len, reverse=True):
            if not old or f"{module}.".startswith(f"{old}."):
                return f"{self.names[old]}.{module[len(old) :].lstrip('.')}".strip(".")
        return module

    def pattern(self, piece: Piece) -> str | None:
        """A parameter's pattern holds for its gradient too."""
        names = (piece.label, piece.name)
        return next(
            (pattern for name in names for pattern in self.layouts if fnmatchcase(name, pattern)), None
        )

    def leaves_out(self, piece: Piece) -> bool:
        pattern = self.pattern(piece)
        return pattern is not None and self.layouts[pattern] is None

    def require_use(self, captures: Sequence[Capture]) -> None:
        names = {piece.label for capture in captures for piece in capture.pieces}
        for pattern in self.layouts:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise UsageError(
                    f"No tensor's name matches {pattern!r}. Names are like {', '.join(sorted(names)[:4])}."
                )


def _call(what: str, function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise UsageError(f"{what} raised {error!r}.") from error


def assemble(captures: Sequence[Capture], hints: Hints, folder: str) -> list[Capture]:
    renamed = [_renamed(capture, rank, hints) for rank, capture in enumerate(captures)]
    held: dict[tuple[Key, int], dict[int, Piece]] = defaultdict(dict)
    for rank, capture in enumerate(renamed):
        for key, calls in capture.by_tensor().items():
            for call, piece in enumerate(calls):
                held[key, call][rank] = piece
    results = [dataclasses.replace(capture, pieces=[]) for capture in renamed]
    weights = [histories(capture) for capture in renamed]
    for ((_, phase, name), _), given in held.items():
        pieces = {rank: _summed(piece, given, folder) for rank, piece in given.items()}
        if phase in OF_GRADIENTS:
            pieces = _shared(pieces, {at: own[name] for at, own in enumerate(weights) if name in own}, folder)
        pattern = hints.pattern(next(iter(given.values())))
        if pattern is not None and pieces and (join := hints.layouts[pattern]) is not None:
            pieces = _joined(pieces, join, pattern, folder)
        for rank, piece in pieces.items():
            results[rank].pieces.append(piece)
    return results


def _renamed(capture: Capture, rank: int, hints: Hints) -> Capture:
    rename = functools.cache(hints.rename)
    # What `record` was given belongs to no module.
    pieces = [
        p
        if p.phase is Phase.RECORD or rename(p.module, rank) == p.module
        else dataclasses.replace(p, module=rename(p.module, rank))
        for p in capture.pieces
    ]
    classes = {rename(name, rank): kind for name, kind in capture.classes.items()}
    return dataclasses.replace(capture, pieces=pieces, classes=classes)


def _summed(piece: Piece, peers: Mapping[int, Piece], folder: str) -> Piece:
    placement = piece.placement
    if placement is None or not placement.summed_over or not all(r in peers for r in placement.summed_over):
        return piece
    total = functools.reduce(torch.add, (peers[rank].values.load() for rank in placement.summed_over))
    return dataclasses.replace(piece, values=Values.save(total / placement.divisor, folder))


def _shared(
    gradients: Mapping[int, Piece], weights: Mapping[int, WeightHistory], folder: str
) -> dict[int, Piece]:
    """Under a sharded optimizer, a rank's weight is updated by gradients of which other ranks have parts."""
    whole = {rank: piece for rank, piece in gradients.items() if piece.span is None}
    is_cut = len(whole) < len(gradients)
    for rank in weights.keys() - whole.keys():
        start, last = weights[rank].after(-1), weights[rank].last
        # Other shards may start equal too, as zeros do, so replicas that also end equal have the last word.
        ranked = sorted(
            (weights[other].last.values == last.values, other == rank, other)
            for other in gradients
            if (weights[other].after(-1).values, weights[other].after(-1).placement)
            == (start.values, start.placement)
        )
        if not is_cut:
            if ranked and ranked[-1][0]:
                whole[rank] = gradients[ranked[-1][2]]
            continue
        total = torch.zeros(math.prod(start.values.shape), dtype=torch.float64, device="cpu")
        covered = torch.zeros_like(total, dtype=torch.bool)
        for piece in (gradients[other] for *_, other in ranked):
            where = slice(None) if piece.span is None else slice(piece.span.start, piece.span.stop)
            total[where], covered[where] = piece.values.load().flatten(), True
        if ranked and covered.all():
            values = Values.save(total.view(start.values.shape).to(piece.values.dtype), folder)
            whole[rank] = dataclasses.replace(piece, values=values, span=None)
    return dict(sorted(whole.items()))


def _joined(
    pieces: Mapping[int, Piece], join: Callable[[list[torch.Tensor]], Any], pattern: str, folder: str
) -> dict[int, Piece]:
    given = [piece.values.load().to(piece.values.dtype) for piece in pieces.values()]
    result = _call(f"The layout for {pattern!r}", join, given)
    tensors = [result] * len(pieces) if isinstance(result, torch.Tensor) else result
    if not (
        isinstance(tensors, list | tuple)
        and len(tensors) == len(pieces)
        and all(isinstance(tensor, torch.Tensor) for tensor in tensors)
    ):
        raise UsageError(
            f"The layout for {pattern!r} must return one tensor, or one for each that it was given, "
            f"not a {type(result).__name__}."
        )
    return {
        rank: dataclasses.replace(piece, values=Values.save(tensor, folder), placement=None)
        for (rank, piece), tensor in zip(pieces.items(), tensors, strict=True)
    }
