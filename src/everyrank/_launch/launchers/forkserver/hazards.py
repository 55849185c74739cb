"""What makes it wrong to fork ranks from a process."""

# The plugin loads this for every project, so it imports next to nothing.

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.system.environment_reads import Watcher, file_of, is_installed

# By the module that they run. A rank has no use for these, and they hold no lock that it needs.
_HARMLESS_THREADS = ("tqdm", "pydevd", "_pydev", "debugpy", "execnet")
_TORCH_THREADS = ("pt_autograd", "pt_thread_pool")


class Hazard(NamedTuple):
    reason: str
    kind: str = "unsafe"
    """`unsafe`; `device`, which a more careful process may avoid; or `read`, which the user may accept."""
    path: str | None = None
    """The file or folder whose import brought it. None concerns every test."""
    module: str = ""
    plain: bool = True
    """False for a read that is only possible. That costs a test its speed, and never fails it."""
    instead: tuple[str, ...] = ()
    """What a library's import brought that is not to blame."""


class HazardDetector:
    """Watches a process import the tests."""

    def __init__(self) -> None:
        self._threads = set(threading.enumerate())
        self._blame: dict[Hazard, str | None] = {}
        self._environment = Watcher(RANK_VARIABLES)

    def close(self) -> None:
        self._environment.close()

    def look(self, path: str | None) -> None:
        """Attributes new hazards to `path`."""
        for hazard in self._present():
            self._blame.setdefault(hazard, path)

    def hazards(self, allowed: Iterable[str] | None) -> list[Hazard]:
        """Those that still hold. `allowed` names modules that may read the rank on import; None is all."""
        from everyrank._rank.worker.process_state import REPAIRED_READERS

        prefixes = tuple(f"{name}." for name in ("torch", "everyrank", *REPAIRED_READERS, *(allowed or ())))
        return [
            hazard._replace(path=self._blame.get(hazard))
            for hazard in self._present()
            if hazard.kind != "read" or not (allowed is None or f"{hazard.module}.".startswith(prefixes))
        ]

    def _present(self) -> Iterator[Hazard]:
        readers = set()
        for module, name, inferred, plain in sorted(self._environment.reads(), key=lambda r: not r.plain):
            if module not in readers:
                readers.add(module)
                reason = f"{module} reads {name} as it is imported"
                if inferred:
                    reason = f"{module} copies the environment on import, and {name} may be read from that"
                yield Hazard(reason, "read", module=module, plain=plain)
        for thread in threading.enumerate():
            if thread not in self._threads and not _harmless(thread):
                yield Hazard(f"an import started the thread {thread.name!r}, which a forked rank would lack")
        if "torch.distributed.distributed_c10d" in sys.modules:
            yield from _torch_hazards()


def _harmless(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
    is_plugin = module.startswith("pytest_") and is_installed(file_of(sys.modules.get(module)) or "")
    return is_plugin or module.startswith(_HARMLESS_THREADS)


def _torch_hazards() -> Iterator[Hazard]:
    from everyrank._rank import platform

    if (device := platform.initialised()) is not None:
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
