"""Takes digests of what a rank gives to torch's distributed checkpoints, which keep each key only once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from everyrank._core.compat import torch_training
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rules.advice.observations import Checkpoint
from everyrank._rules.checker.calls import Line

_FIRST_SAVES = 8


class CheckpointLog(Log):
    subject = "checkpoints"

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._saves: Counter[tuple[int, ...]] = Counter()
        self._lines: tuple[Line, ...] = ()

    def asked(self) -> None:
        """An asynchronous save goes on in a thread, which has no line of the user's."""
        self._lines = user_lines.stack() or self._lines

    def saving(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (shared := torch_training.shared_checkpoint(args, kwargs)) is None:
            return
        state, group = shared
        members = tuple(dist.get_process_group_ranks(group))
        number = self._saves[members] = self._saves[members] + 1
        if number <= _FIRST_SAVES or number.bit_count() == 1:
            found = dict(self._digests(state, ""))
            self.observer.emit(Checkpoint(members, number, found, user_lines.stack() or self._lines))

    def _digests(self, value: Any, key: str) -> Iterator[tuple[tuple[str, Hashable], int]]:
        """Under the keys that torch gives the parts of a nest."""
        if issubclass(type(value), dict):
            for name, item in dict.items(value):
                yield from self._digests(item, f"{key}.{name}" if key else str(name))
        elif type(value) is list and any(
            issubclass(type(item), torch.Tensor | dict | list) for item in value
        ):
            for at, item in enumerate(value):
                yield from self._digests(item, f"{key}.{at}")
        elif issubclass(type(value), torch.Tensor):
            shard, replicas = torch_training.layout_of(value, self.observer.recorder.rank)
            alone = (replicas is not None and len(replicas) < 2) or torch_training.saves_own_shards(value)
            if not alone and (digest := digests.of_whole(value)) is not None:
                yield (key, shard), digest
        else:
            yield (key, None), digests.of_value(value)
