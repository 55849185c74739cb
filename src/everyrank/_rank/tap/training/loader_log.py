"""Notes which rows the first batches of each DataLoader hold, and whether a model trained on them.

Objects are read through their attributes' dictionaries, since even `len` may draw random numbers.
"""

from __future__ import annotations

import zlib
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler
from torch.utils.weak import WeakIdKeyDictionary

from everyrank._core.compat import torch_training
from everyrank._rank.inspection.tensors import attribute
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rules.advice.observations import (
    Epoch,
    Evaluated,
    Loader,
    ModelKey,
    RepeatedShuffle,
    Rows,
    Seen,
)

_MOST_ROWS = 1024
_MOST_WRAPPERS = 8
_MOST_EVALUATIONS = 16
_LEAST_REPEATED = 4
"""So many rows in the same order are no accident."""


class _Pass:
    """One epoch of one loader."""

    def __init__(self, loader: DataLoader[Any], previous: _Pass | None) -> None:
        sampler = _innermost(loader)
        own = _attributes(sampler)
        divides = issubclass(type(sampler), DistributedSampler)
        made = user_lines.of(sampler).get("made") if divides else user_lines.latest.get("sampler")
        self.loader = Loader(user_lines.of(loader).get("made"), user_lines.here(), made, divides)
        self.shuffles = own.get("shuffle") is True
        # These draw rows by chance, so that ranks are bound to share some.
        self.by_chance = issubclass(type(sampler), WeightedRandomSampler) or (
            issubclass(type(sampler), RandomSampler) and torch_training.draws_by_chance(own)
        )
        self.length = self.shards = self.shard = 0
        self.subset: Seen | None = previous.subset if previous else None
        # A subclass may give its rank and its count another meaning, as repeated augmentation does.
        if divides and type(sampler).__iter__ is DistributedSampler.__iter__:
            self.length, self.shards, self.shard = (
                own.get(n, 0) for n in ("total_size", "num_replicas", "rank")
            )
            self.subset = self.subset or _subset(_attributes(loader).get("dataset"))
        self.order: list[int] = []
        self.streams, self.batch_size = False, 0
        self.count = self.highest = 0
        """Of all the indices."""
        self.drawn: deque[list[int]] = deque()
        """The indices of batches that workers are still loading."""
        self.rows: dict[int, int] = {}
        """Those that have not been reported."""
        self.waiting: dict[int, int] = {}
        """The latest batch's rows. They count once another follows, since the last is padded with repeats."""
        self.batches = 0
        self.models: set[ModelKey] = set()
        self.first_for: list[ModelKey] = []
        self.earlier: tuple[list[int], set[ModelKey]] = [], set()
        # Code that takes one batch and stops is only inspecting the data, so a repeated order is fine.
        if previous is not None:
            self.earlier = (previous.order, previous.models) if previous.batches > 1 else previous.earlier


