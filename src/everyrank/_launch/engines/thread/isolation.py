"""Gives a rank its own share of the process: variables, generators, streams and settings."""

from __future__ import annotations

import io
import logging
import os
import random
import sys
import warnings
from typing import Any
from unittest import mock

import torch

from everyrank._core.compat import torch_threads
from everyrank._core.model.messages import Relayed
from everyrank._core.model.variables import rank_variables
from everyrank._launch.engines.thread import numpy_state
from everyrank._launch.engines.thread.messages import Printed
from everyrank._launch.engines.thread.world import RankThread, ThreadWorld
from everyrank._rank.worker import link, process_state

# Globals that a `with` block sets and puts back, which goes wrong when the blocks of two ranks overlap.
_SCOPED = {
    "sys": ("excepthook", "unraisablehook"),
    "threading": ("excepthook",),
    "warnings": ("showwarning", "_showwarnmsg_impl"),
    "everyrank._rank.worker.world": ("joined",),
    **torch_threads.SCOPED_GLOBALS,
}


def separate(rank: RankThread) -> None:
    own = rank.locals
    own.set(link, "current", rank.link)
    for module, names in _SCOPED.items():
        for name in names if module in sys.modules else ():
            own.attribute(sys.modules[module], name)
    own.set(mock._patch, "_active_patches", [])
    own.claim("directory", os.getcwd, _change_directory)
    own.claim("dtype", torch.get_default_dtype, torch.set_default_dtype)
    own.claim("warnings", lambda: warnings.filters, _use_filters)
    _use_filters(list(warnings.filters))
    root = logging.getLogger()
    own.set(root, "handlers", list(root.handlers))
    own.claim((id(root), "level"), lambda: root.level, root.setLevel)
    _separate_streams(rank)
    _separate_environment(rank)
    own.keep(torch.default_generator.get_state, torch.default_generator.set_state)
    own.keep(random.getstate, random.setstate)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy_state.separate(own, rank.rank, numpy.random)


def restore(world: ThreadWorld) -> None:
    """When the ranks have ended."""
    _use_environment(world.environment)
    torch_threads.clear_mesh_caches()


def _change_directory(path: str) -> None:
    if path != os.getcwd():
        os.chdir(path)


def _use_filters(filters: Any) -> None:
    warnings.filters = filters
    warnings._filters_mutated()  # type: ignore[attr-defined]


def _separate_environment(rank: RankThread) -> None:
    environ: Any = os.environ
    spec = rank.world.spec
    rank.locals.keep(lambda: environ._data, _use_environment)
    _use_environment(rank.world.environment.copy())
    store = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    variables = rank_variables(rank.rank, spec.size, spec.local_size, store, environ["TORCHELASTIC_RUN_ID"])
    environ.update((name, value) for name, value in variables.items() if environ.get(name) != value)
    for name in process_state.KEEPS_RANK:
        if name in sys.modules:
            rank.locals.attribute(sys.modules[name].rank_zero_only, "rank")
    process_state.repair_frameworks()


def _use_environment(data: dict[Any, Any]) -> None:
    """The C library's copy follows, for the sake of child processes."""
    environ: Any = os.environ
    before, environ._data = environ._data, data
    for name, value in data.items() ^ before.items():
        if name not in data:
            os.unsetenv(name)
        elif data[name] is value:
            os.putenv(name, value)


class _RankOutput(io.RawIOBase):
    """Sends a rank's output on at once, so that a crash loses none of it."""

    def __init__(self, rank: RankThread, descriptor: int) -> None:
        self._rank, self._descriptor = rank.rank, descriptor
        self._worker_link, self._pid = rank.world.worker_link, rank.world.pid

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        # A logging handler may keep the stream beyond the job.
        if os.getpid() != self._pid or self._worker_link not in open_links:
            return os.write(self._descriptor, data)
        self._worker_link.send(Relayed(Printed(self._rank, self._descriptor, bytes(data))))
        return len(data)


open_links: set[link.Link] = set()
"""The worker's link, while its ranks run."""


def _separate_streams(rank: RankThread) -> None:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        buffer = io.BufferedWriter(_RankOutput(rank, descriptor))
        stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
        rank.locals.set(sys, name, stream)
        rank.locals.set(sys, f"__{name}__", stream)
