"""The hooks in torch through which the observer sees."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler, Subset

from everyrank._core.compat import torch_modules, torch_training
from everyrank._core.system import patching
from everyrank._core.system.frames import own_error
from everyrank._rank import inspection
from everyrank._rank.tap.recorder import Recorder
from everyrank._rank.tap.training import ddp_log, file_log, user_lines, weight_log
from everyrank._rank.tap.training.observer import TrainingObserver
from everyrank._rank.tap.wrappers import hide_from_compiler
from everyrank._rules.advice.observations import Broken

__tracebackhide__ = True

_Hook = Callable[..., object]


def start(recorder: Recorder) -> None:
    if (error := install()) is None:
        TrainingObserver.current = TrainingObserver(recorder)
    else:
        recorder.queue.append(("observed", Broken(f"training on torch {torch.__version__}", error)))


@functools.cache
def install() -> str | None:
    """Hooks into torch, inertly until `start`. Returns the error, if that is impossible."""
    try:
        for name, module in list(sys.modules.items()):
            ours = name.startswith((f"{__package__}.", f"{inspection.__name__}."))
            if ours or module in (torch_training, torch_modules):
                hide_from_compiler(module)
        for some in (_note_lines, _watch_training, _watch_weights, _watch_loaders, _watch_files):
            some()
    except Exception as error:
        return own_error(error)
    return None


def _note_lines() -> None:
    """These run with no observer too, since under `exec` there is none until the rank makes its group."""
    note = user_lines.note
    # torchdata's loader does not call its base's `__init__`.
    _wrap(DataLoader, "__setattr__", lambda loader, *_: user_lines.note_once(loader))
    _wrap(Subset, "__init__", after=lambda _, made, *__, **___: note(made, "made"))
    _wrap(DistributedSampler, "__init__", after=lambda _, made, *__, **___: user_lines.note_sampler(made))
    _wrap(Optimizer, "__init__", after=lambda _, made, *__, **___: weight_log.made(made))
    _wrap(*torch_training.seeding(), lambda *_: user_lines.note_seed())
    _wrap(Optimizer, "load_state_dict", lambda optimizer, *_, **__: note(optimizer, "loaded"))
    _wrap(DistributedDataParallel, "no_sync", lambda ddp: note(ddp, "no_sync"))
    _wrap(*torch_training.scheduler_seam(), lambda _, scheduler: _scheduled(scheduler))
    _wrap(lr_scheduler.ReduceLROnPlateau, "step", _scheduled)
    register_module_parameter_registration_hook(_registered)


def _scheduled(scheduler: object, *_: object, **__: object) -> None:
    user_lines.note(vars(scheduler).get("optimizer"), "scheduled")


def _registered(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling() and user_lines.note_once(module):
        _expect_a_model()


def _watch_training() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    _wrap(Optimizer, "add_param_group", _expect_a_model)
    _wrap(*torch_training.backward_seam(), _before_backward, after=_after_backward)
    broadcasting, reducing = torch_training.ddp_seams()
    _wrap(*broadcasting, _before_ddp)
    _wrap(*reducing, after=_after_ddp)
    _wrap(
        *torch_training.ddp_forward(),
        _to("wrappers", "forward"),
        failed=_to("wrappers", "refused", 2),
    )
    _wrap_when_imported(*torch_training.first_fsdp_seam(), _to("weights", "follow_first_fsdp"))
    first_use, step = torch_training.scaler_seams()
    _wrap(*first_use, _to("finite", "scaled", 0))
    _wrap(*step, _to("steps", "before_scaler", 0), after=_to("steps", "after_scaler", 0))
    _wrap_when_imported(*torch_training.tensor_parallel_seams(), _to("forwards", "replicating", 5))
    torch_training.before_each_compilation(_stop_watching_modules)


def _stop_watching_modules() -> None:
    """The compiler is to see `Module.__call__` as it would without us."""
    if (own := TrainingObserver.current) is not None:
        own.forwards.stop()


def _watch_weights() -> None:
    for kind in (nn.Module, Optimizer):
        # A finalizer that held the weights could keep their owner alive, through a hook that refers to it.
        patching.replace(kind, "__del__", _finalizer())
    _wrap(nn.Module, "load_state_dict", _to("weights", "loading"))
    _wrap(*torch_training.conversion_seam(), _to("weights", "rewriting"))
    _wrap(torch.utils, "swap_tensors", _to("weights", "release", 2), after=_to("weights", "hold_again", 3))


def _watch_loaders() -> None:
    seams = torch_training.loader_seams()
    _wrap(*seams["first"], after=_to("loaders", "made", 3))
    _wrap(*seams["again"], _to("loaders", "began", 2))
    _wrap(*seams["indices"], after=_to("loaders", "drew", 2))
    _wrap(*seams["batch"], after=_to("loaders", "gave", 2))


def _watch_files() -> None:
    _wrap(*torch_training.save_to_path(), _to("files", "saving", 2))
    file_log.patch_open(_to("files", "opened", 2))
    for owner, name in file_log.other_waits():
        _wrap(owner, name, _to("files", "waited", 0))
    for owner, name in file_log.locks():
        _wrap(owner, name, _to("files", "locking"))
    module, asked, saved = torch_training.checkpoint_seams()
    _wrap_when_imported(module, [asked], _to("checkpoints", "asked", 0))
    _wrap_when_imported(module, [saved], _saving_checkpoint)


def _to(log: str, method: str, count: int = 1) -> _Hook:
    """A hook that passes its first `count` arguments to a method of one of the observer's logs."""

    def hook(*args: Any, **_: Any) -> None:
        if not torch.compiler.is_compiling() and (own := TrainingObserver.current) is not None:
            own.safely(getattr(getattr(own, log), method), *args[:count])

    return hook


