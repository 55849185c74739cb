"""Notes which rows the first batches of each DataLoader hold, and whether an optimizer trained on them."""

from __future__ import annotations

import zlib
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler
from torch.utils.weak import WeakIdKeyDictionary

from everyrank._rank.tap.training import digests, user_lines
from everyrank._rules.advice.observations import Epoch, OptimizerKey, Place, RepeatedShuffle, Seen

_MOST_ROWS = 1024
_LEAST_REPEATED = 4
"""So many rows in the same order are no accident."""


class _Pass:
    """One epoch of one loader."""

    def __init__(self, loader: DataLoader[Any], previous: _Pass | None) -> None:
        self.lines: tuple[Place, Place] = user_lines.of(loader).get("made"), user_lines.here()
        self.dataset = loader.dataset
        self.sampler = _innermost(loader.batch_sampler or loader.sampler)
        self.order: list[int] = []
        self.rows: dict[int, int] = {}
        self.drawn: deque[list[int]] = deque()
        """The indices of batches that workers are still loading."""
        self.waiting: dict[int, int] = {}
        """The latest batch's rows. They count once another follows, since the last is padded with repeats."""
        self.batches = 0
        self.optimizers: set[OptimizerKey] = set()
        # Code that takes one batch and stops is only inspecting the data, so a repeated order is fine.
        self.earlier = (
            (previous.order, previous.optimizers) if previous and previous.batches > 1 else ([], set())
        )


class LoaderLog:
    def __init__(self, emit: Callable[[object], None]) -> None:
        self._emit = emit
        self._by_iterator: Any = WeakIdKeyDictionary()
        self._by_loader: Any = WeakIdKeyDictionary()
        self._latest: _Pass | None = None
        self._first: dict[OptimizerKey, tuple[Epoch, dict[int, int]]] = {}
        self._repeats = False

    def began(self, batches: object, loader: DataLoader[Any]) -> None:
        self._by_iterator[batches] = self._by_loader[loader] = _Pass(loader, self._by_loader.get(loader))

    def drew(self, batches: object, indices: object) -> None:
        epoch: _Pass | None = self._by_iterator.get(batches)
        if epoch is not None and len(epoch.order) < _MOST_ROWS:
            some: list[Any] = indices if isinstance(indices, list) else [indices]
            if all(type(index) is int for index in some):
                epoch.order += some
                epoch.drawn.append(some)

    def gave(self, batches: object, batch: object) -> None:
        epoch = self._latest = self._by_iterator.get(batches)
        if epoch is not None:
            epoch.batches += 1
            if epoch.drawn and not epoch.earlier[1]:
                indices = epoch.drawn.popleft()
                contents = digests.of_rows(batch, len(indices)) or [0] * len(indices)
                epoch.rows.update(epoch.waiting)
                epoch.waiting = dict(zip(_in_whole(epoch.dataset, indices), contents, strict=True))

    def trained(self, optimizer: OptimizerKey) -> tuple[Place, Place] | None:
        """An optimizer steps, so the latest batch was for training. Returns the lines of its loader."""
        epoch = self._latest
        if epoch is None:
            return None
        if optimizer not in epoch.optimizers:
            epoch.optimizers.add(optimizer)
            if optimizer not in self._first:
                self._first[optimizer] = _described(epoch, optimizer), epoch.rows
        order, optimizers = epoch.earlier
        if optimizer in optimizers and not self._repeats and getattr(epoch.sampler, "shuffle", None) is True:
            shared = min(len(order), len(epoch.order))
            if shared >= _LEAST_REPEATED and order[:shared] == epoch.order[:shared]:
                self._repeats = True
                self._emit(RepeatedShuffle(epoch.lines))
        return epoch.lines

    def finish(self) -> None:
        for epoch, rows in self._first.values():
            self._emit(epoch._replace(rows=rows) if epoch.length else epoch)


def _described(epoch: _Pass, optimizer: OptimizerKey) -> Epoch:
    sampler, dataset = epoch.sampler, epoch.dataset
    # These draw rows by chance, so that ranks are bound to share some.
    by_chance = isinstance(sampler, WeightedRandomSampler) or (
        isinstance(sampler, RandomSampler)
        and (sampler.replacement or sampler.num_samples != len(sampler.data_source))
    )
    length = len(dataset) if epoch.order and not by_chance and hasattr(dataset, "__len__") else 0
    described = Epoch(optimizer, epoch.lines, length, {})
    # A subclass may give its rank and its count another meaning, as repeated augmentation does.
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        described = described._replace(shards=sampler.num_replicas, shard=sampler.rank)
    if isinstance(dataset, Subset):
        members = array("q", sorted(_in_whole(dataset, range(len(dataset)))))
        described = described._replace(subset=Seen(zlib.crc32(members), user_lines.of(dataset).get("made")))
    return described


def _innermost(sampler: Any) -> Any:
    """Batch samplers, and the wrappers of frameworks, hold the sampler that orders the rows."""
    while (inner := getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))) is not None:
        sampler = inner
    return sampler


def _in_whole(dataset: object, indices: Sequence[int]) -> Sequence[int]:
    while isinstance(dataset, Subset):
        indices, dataset = [int(dataset.indices[index]) for index in indices], dataset.dataset
    return indices
