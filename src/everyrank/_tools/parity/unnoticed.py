"""The means by which a capture changes nothing in the program: no result, no lifetime, no exception."""

from __future__ import annotations

import os
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn

from everyrank._core.compat import torch_tensors, torch_training
from everyrank._core.model.errors import UsageError
from everyrank._core.system import frames, patching
from everyrank._rank.worker import link
from everyrank._tools.parity.shards import Shard, shard_of
from everyrank._virtual_gpu import unobserved

_MOST_FAULTS = 3


class Guard:
    """Goes around each of our hooks."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.refusal: UsageError | None = None
        self.closed = False
        self._thread, self._process = threading.local(), os.getpid()

    @property
    def inside(self) -> bool:
        return getattr(self._thread, "inside", False)

    def _may_look(self) -> bool:
        """Not in a loader's worker, nor once the rank has failed, when a collective may never end."""
        healthy = link.current is None or link.current.healthy
        return healthy and not self.closed and os.getpid() == self._process

    def __call__(self, action: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            if torch.compiler.is_compiling() or not self._may_look():
                return None
            before, self._thread.inside = self.inside, True
            try:
                # Selective checkpointing, for one, counts the operators that its mode sees.
                with (
                    torch_training.no_modes(),
                    torch_tensors.plain_tensors(),
                    torch_tensors.no_transforms(),
                    unobserved(),
                ):
                    return action(*args)
            except UsageError as error:
                self.refusal, self.closed = error, True
            except Exception:
                self.faults[:] = [*dict.fromkeys([*self.faults, traceback.format_exc()])][:_MOST_FAULTS]
            finally:
                self._thread.inside = before
            return None

        return guarded


class Deaths:
    """Tells of a module's or an optimizer's end while it is still whole, which a weak reference cannot."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._actions: dict[int, list[Callable[[Any], None]]] = defaultdict(list)
        self._finalizers: set[object] = set()
        self._patches = ExitStack()

    def on(self, holder: object, action: Callable[[Any], None]) -> None:
        self._actions[id(holder)].append(action)
        # A lazy module changes its class, so the base is patched, and a subclass only if it hides that.
        for kind in (nn.Module if isinstance(holder, nn.Module) else type(holder), type(holder)):
            if (own := getattr(kind, "__del__", None)) not in self._finalizers:
                self._patches.callback(patching.replace(kind, "__del__", self._finalizer(own)))

    def _finalizer(self, original: Callable[[Any], None] | None) -> Callable[[Any], None]:
        def finalize(holder: object) -> None:
            for action in self._actions.pop(id(holder), ()):
                self._guard(action)(holder)
            if original is not None:
                original(holder)

        self._finalizers.add(finalize)
        return finalize

    def close(self) -> None:
        self._patches.close()
        self._actions.clear()


class LateReads:
    """Reads gradients as late as can be, since the program may reduce them in place: as they die."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._waiting: dict[int, tuple[object, Shard, dict[Hashable, Callable[[Shard], None]]]] = {}

    def watch(self, tensor: torch.Tensor | None, purpose: Hashable, read: Callable[[Shard], None]) -> None:
        """A tensor is read once for each purpose, however many backward passes add to it."""
        if (shard := shard_of(tensor)) is not None and shard.tensor.numel():
            key = shard.tensor.data_ptr()

            def died(_: object) -> None:
                # A backend's thread may be the last to let go, and cannot wait for its own work.
                if threading.current_thread() is threading.main_thread():
                    self._guard(self.read)(key)

            entry = self._waiting.setdefault(key, (weakref.ref(tensor, died), shard, {}))
            entry[2].setdefault(purpose, read)

    def read(self, address: int) -> None:
        # A tensor's memory may have been taken away since.
        if (entry := self._waiting.pop(address, None)) and shard_of(entry[1].tensor):
            for read in entry[2].values():
                read(entry[1])

    def read_all(self) -> None:
        for address in list(self._waiting):
            self.read(address)

    def forget_all(self) -> None:
        self._waiting.clear()


def callers() -> Iterator[tuple[FrameType, int]]:
    """The program's frames from the innermost outwards, each with its kind."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (kind := frames.kinds[frame.f_code.co_filename]) != frames.INSTRUMENTATION:
            yield frame, kind
        frame = frame.f_back


def call_site() -> str:
    """The nearest line outside torch, since a model is often a library's."""
    for frame, kind in callers():
        if kind in (frames.USER, frames.LIBRARY):
            return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
    return ""
