"""Makes torch and the standard library fit for ranks that take turns. Installed once, in a worker only."""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from everyrank._core.compat import torch_dispatcher, torch_groups, torch_threads
from everyrank._core.model.errors import UsageError
from everyrank._core.system import patching
from everyrank._launch.engines.thread import memory_backend, memory_groups
from everyrank._launch.engines.thread.world import POLL_SECONDS, current_rank, here, starter
from everyrank._rank import tap
from everyrank._rank.worker import rank_locals


class _RankTables(torch_threads.GroupTables):
    def __getattr__(self, name: str) -> Any:
        if not vars(self) and not name.startswith("_"):
            # Not a rank's own thread. To say "not initialised" would make it act as rank 0 of 1.
            tables = (starter() or current_rank()).tables
            if name in tables:
                return tables[name]
        raise AttributeError(name)


group_tables = _RankTables()


@functools.cache
def install() -> None:
    torch_dispatcher.stop_intercepting()
    memory_backend.install()
    torch_threads.make_groups_with(memory_groups.make_group)
    patching.wrap(device_mesh, "new_group", memory_groups.for_meshes)
    torch_threads.separate_groups(group_tables, lambda: None if here.rank is None else here.rank.serial)
    _wrap(*torch_groups.store_seam(), _create_store)
    _wrap(tap, "listen", _listen)
    _wrap(logging.StreamHandler, "emit", _emit)
    patching.wrap(threading.Thread, "start", _tagging)
    _wrap(time, "sleep", _sleep)
    _wrap(torch_groups.future_class(), "wait", _wait_for_future)
    _wrap(torch_groups.future_class(), "done", _poll_future)
    # The tap gives some subclasses methods of their own, which do not call those of `Store`.
    for store in (dist.Store, dist.TCPStore, dist.FileStore, dist.PrefixStore):
        for name in vars(store).keys() & {"get", "multi_get", "wait"}:
            _wrap(store, name, _wait_for_keys)
    _wrap(dist.TCPStore, "__init__", _connect)
    _wrap(torch, "compile", _compile)
    _wrap(*torch_threads.profiler_seam(), _refuse_to_profile)
    _wrap(*torch_threads.loss_parallel_seam(), _own_loss_ops)
    _wrap(mock._patch, "__enter__", _patch_attribute)
    _wrap(mock._patch_dict, "_patch_dict", _patch_entries)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_leave_world)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """In a rank's thread, calls `hook` with the original and its arguments."""

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **named: Any) -> Any:
            __tracebackhide__ = True
            return hook(original, *arguments, **named) if here.rank else original(*arguments, **named)

        return wrapper

    patching.wrap(owner, name, around)


def _tagging(start: Callable[[Any], None]) -> Callable[[Any], None]:
    def tagged(thread: Any) -> None:
        thread.everyrank_starter = here.rank or starter()
        start(thread)

    return tagged


def _emit(emit: Callable[..., None], handler: Any, record: logging.LogRecord) -> None:
    """A handler keeps the stream that it was made with, which is the worker's or another rank's."""
    kept = handler.stream
    try:
        own = {1: sys.__stdout__, 2: sys.__stderr__}[kept.fileno()]
        handler.stream = own
    except (AttributeError, KeyError, OSError, ValueError):
        return emit(handler, record)
    try:
        return emit(handler, record)
    finally:
        handler.stream = kept


def _leave_world() -> None:
    """A rank's child, such as a data loader's worker, has nobody to take turns with."""
    here.rank = rank_locals.here.locals = None


def _create_store(_: object, host: str, port: int, rank: int, size: int, timeout: timedelta, *__: Any) -> Any:
    """`init_process_group` meets in memory, whatever address it is given."""
    own = current_rank()
    address = port, size
    own.inits[address] = own.inits.get(address, 0) + 1
    return own.world.stores.setdefault((address, own.inits[address]), dist.HashStore())


