"""Decides where a restart went on from, and which of its differences from the unbroken run count.

Lost weights, optimizer state, learning rates and scales always count. A batch or a generator counts once the
gradients show its effect, since correct programs differ in those too: by a generator that nothing draws from.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._tools.parity.noise import MARGIN, TOO_NOISY, least_noise, norm, relative
from everyrank._tools.resume import shards
from everyrank._tools.resume.differences import Difference, differences
from everyrank._tools.resume.trace import BATCH, Key, Kind, Run

PARTS = {
    "data": (Kind.BATCH,),
    "randomness": (Kind.GENERATOR,),
    "optimizer": (Kind.OPTIMIZER,),
    "schedule": (Kind.SCHEDULE, Kind.SCHEDULER),
    "scaler": (Kind.SCALER,),
}
_ALWAYS = (Kind.WEIGHT, Kind.OPTIMIZER, Kind.SCHEDULE, Kind.SCHEDULER, Kind.SCALER, Kind.FROZEN)
_IF_LASTING = (Kind.BUFFER, Kind.COPY, Kind.LOOSE_COPY)
"""A program may compute these anew before it uses them."""
_DETAILS = (Kind.CACHE, Kind.MODE, Kind.INPUT)
"""These never count by themselves, but may explain other gradients."""
_IN_UPDATE = (Kind.OPTIMIZER, Kind.SCHEDULE, Kind.SCHEDULER)


@dataclass(frozen=True)
class LeftOut:
    words: Sequence[str] = ()

    def __contains__(self, key: Key) -> bool:
        # A weight's pattern holds for its gradient and its optimizer's state too.
        owned = key.kind in (Kind.GRADIENT, Kind.OPTIMIZER, Kind.FROZEN)
        names = (key.name, key.name.rpartition(".")[0]) if owned else (key.name,)
        return any(
            key.kind in PARTS[word] if word in PARTS else any(fnmatchcase(name, word) for name in names)
            for word in self.words
        )

    def require_use(self, run: Run) -> None:
        keys = {key: None for step in range(len(run.steps)) for key in run.readings(step)}
        for word in self.words:
            if word not in PARTS and not any(key in LeftOut([word]) for key in keys):
                like = [key.name for key in keys if key.kind in (Kind.WEIGHT, *_IF_LASTING)][:4]
                raise UsageError(
                    f"{unknown('thing to leave out', word, PARTS)} No tensor's name matches it either. "
                    f"Names are like {', '.join(like)}."
                )


@dataclass
class Comparison:
    wanted: Run
    found: Run
    start: int
    """The step of `wanted` that is the first of `found`."""
    step: int = 0
    """Of `wanted`: the first in which something counts."""
    lost: list[Difference] = field(default_factory=list)
    others: dict[Key, Difference] = field(default_factory=dict)
    """What differed up to there without counting, and was not left out."""
    parted_at: int | None = None
    """The step from which the runs went apart by what was left out."""
    worst_error: float | None = None
    """Of the steps that agree only within rounding."""
    noisy_at: int | None = None
    """The step from which rounding explains so much that nothing was compared."""

    @property
    def compared(self) -> range:
        return range(self.start, min(len(self.wanted.steps), self.start + len(self.found.steps)))

    @property
    def miscounted(self) -> bool:
        return len(self.found.steps) != len(self.wanted.steps) - self.start


def starting_step(wanted: Run, found: Run, saves: Sequence[int]) -> int:
    """By its weights. Where those say nothing, by how many steps it took, or else by the last save."""
    total = len(wanted.steps)
    by_count = total - len(found.steps)
    keys = [key for key in found.readings(0) if key.kind in (Kind.WEIGHT, Kind.COPY)]

    def matches(step: int) -> int:
        missed = Counter({one.key: len(one.ranks) for one in differences(wanted, step, found, 0)})
        held = wanted.readings(step)
        return sum(found.size - missed[key] for key in keys if key in held)

    candidates = dict.fromkeys([by_count, *reversed(saves), *range(total)])
    scores = {step: matches(step) for step in candidates if 0 <= step < total}
    best = max(scores, key=scores.__getitem__)
    if scores[best] > min(scores.values()) and (best > 0 or by_count <= 0):
        return best
    if by_count > 0 or (by_count == 0 and scores[0] == found.size * len(keys)):
        return by_count
    return min(max(saves, default=0), total - 1)


def first_unrepeated(wanted: Run, again: Run) -> Comparison:
    """Between two runs from the start, in which not a bit of the training may differ."""
    comparison = Comparison(wanted, again, 0)
    for step in comparison.compared:
        found = list(differences(wanted, step, again, step))
        if any(one.key.kind in (*_ALWAYS, *_IF_LASTING, Kind.GRADIENT) for one in found):
            comparison.step = step
            comparison.lost = [one for one in found if one.key.kind not in (Kind.GENERATOR, *_DETAILS)]
            break
    return comparison


def compare(
    wanted: Run, found: Run, start: int, left_out: LeftOut, perturbed: Callable[[int, float], Run]
) -> Comparison:
    """`perturbed` runs unbroken again, with the weights that a step begins with changed by a fraction."""
    comparison = Comparison(wanted, found, start)
    judge = _Judge(comparison, left_out, perturbed)
    for step in comparison.compared:
        comparison.step, comparison.lost = step, judge.lost_in(step)
        if comparison.lost:
            break
    return comparison


class _Judge:
    def __init__(self, result: Comparison, left_out: LeftOut, perturbed: Callable[[int, float], Run]) -> None:
        self._result, self._left_out, self._perturbed = result, left_out, perturbed
        self._wanted, self._found, self._start = result.wanted, result.found, result.start
        self._resized = self._wanted.size != self._found.size
        self._lasting = {one.key for step in result.compared[-1:] for one in self._differences(step)}
        self._unplaced: set[str] = set()
        steps = [own for step in self._wanted.steps for own in step.values()]
        self._drawn = set().union(*(own.drawn_before | own.drawn_inside for own in steps))
        self._drawn_loading = set().union(*(own.drawn_loading for own in steps))
        # Three terms can be added in another order, as DDP does in its first step. Two cannot.
        self._epsilon = max([own.epsilon for own in steps], default=0.0) or least_noise(torch.float32)
        self._effect = MARGIN * (self._epsilon if self._resized else least_noise(torch.float32))
        """The error of the gradients beyond which another batch or generator has had an effect."""
        if not self._resized and self._found.size <= 2:
            self._epsilon, self._effect = min(self._epsilon, least_noise(torch.float32)), 0.0
        between = [
            set().union(*(own.drawn_before for own in step.values())) for step in self._wanted.steps[1:]
        ]
        self._always_drawn = set.intersection(*between) if between else set()
        """The generators that move before every step, and so may draw the batch or noise for it."""

    def _differences(self, step: int) -> list[Difference]:
        return list(differences(self._wanted, step, self._found, step - self._start))

    def lost_in(self, step: int) -> list[Difference]:
        result, left_out = self._result, self._left_out
        found = self._differences(step)
        if result.parted_at is not None or result.noisy_at is not None:
            return [one for one in found if one.key not in left_out and self._is_independent(one, step)]
        if result.worst_error is not None:
            inexact = (Kind.WEIGHT, Kind.OPTIMIZER, Kind.SCHEDULER, Kind.CACHE, *_IF_LASTING)
            found = [one for one in found if one.key.kind not in inexact]
        if self._begins_midway(step):
            # The runs read them at other moments. The next step shows whether they are right.
            found = [one for one in found if one.key.kind not in (Kind.BUFFER, Kind.CACHE)]
        self._unplaced |= {one.key.name for one in found if one.is_reordered}
        state = [one for one in found if self._is_lost_state(one)]
        causes = self._causes(found, step)
        gradients = [one for one in found if one.key.kind is Kind.GRADIENT and one.key not in left_out]
        error = self._error(self._found, step - self._start, step) if gradients or self._resized else 0.0
        moved = error > self._effect
        counted = [*state, *(causes if moved else ())]
        lost = self._more_exactly([one for one in counted if one.key not in left_out], found, step)
        explained = any(
            one.key in left_out
            and one.key.kind not in (*_IN_UPDATE, Kind.GENERATOR, Kind.BATCH, Kind.INPUT, Kind.GRADIENT)
            for one in found
        )
        if not lost and moved and (causes or explained):
            result.parted_at = step
        elif not lost and (gradients or self._resized) and not self._is_rounding(error, step):
            # What is computed anew later on, as a target network is, may be used before that.
            stale = [o for o in found if o.key.kind in (*_IF_LASTING, *_DETAILS) and o.key not in left_out]
            every = tuple(range(self._found.size))
            lost = stale or gradients or [Difference(Key(Kind.WEIGHT, "the weights"), every)]
        elif not lost and any(
            one.key in left_out and (one.key.kind in _IN_UPDATE or one.key.name in self._always_drawn)
            for one in found
        ):
            result.parted_at = step + 1
        for one in found:
            if one not in lost and one.key not in left_out and self._is_worth_a_word(one):
                result.others.setdefault(one.key, one)
        return lost

    def _begins_midway(self, step: int) -> bool:
        """Whether the save came between the micro-batches of that step."""
        if step != self._start or self._resized:
            return False
        theirs, ours = self._wanted.readings(step).get(BATCH, {}), self._found.readings(0).get(BATCH, {})
        pairs = [(one.parts, ours[rank].parts) for rank, one in theirs.items() if rank in ours]
        return any(0 < len(own) < len(right) and right[-len(own) :] == own for right, own in pairs)

    def _more_exactly(self, lost: list[Difference], found: list[Difference], step: int) -> list[Difference]:
        """The model may be given other inputs though the place in the data is right."""
        batch = next((one for one in lost if one.key == BATCH), None)
        if batch is None:
            return lost
        if self._begins_midway(step):
            pending = Difference(Key(Kind.PENDING, "the update"), batch.ranks)
            return [*(one for one in lost if one.key.kind not in (Kind.BATCH, Kind.GENERATOR)), pending]
        inputs = [one for one in found if one.key.kind is Kind.INPUT]
        first = next((key for key in self._wanted.readings(step) if key.kind is Kind.INPUT), None)
        if first and inputs and inputs[0].key != first and self._changing[Kind.INPUT, first.name]:
            return [*(one for one in lost if one is not batch), *inputs]
        return lost

    def _is_lost_state(self, one: Difference) -> bool:
        if one.key.kind not in _IF_LASTING:
            return one.key.kind in _ALWAYS and not one.is_reordered
        if one.key not in self._lasting or one.is_reordered:
            return False
        if one.key.kind is Kind.BUFFER:
            return True
        # An average may be kept up on one rank alone. A list that never changes is a snapshot, for logging.
        ranks = self._changing[one.key.kind, _holder(one.key)]
        if not ranks:
            return one.key.kind is Kind.COPY
        return len(ranks) == self._wanted.size or not ranks.isdisjoint(one.ranks)

    @functools.cached_property
    def _changing(self) -> dict[tuple[Kind, str], set[int]]:
        """The ranks on which the unbroken run changes each piece of state."""
        first: dict[tuple[Key, int], int] = {}
        ranks = defaultdict(set)
        for rank, own in (pair for step in self._wanted.steps for pair in step.items()):
            for key, reading in own.readings.items():
                if first.setdefault((key, rank), reading.digest) != reading.digest:
                    ranks[key.kind, _holder(key)].add(rank)
        return ranks

    def _is_worth_a_word(self, one: Difference) -> bool:
        if one.key.kind is Kind.GENERATOR:
            return not self._resized and one.key.name in self._drawn
        return one.key.kind not in (Kind.GRADIENT, Kind.BATCH, Kind.INPUT)

    def _loaded_alike(self, step: int) -> bool | None:
        """Whether the DataLoaders gave the same last batch. None if that cannot be known."""
        theirs, ours = self._wanted.steps[step], self._found.steps[step - self._start]
        pairs = [(own.loaded, ours[rank].loaded) for rank, own in theirs.items() if rank in ours]
        known = [one == other for one, other in pairs if one is not None]
        return all(known) if known and not self._resized else None

    def _causes(self, found: list[Difference], step: int) -> list[Difference]:
        """What would explain other gradients."""
        inside = set().union(*(own.drawn_inside for own in self._wanted.steps[step].values()))
        generators = [one for one in found if one.key.kind is Kind.GENERATOR]
        batch = [one for one in found if one.key.kind is Kind.BATCH]
        drawing = [one for one in generators if batch and one.key.name in self._always_drawn]
        alike = self._loaded_alike(step)
        may_choose = alike is None or any(one.key.name in self._drawn_loading for one in drawing)
        if drawing and alike:
            batch = []
        elif drawing and may_choose and any(one.key in self._left_out for one in (*batch, *drawing)):
            # The generator may be what chooses the batch, so leaving out either leaves out both.
            batch, drawing = ([one for one in some if one.key in self._left_out] for some in (batch, drawing))
        drawn = [one for one in generators if one.key.name in inside or one in drawing]
        return [*drawn, *batch, *(one for one in found if one.is_reordered and one.key.kind is Kind.WEIGHT)]

    def _is_independent(self, one: Difference, step: int) -> bool:
        """Whether it differs for a reason of its own, once the weights have gone apart."""
        if one.key.kind is Kind.SCHEDULE:
            return not any(key.name.startswith("ReduceLROnPlateau") for key in self._wanted.readings(step))
        is_drawn = "randomness" in self._left_out.words and self._drawn_loading
        return one.key.kind is Kind.BATCH and self._loaded_alike(step) is False and not is_drawn

    def _is_rounding(self, error: float, step: int) -> bool:
        result, level = self._result, self._epsilon
        # If rounding has tipped a ReLU or a router, one of two opposite perturbations tips it too.
        for sign in (1, -1):
            if error > MARGIN * level:
                level = max(
                    level, self._error(self._perturbed(self._start, sign * self._epsilon), step, step)
                )
        if error > MARGIN * level or (error > TOO_NOISY and result.worst_error is None):
            return False
        if MARGIN * level > TOO_NOISY and result.worst_error is not None:
            result.noisy_at = step
        else:
            result.worst_error = max(result.worst_error or 0.0, error)
        return True

    def _error(self, run: Run, at: int, step: int) -> float:
        """Of all gradients together, or where each rank has its own, of the weights' way since the start."""
        if pairs := self._pairs(Kind.GRADIENT, run, at, step):
            return _relative_error(list(pairs.values()))
        now = self._pairs(Kind.WEIGHT, run, at, step)
        then = self._pairs(Kind.WEIGHT, run, at - (step - self._start), self._start)
        if not now:
            raise UsageError(
                "No gradient or weight of the restart could be set beside the unbroken run's. "
                "They have other names, or are cut among the ranks in a way that nothing declares."
            )
        ways = [(now[key][0] - then[key][0], now[key][1] - then[key][1]) for key in now if key in then]
        return _relative_error(ways)

    def _pairs(
        self, kind: Kind, run: Run, at: int, step: int
    ) -> dict[Key, tuple[torch.Tensor, torch.Tensor]]:
        theirs, ours = self._wanted.readings(step), run.readings(at)
        restarted = self._found.readings(step - self._start)
        pairs = {}
        for key, held in theirs.items():
            if key.kind is not kind or key not in ours or key in self._left_out:
                continue
            if key.name.removesuffix(".grad") in self._unplaced:
                continue
            if self._resized and (key not in restarted or not shards.side_by_side(held, restarted[key])):
                continue
            join = shards.sketches if run.size == self._wanted.size else shards.side_by_side
            if (pair := join(held, ours[key])) is not None:
                pairs[key] = pair
        return pairs


def _holder(key: Key) -> str:
    """A module's tensors are taken together, since an average of it may leave its buffers as they are."""
    return key.name.partition(".")[0] if key.kind is Kind.COPY else key.name


def _relative_error(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
    gaps = [
        norm((found - wanted).where(wanted.isfinite() | found.isfinite(), 0.0)) for wanted, found in pairs
    ]
    sizes = [norm(wanted.nan_to_num(0.0, 0.0, 0.0)) for wanted, _ in pairs]
    return relative(math.hypot(*gaps), math.hypot(*sizes))