_expect_a_model = _to("passes", "reopen", 0)


def _finalizer() -> _Hook:
    observer = TrainingObserver

    # It uses no globals, since a module may die while the interpreter clears those.
    def dying(owner: object) -> None:
        if (own := observer.current) is not None:
            own.safely(own.weights.dying, owner)

    return dying


def _before_ddp(module: object = None, *args: object, **kwargs: object) -> None:
    if (own := TrainingObserver.current) is not None:
        own.safely(own.wrappers.wrapping, module)


def _after_ddp(_: None, ddp: DistributedDataParallel, parameters: list[torch.Tensor], *args: object) -> None:
    torch_training.free_group_last(ddp)
    ddp_log.made(ddp, parameters)
    if (own := TrainingObserver.current) is not None:
        _expect_a_model()
        own.safely(own.weights.follow_wrapper, parameters)


def _saving_checkpoint(*args: Any, **kwargs: Any) -> None:
    if (own := TrainingObserver.current) is not None:
        own.safely(own.checkpoints.saving, args, kwargs)


def _before_backward(*args: Any, **kwargs: Any) -> None:
    if (own := TrainingObserver.current) is not None:
        own.before_backward(*torch_training.backward_arguments(args, kwargs))


def _after_backward(_: object, *args: Any, **kwargs: Any) -> None:
    if (own := TrainingObserver.current) is not None:
        own.after_backward(*torch_training.backward_arguments(args, kwargs))


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Asked first, so that the compiler traces nothing further and guards nothing of ours.
    if torch.compiler.is_compiling():
        _compiling_a_step()
    elif (own := TrainingObserver.current) is not None:
        own.before_step(optimizer, args[1] if args[1:] else kwargs.get("closure"))


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and (own := TrainingObserver.current) is not None:
        own.after_step(optimizer)


@torch_training.run_while_compiling
def _compiling_a_step() -> None:
    if (own := TrainingObserver.current) is not None:
        own.steps.missed("an optimizer's step is compiled, so its steps were neither counted nor compared")


def _wrap_when_imported(module: str, paths: list[str], before: _Hook) -> None:
    def wrap_all(imported: Any) -> None:
        for path in paths:
            *owners, name = path.split(".")
            owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, imported)
            # This runs inside the user's import, which a name that torch has dropped must not fail.
            if hasattr(owner, name):
                _wrap(owner, name, before)

    patching.when_imported(module, wrap_all)


def _wrap(
    owner: Any,
    name: str,
    before: _Hook | None = None,
    *,
    after: _Hook | None = None,
    failed: _Hook | None = None,
) -> None:
    """`after` gets the result and `failed` the error, and then, as `before` does, the call's arguments."""

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            if before is not None:
                before(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except RuntimeError as error:
                if failed is not None:
                    failed(error, *args, **kwargs)
                raise
            if after is not None:
                after(result, *args, **kwargs)
            return result

        torch_training.compile_only_callees(wrapper.__code__)
        return wrapper

    static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    patching.wrap(owner, name, around)
    if static:
        patching.replace(owner, name, staticmethod(getattr(owner, name)))
