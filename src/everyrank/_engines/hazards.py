"""What makes it wrong to fork ranks from a process."""

# The plugin loads this for every project, so it imports next to nothing.

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from everyrank._model.variables import RANK_VARIABLES

# By the module that they run. A rank has no use for these, and they hold no lock that it needs.
_HARMLESS_THREADS = ("tqdm", "pydevd", "_pydev", "debugpy", "execnet", "pytest_")
_TORCH_THREADS = ("pt_autograd", "pt_thread_pool")


class Hazard(NamedTuple):
    reason: str
    kind: str = "unsafe"
    """`unsafe`; `device`, which a more careful process may avoid; or `read`, which the user may accept."""
    path: str | None = None
    """The file or folder whose import brought it. None concerns every test."""
    module: str = ""


class Lookout:
    """Watches a process import the tests."""

    def __init__(self) -> None:
        self._threads = set(threading.enumerate())
        self._readers: dict[tuple[str, str], str] = {}
        self._blame: dict[Hazard, str | None] = {}
        self._watch_environment()

    def _watch_environment(self) -> None:
        plain: Any = type(os.environ)
        record = self._record

        class Watched(plain):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                if name in RANK_VARIABLES:
                    record(name, sys._getframe(1))
                return super().__getitem__(name)

        self._classes = plain, Watched
        os.environ.__class__ = Watched

    def close(self) -> None:
        plain, watched = self._classes
        if type(os.environ) is watched:
            os.environ.__class__ = plain

    def _record(self, name: str, frame: FrameType | None) -> None:
        while frame is not None and _module(frame) in ("os", "collections.abc", "_collections_abc"):
            method = frame.f_code.co_name
            # A copy asks for nothing in particular, and a default address is overridden anyway.
            if method in ("__iter__", "copy", "pop") or (
                method == "setdefault" and name.startswith("MASTER_")
            ):
                return
            frame = frame.f_back
        if frame is None or (frame.f_code.co_name == "__getitem__" and _module(frame) == __name__):
            return
        reader = importer = _module(frame)
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame is not None and frame.f_back is not None and _module(frame) != "__main__":
            importer = _module(frame)
        self._readers.setdefault((importer, reader), name)

    def look(self, path: str | None) -> None:
        """Blames `path` for whatever is new."""
        for hazard in self._present():
            self._blame.setdefault(hazard, path)

    def hazards(self, allowed: Iterable[str] | None) -> list[Hazard]:
        """Those that still hold. `allowed` names modules that may read the rank on import; None is all."""
        from everyrank._rank.state import REPAIRED_READERS

        prefixes = tuple(f"{name}." for name in ("torch", "everyrank", *REPAIRED_READERS, *(allowed or ())))
        return [
            hazard._replace(path=self._blame.get(hazard))
            for hazard in self._present()
            if hazard.kind != "read" or not (allowed is None or f"{hazard.module}.".startswith(prefixes))
        ]

    def _present(self) -> Iterator[Hazard]:
        for (importer, _), name in self._readers.items():
            yield Hazard(f"{importer} reads {name} as it is imported", "read", module=importer)
        for thread in threading.enumerate():
            module = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
            if thread not in self._threads and not module.startswith(_HARMLESS_THREADS):
                yield Hazard(f"an import started the thread {thread.name!r}, which a forked rank would lack")
        if "torch.distributed.distributed_c10d" in sys.modules:
            yield from _torch_hazards()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _torch_hazards() -> Iterator[Hazard]:
    from everyrank import _platform

    if (device := _platform.initialised()) is not None:
        yield Hazard(f"an import initialised {device}, which a forked rank could not use", "device")
    if sys.modules["torch.distributed"].is_initialized():
        yield Hazard("an import made a process group")
    if sys.platform == "linux":
        for task in os.listdir("/proc/self/task"):
            try:
                with open(f"/proc/self/task/{task}/comm") as comm:
                    name = comm.read().strip()
            except OSError:
                continue
            if name.startswith(_TORCH_THREADS):
                yield Hazard(f"an import started torch's thread {name!r}, which a forked rank would lack")
