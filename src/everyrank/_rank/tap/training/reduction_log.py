"""Notices gradients that DDP reduces, and that then lie untouched until it reduces them again."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from everyrank._core.compat import torch_tensors, torch_training
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.ddp_log import DdpLog
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rules.advice.observations import Place, ReducedTooOften

_MOST_STEPS = 8
_LEAST_STEPS = 2
"""Once may be a warm-up."""


@dataclass
class _Reduced:
    """What a backward pass left."""

    forward: int
    mark: object
    line: Place
    count: int
    """How many reductions in a row have added to these gradients."""


class ReductionLog(Log):
    subject = "how often gradients are reduced"

    def __init__(self, observer: Observer, wrappers: DdpLog) -> None:
        super().__init__(observer)
        self._wrappers = wrappers
        self._latest: Any = WeakIdKeyDictionary()
        self._steps: Counter[Place] = Counter()

    def before_backward(self) -> None:
        for ddp, latest in list(self._latest.items()):
            if latest.count and latest.mark != _mark(ddp):
                latest.count = 0

    def after_backward(self) -> None:
        step = self.observer.progress.steps
        for ddp, forward in self._wrappers.reducing() if step < _MOST_STEPS else ():
            latest = self._latest.get(ddp)
            # A static graph fails under `no_sync`.
            if not ddp.static_graph and (not latest or latest.forward != forward):
                count = latest.count + 1 if latest else 1
                self._latest[ddp] = _Reduced(forward, _mark(ddp), user_lines.here(), count)

    def stepped(self) -> None:
        for ddp, latest in list(self._latest.items()):
            if latest.count > 1 and latest.mark is not None and len(self._wrappers.ranks_of(ddp)) > 1:
                wrapped = user_lines.of(ddp).get("made")
                self._steps[wrapped] += 1
                if self._steps[wrapped] == _LEAST_STEPS:
                    self.observer.emit(ReducedTooOften(latest.count, wrapped, latest.line))
            latest.count = 0


def _mark(ddp: DistributedDataParallel) -> object:
    """Changes if the gradients are cleared, clipped or scaled."""
    for weight in torch_training.parameters_in(ddp):
        if weight.requires_grad and (gradient := weight.grad) is not None:
            return id(gradient), torch_tensors.write_count(gradient), digests.of(gradient)
    return None
