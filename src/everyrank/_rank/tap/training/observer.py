"""One test's observation of training, and the hooks through which it sees."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, Subset

from everyrank._core.compat import torch_training
from everyrank._core.system import patching
from everyrank._rank.tap.call_log import CallLog
from everyrank._rank.tap.recorder import Recorder
from everyrank._rank.tap.training import ddp_log, file_log, user_lines
from everyrank._rank.tap.training.file_log import FileLog
from everyrank._rank.tap.training.loader_log import LoaderLog
from everyrank._rank.tap.training.step_log import StepLog
from everyrank._rank.tap.wrappers import hide_from_compiler
from everyrank._rules.advice.observations import NotObserved

__tracebackhide__ = True


class TrainingObserver:
    current: TrainingObserver | None = None

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._gaps: set[str] = set()
        calls = recorder.calls = CallLog(recorder.rank)
        self.loaders = LoaderLog(self.emit)
        self.steps = StepLog(recorder, calls, self.loaders, self.emit, self.safely, self.missed)
        self.files = FileLog(calls, os.environ.get("GROUP_RANK", "0"), self.emit)

    def emit(self, observation: object) -> None:
        # It may come from a finalizer, so it only queues.
        self._recorder.queue.append(("observed", observation))

    def missed(self, what: str) -> None:
        if what not in self._gaps:
            self._gaps.add(what)
            self.emit(NotObserved(what))

    def safely(self, action: Callable[..., object], *args: Any) -> None:
        """Our fault must not become the program's. It ends the observation, and the user is told."""
        if TrainingObserver.current is self and not torch.compiler.is_compiling():
            try:
                action(*args)
            except Exception as error:
                stop()
                self.emit(NotObserved(f"everyrank failed with {type(error).__name__}: {error}", ended=True))


def start(recorder: Recorder) -> None:
    if (reason := install()) is None:
        TrainingObserver.current = TrainingObserver(recorder)
    else:
        recorder.queue.append(("observed", NotObserved(reason, ended=True)))


def finish() -> None:
    if (own := TrainingObserver.current) is not None:
        for log in (own.steps, own.loaders, own.files):
            own.safely(log.finish)
        stop()


def stop() -> None:
    if (own := TrainingObserver.current) is not None:
        TrainingObserver.current = None
        own.steps.stop()


@functools.cache
def install() -> str | None:
    """Hooks into torch, inertly until `start`. Returns why that is impossible, if it is."""
    try:
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{__package__}.") or module is torch_training:
                hide_from_compiler(module)
        _install()
    except Exception as error:
        return f"the hooks do not fit torch {torch.__version__} ({type(error).__name__}: {error})"
    return None


def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_hook(lambda own, optimizer, *_: own.steps.after(optimizer)))
    register_module_parameter_registration_hook(_hook(lambda _, module, *__: user_lines.note_once(module)))
    for kind in (Optimizer, DataLoader, Subset):
        _wrap(kind, "__init__", after=lambda _, result, made, *__: user_lines.note(made, "made"))
    _wrap(Optimizer, "load_state_dict", lambda _, optimizer, *__: user_lines.note(optimizer, "loaded"))
    for base in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        _wrap(base, "step", lambda _, scheduler, *__: user_lines.note(scheduler.optimizer, "scheduled"))
    _wrap(DistributedDataParallel, "__init__", after=lambda _, result, ddp, *__: ddp_log.made(ddp))
    _wrap(DistributedDataParallel, "no_sync", lambda _, ddp: user_lines.note(ddp, "no_sync"))
    _wrap(
        *torch_training.ddp_forward(),
        lambda own, ddp, *_: own.steps.wrappers.forward(ddp),
        failed=lambda own, error, ddp, *_: own.steps.wrappers.refused(ddp, error),
    )
    seams = torch_training.loader_seams()
    _wrap(*seams["first"], after=lambda own, _, batches, loader, *__: own.loaders.began(batches, loader))
    _wrap(*seams["again"], lambda own, batches, loader, *_: own.loaders.began(batches, loader))
    _wrap(*seams["indices"], after=lambda own, indices, batches: own.loaders.drew(batches, indices))
    _wrap(*seams["batch"], after=lambda own, batch, batches: own.loaders.gave(batches, batch))
    _wrap(*torch_training.save_to_path(), lambda own, _, path, *__: own.files.opened(path, "w"))
    file_log.patch_open(_hook(lambda own, file, mode: own.files.opened(file, mode)))
    for owner, name in file_log.other_waits():
        _wrap(owner, name, lambda own, *_: own.files.waited())


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        _compiling_a_step()
    elif (own := TrainingObserver.current) is not None:
        own.safely(own.steps.before, optimizer, args[1] if args[1:] else kwargs.get("closure"))


@torch_training.run_while_compiling
def _compiling_a_step() -> None:
    if (own := TrainingObserver.current) is not None:
        own.missed("an optimizer's step is compiled, so its weights and batches were not compared")


def _hook(action: Callable[..., object]) -> Callable[..., None]:
    def hook(*args: Any) -> None:
        # Asked first, so that the compiler traces nothing further and guards nothing of ours.
        if not torch.compiler.is_compiling() and (own := TrainingObserver.current) is not None:
            own.safely(action, own, *args)

    return hook


def _wrap(
    owner: Any,
    name: str,
    before: Callable[..., object] | None = None,
    *,
    after: Callable[..., object] | None = None,
    failed: Callable[..., object] | None = None,
) -> None:
    """Each hook gets the observer, then the result or the error, then the positional arguments."""

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (own := TrainingObserver.current) is None:
                return original(*args, **kwargs)
            if before is not None:
                own.safely(before, own, *args)
            try:
                result = original(*args, **kwargs)
            except RuntimeError as error:
                if failed is not None:
                    own.safely(failed, own, error, *args)
                raise
            if after is not None:
                own.safely(after, own, result, *args)
            return result

        torch_training.compile_only_callees(wrapper.__code__)
        return wrapper

    patching.wrap(owner, name, around)