class LoaderLog(Log):
    subject = "the loaders"

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._by_iterator: Any = WeakIdKeyDictionary()
        self._by_loader: Any = WeakIdKeyDictionary()
        self._latest: _Pass | None = None
        self._models: set[ModelKey] = set()
        self._repeats = False
        self._evaluated: dict[Evaluated, _Pass] = {}
        self._whole_passes: Counter[Loader] = Counter()

    def latest(self) -> Loader | None:
        return self._latest.loader if self._latest else None

    def made(self, _: None, batches: object, loader: DataLoader[Any]) -> None:
        self.began(batches, loader)

    def began(self, batches: object, loader: DataLoader[Any]) -> None:
        self._by_iterator[batches] = self._by_loader[loader] = _Pass(loader, self._by_loader.get(loader))

    def drew(self, indices: Any, batches: object) -> None:
        epoch: _Pass | None = self._by_iterator.get(batches)
        some = indices if type(indices) is list else [indices]
        if epoch is None or not (epoch.shards or len(epoch.order) < _MOST_ROWS):
            return
        epoch.batch_size = max(epoch.batch_size, len(some))
        # A stream's rows have no indices, and are known by their places.
        if type(indices) is list and all(index is None for index in some):
            epoch.streams, some = True, list(range(epoch.count, epoch.count + len(some)))
        if some and all(type(index) is int for index in some):
            epoch.count, epoch.highest = epoch.count + len(some), max(epoch.highest, *some)
            if len(epoch.order) < _MOST_ROWS:
                epoch.order += some
                epoch.drawn.append(list(some))
            if epoch.count * epoch.shards == epoch.length and not epoch.models:
                self._ended(epoch)

    def _ended(self, epoch: _Pass) -> None:
        number = self._whole_passes[epoch.loader] = self._whole_passes[epoch.loader] + 1
        if number <= _MOST_EVALUATIONS:
            whole = Evaluated(epoch.loader, number, epoch.length, epoch.shards, epoch.shard, epoch.highest)
            self._evaluated[whole] = epoch

    def gave(self, batch: object, batches: object) -> None:
        self.observer.progress.batches += 1
        epoch = self._latest = self._by_iterator.get(batches)
        if epoch is None:
            return
        epoch.batches += 1
        if epoch.drawn and not (epoch.earlier[1] or epoch.by_chance):
            indices = epoch.drawn.popleft()
            contents = digests.of_rows(batch, len(indices)) or [0] * len(indices)
            epoch.rows.update(epoch.waiting)
            whole = _in_whole(torch_training.dataset_of(batches), indices)
            epoch.waiting = dict(zip(whole, contents, strict=True))

    def trained(self, model: ModelKey) -> None:
        """A backward pass has run, so the latest batch was for training."""
        if (epoch := self._latest) is None:
            return
        epoch.models.add(model)
        if model not in self._models:
            self._models.add(model)
            epoch.first_for.append(model)
            division = epoch.length, epoch.shards, epoch.shard
            self.observer.emit(
                Epoch(model, epoch.loader, *division, epoch.subset, epoch.batch_size, epoch.streams)
            )
        rows, epoch.rows = epoch.rows, {}
        for first in epoch.first_for if rows else ():
            self.observer.emit(Rows(first, rows))
        order, models = epoch.earlier
        if model in models and epoch.shuffles and not self._repeats:
            shared = min(len(order), len(epoch.order))
            if shared >= _LEAST_REPEATED and order[:shared] == epoch.order[:shared]:
                self._repeats = True
                self.observer.emit(RepeatedShuffle(epoch.loader))

    def settle(self) -> None:
        for whole, epoch in self._evaluated.items():
            if not epoch.models:
                self.observer.emit(whole)
        self._evaluated.clear()


def _attributes(holder: object) -> dict[str, Any]:
    own = attribute(holder, "__dict__")
    return own if type(own) is dict else {}


def _innermost(holder: object) -> Any:
    """Batch samplers, and the wrappers of frameworks, hold the sampler that orders the rows."""
    for _ in range(_MOST_WRAPPERS):
        own = _attributes(holder)
        inner = [own[name] for name in ("batch_sampler", "sampler") if own.get(name) is not None]
        if not inner:
            break
        holder = inner[0]
    return holder


def _indices(dataset: object) -> Any:
    """Those of a `Subset`, if reading them runs none of the user's code."""
    indices = _attributes(dataset).get("indices") if issubclass(type(dataset), Subset) else None
    plain = type(indices) in (list, tuple, range) or type(indices).__module__ == "numpy"
    return indices if plain or (type(indices) is torch.Tensor and indices.is_cpu) else None


def _in_whole(dataset: object, rows: Sequence[int]) -> Sequence[int]:
    while (indices := _indices(dataset)) is not None:
        rows, dataset = [int(indices[row]) for row in rows], _attributes(dataset).get("dataset")
    return rows


def _subset(dataset: object) -> Seen | None:
    if (indices := _indices(dataset)) is None:
        return None
    members = array("q", sorted(_in_whole(dataset, range(len(indices)))))
    return Seen(zlib.crc32(members), user_lines.of(dataset).get("made"))
