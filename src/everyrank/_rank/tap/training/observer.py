"""One test's observation of training. It has a log for each subject, and a fault in one spares the others."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from everyrank._core.compat import torch_tensors, torch_training
from everyrank._core.system.frames import own_error
from everyrank._rank.tap.call_log import CallLog
from everyrank._rank.tap.recorder import Recorder
from everyrank._rank.tap.training import user_lines
from everyrank._rank.tap.training.checkpoint_log import CheckpointLog
from everyrank._rank.tap.training.ddp_log import DdpLog
from everyrank._rank.tap.training.file_log import FileLog
from everyrank._rank.tap.training.finite_log import FiniteLog
from everyrank._rank.tap.training.forward_log import ForwardLog
from everyrank._rank.tap.training.loader_log import LoaderLog
from everyrank._rank.tap.training.log import Log, Progress
from everyrank._rank.tap.training.pass_log import PassLog
from everyrank._rank.tap.training.reduction_log import ReductionLog
from everyrank._rank.tap.training.step_log import StepLog
from everyrank._rank.tap.training.weight_log import WeightLog
from everyrank._rules.advice.observations import Broken, NotObserved, Settled

__tracebackhide__ = True


class TrainingObserver:
    current: TrainingObserver | None = None

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.progress = Progress()
        self.calls = recorder.calls = CallLog(recorder.rank)
        self.wrappers = DdpLog(self)
        self.weights = WeightLog(self, self.wrappers)
        self.reductions = ReductionLog(self, self.wrappers)
        self.loaders = LoaderLog(self)
        self.forwards = ForwardLog(self)
        self.passes = PassLog(self, self.weights, self.forwards, self.loaders)
        self.steps = StepLog(self, self.weights, self.wrappers)
        self.finite = FiniteLog(self, self.weights)
        self.weights.on_end = partial(self.safely, self.finite.ending)
        self.files = FileLog(self, os.environ.get("GROUP_RANK", "0"))
        self.checkpoints = CheckpointLog(self)
        self._broken: set[Log] = set()
        self._stepped_at = self._updated_at = -1
        self._stepped: set[int] = set()
        """The ids of the latest step's optimizers."""

    def emit(self, observation: object) -> None:
        # It may come from a finalizer, so it only queues.
        self.recorder.queue.append(("observed", observation))

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Calls a method of a log. Our fault must not become the program's, so it only ends that log."""
        log: Log = action.__self__  # type: ignore[attr-defined]
        if TrainingObserver.current is not self or log in self._broken:
            return None
        try:
            with torch_tensors.plain_tensors():
                return action(*args)
        except Exception as error:
            self._broken.add(log)
            log.stop()
            # A virtual GPU raises that where our look at a tensor would have caused a deadlock.
            if isinstance(error, TimeoutError):
                self.emit(NotObserved(f"the check of {log.subject} ended, since {error}"))
            else:
                self.emit(Broken(log.subject, own_error(error)))
            return None

    def before_backward(self, outputs: Any, inputs: Any, accumulates: bool) -> None:
        if torch_tensors.backward_pass() is None:
            self.safely(self.reductions.before_backward)
            self.safely(self.passes.begin, outputs, inputs, accumulates)

    def after_backward(self, outputs: Any, inputs: Any, accumulates: bool) -> None:
        if torch_tensors.backward_pass() is not None:
            self.safely(self.passes.nested, outputs)
        elif self.safely(self.passes.trains, outputs, inputs, accumulates) is not False:
            self.progress.passes += 1
            loss = self.safely(self.finite.loss_of, outputs) if accumulates else None
            self.safely(self.passes.end, outputs, loss)
            self.safely(self.finite.after_backward, loss)
            self.safely(self.reductions.after_backward)
            if not self.progress.steps:
                self._report()

    def before_step(self, optimizer: Optimizer, closure: object) -> None:
        if not torch_training.inside_another_step(sys._getframe()):
            self.safely(self.steps.before, optimizer, closure)
            if closure is None:
                self.safely(self.finite.before_step, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if torch_training.inside_another_step(sys._getframe()):
            return
        # Several optimizers may share one step, and DeepSpeed calls one for each group of parameters.
        progress = self.progress
        progress.updates += 1
        # The backward pass of a CUDA graph is not seen, but the reduction after it is.
        replayed = id(optimizer) in self._stepped and self.calls.count > self._updated_at
        if progress.passes != self._stepped_at or not progress.passes or replayed:
            self._stepped_at, self._stepped = progress.passes, set()
            progress.steps += 1
        self._stepped.add(id(optimizer))
        self._updated_at = self.calls.count
        self.safely(self.steps.after, optimizer)
        self.safely(self.passes.stepped)
        self.safely(self.reductions.stepped)
        self._report()

    def settle(self) -> None:
        """Sends all that is held back. The rank may be killed at any time after it has left its group."""
        for log in (self.passes, self.weights, self.finite, self.loaders, self.files):
            self.safely(log.settle)
        self.emit(Settled())
        self._report()

    def _report(self) -> None:
        # Without a DataLoader, each backward pass stands for a batch.
        progress = self.progress
        batches = progress.batches or (progress.passes and max(progress.passes, progress.steps))
        self.recorder.send(("progressed", progress.steps, batches))


def finish() -> None:
    if (own := TrainingObserver.current) is not None:
        own.settle()
        stop()


def stop() -> None:
    if (own := TrainingObserver.current) is not None:
        TrainingObserver.current = None
        for log in (own.forwards, own.passes, own.weights):
            log.stop()
        user_lines.latest.clear()
