"""Sees groups being made, changed and destroyed, none of which passes through the dispatcher."""

from __future__ import annotations

import inspect
import math
import sys
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from everyrank._core.compat import torch_groups
from everyrank._rank.tap import call_sites
from everyrank._rank.tap.recorder import Active, Recorder
from everyrank._rank.tap.training.observer import TrainingObserver
from everyrank._rank.tap.wrappers import Function, wrap
from everyrank._rules.checker.calls import IMAGINARY, Call, Group


def install() -> None:
    seams = torch_groups.group_seams()
    wrap(*seams["default_changed"], _around_default_changed)
    wrap(*seams["made"], _around_made)
    wrap(*seams["registered"], _around_registered)
    wrap(*seams["destroyed"], _around_destroyed)
    for owner, name in torch_groups.timeout_setters():
        wrap(owner, name, _around_set_timeout)
    if dist.is_initialized():
        Active.defaults.changed(dist.group.WORLD)


def announce(recorder: Recorder) -> None:
    if (default := recorder.defaults.current) is not None:
        recorder.send(("joined", default.epoch, default.rank, default.size))
        if recorder.calls is not None:
            recorder.calls.joined(default.epoch)


def _around_default_changed(original: Function) -> Function:
    def default_changed(group: Any) -> None:
        original(group)
        recorder, before = Active.recorder, Active.defaults.current
        Active.defaults.changed(group)
        if recorder is not None:
            recorder.defined.clear()
            if before is not None:
                # A look at the weights of a program that is failing could wait for ever.
                if (observer := TrainingObserver.current) is not None and not recorder.handling():
                    observer.settle()
                recorder.send(("left", before.epoch, None))
            announce(recorder)

    return default_changed


def _around_registered(original: Function) -> Function:
    def registered(group_name: str, group: Any) -> Any:
        Active.defaults.aliases.pop(group_name, None)
        if members := torch_groups.members_being_split_off(sys._getframe(1)):
            Active.defaults.split_off(group_name, members)
        return original(group_name, group)

    return registered


def _around_destroyed(original: Function) -> Function:
    def destroyed(name: str) -> Any:
        recorder, default = Active.recorder, Active.defaults.current
        if recorder is not None and default is not None:
            recorder.defined.clear()
            recorder.send(("left", default.epoch, Active.defaults.aliases.get(name, str(name))))
        return original(name)

    return destroyed


def _around_set_timeout(original: Function) -> Function:
    def set_timeout(self: Any, *args: Any, **kwargs: Any) -> Any:
        if Active.recorder is not None:
            Active.recorder.defined.clear()
        return original(self, *args, **kwargs)

    return set_timeout


def _around_made(original: Function) -> Function:
    signature = inspect.signature(original)
    for needed in ("global_ranks_in_group", "backend", "group_name", "timeout"):
        if needed not in signature.parameters:
            raise LookupError(f"{original.__name__} takes no {needed}")

    def made(*args: Any, **kwargs: Any) -> Any:
        recorder, default = Active.recorder, Active.defaults.current
        given = signature.bind(*args, **kwargs).arguments
        name = str(given["group_name"])
        timeout = given["timeout"].total_seconds() if isinstance(given.get("timeout"), timedelta) else 0
        timeout = Active.defaults.timeouts[name] = timeout or math.inf
        if recorder is None or default is None:
            return original(*args, **kwargs)
        members, backend = tuple(map(int, given["global_ranks_in_group"])), str(given["backend"])
        if not members or backend in IMAGINARY:
            return original(*args, **kwargs)

        origin = call_sites.origin(
            call_sites.frames_from(sys._getframe().f_back), recorder.handling(), recorder.root
        )
        group = Group(default.epoch, name, members, "gloo" if "gloo" in backend else backend)
        split_off = torch_groups.new_group_splits(backend)
        defined = recorder.define(
            Call("new_group", group, origin.site, timeout=timeout, split_off=split_off), origin
        )
        pending, thread = recorder.issue(defined, accepted=True), threading.get_ident()
        recorder.waits(thread, (pending,), "")
        try:
            result = original(*args, **kwargs)
        except BaseException:
            recorder.broke(thread, (pending,))
            recorder.send()
            raise
        if split_off:
            Active.defaults.split_off(name, members)
        pending.end()
        recorder.send(("resumed", thread))
        return result

    return made