@contextmanager
def _listen(_: object, listener: Callable[[Any], None]) -> Iterator[bool]:
    listeners = current_rank().listeners
    listeners.append(listener)
    try:
        yield True
    finally:
        listeners.remove(listener)


def _sleep(sleep: Callable[[float], None], seconds: float) -> None:
    __tracebackhide__ = True
    if isinstance(seconds, int | float) and seconds >= 0:
        current_rank().sleep(seconds)
    else:
        sleep(seconds)


def _wait_for_future(wait: Callable[[Any], Any], future: Any) -> Any:
    __tracebackhide__ = True
    rank = current_rank()
    while rank.with_future and not _done(future):
        # It may hang on any of them, through `then` or `collect_all`.
        rank.wait_until(
            lambda: not rank.with_future or _done(future), [work.number for work in rank.with_future]
        )
    return wait(future)


_done = torch_groups.future_class().done


def _poll_future(done: Callable[[Any], bool], future: Any) -> bool:
    if current_rank().with_future and not done(future):
        current_rank().sleep(POLL_SECONDS)
    return done(future)


def _connect(connect: Callable[..., None], *arguments: Any, **named: Any) -> None:
    """A store of the program's own waits in C++ for its server or its clients, which need their turns."""
    __tracebackhide__ = True
    helper = ThreadPoolExecutor(1)
    connecting = helper.submit(connect, *arguments, **named)
    helper.shutdown(wait=False)
    while not connecting.done():
        current_rank().sleep(POLL_SECONDS)
    connecting.result()


def _wait_for_keys(call: Callable[..., Any], store: Any, keys: Any, *timeout: timedelta) -> Any:
    __tracebackhide__ = True
    wanted = [keys] if isinstance(keys, str) else list(keys)
    seconds = (timeout[0] if timeout else store.timeout).total_seconds()
    began = time.monotonic()
    while not store.check(wanted):
        if seconds and time.monotonic() - began > seconds:
            raise dist.DistStoreError(f"wait timeout after {seconds * 1000:.0f}ms, keys: {', '.join(wanted)}")
        current_rank().sleep(POLL_SECONDS)
    return call(store, keys, *timeout)


def _compile(compile_: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    compiled = compile_(*arguments, **named)
    forbid_compiling()
    return compiled


def forbid_compiling() -> None:
    """Compiled code is kept on the function, with the rank's number and groups baked in."""
    if (seam := torch_threads.compiler_seam()) is not None:
        _refuse_at(*seam)


@functools.cache
def _refuse_at(owner: Any, name: str) -> None:
    _wrap(owner, name, _refuse_to_compile)


def _refuse_to_compile(*_: object, **__: object) -> None:
    raise UsageError(
        "torch.compile cannot run on the thread engine, since all ranks would get the code compiled for the "
        "first. Use another engine, or set TORCHDYNAMO_DISABLE=1 to run it eagerly."
    )


def _refuse_to_profile(*_: object, **__: object) -> None:
    raise UsageError(
        "torch's profiler serves one thread of a process at a time. Use another engine than thread."
    )


def _own_loss_ops(enable: Callable[[], None]) -> None:
    """The first rank to leave `loss_parallel()` would end it for all."""
    for handlers, op in torch_threads.loss_parallel_entries():
        current_rank().locals.entry(handlers, op)
    enable()


def _patch_attribute(enter: Callable[[Any], Any], patcher: Any) -> Any:
    own = current_rank().locals
    # As a decorator, one patcher serves every rank.
    own.instance(patcher)
    own.attribute(patcher.getter(), patcher.attribute)
    return enter(patcher)


def _patch_entries(apply: Callable[[Any], Any], patcher: Any) -> Any:
    own = current_rank().locals
    own.instance(patcher)
    target = patcher.in_dict
    if isinstance(target, str):
        import pkgutil

        target = pkgutil.resolve_name(target)
    if isinstance(target, Mapping) and target is not os.environ:
        for key in (*patcher.values, *(target if patcher.clear else ())):
            own.entry(target, key)  # type: ignore[arg-type]
    return apply(patcher)
