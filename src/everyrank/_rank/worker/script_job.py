"""The job that runs a script as `python` would."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import runpy
import sys
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from everyrank._core.model.outcomes import Stage
from everyrank._core.system import inherited_heap, shutdown
from everyrank._rank import tap

if TYPE_CHECKING:
    from everyrank._rank.worker.link import Link
    from everyrank._rank.worker.snapshot import Snapshot
    from everyrank._rank.worker.world import World


@dataclass(frozen=True)
class ScriptJob:
    target: str
    args: tuple[str, ...]
    is_module: bool

    def load(self) -> None:
        pass

    def run(self, world: World, link: Link, snapshot: Snapshot | None) -> None:
        # Registered first, so that it runs after the script's own.
        atexit.register(shutdown.finalise, set(sys.modules))
        if link.enter(Stage.CALL):
            with link.reporting(), link.interruptible():
                self.call_with(world)
                _wait_for_helpers()
                tap.script_ended()

    def call_with(self, world: World) -> None:
        sys.argv[:] = [self.target, *self.args]
        try:
            if self.is_module:
                sys.path.insert(0, os.getcwd())
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, os.path.dirname(os.path.realpath(self.target)))
                runpy.run_path(os.path.abspath(self.target), run_name="__main__")
        except SystemExit as leave:
            if leave.code not in (None, 0):
                raise

    def retire(self, link: Link) -> None:
        """An interpreter does this before the group goes. NCCL waits for every CUDA graph that uses it."""
        atexit._run_exitfuncs()
        _clear_globals()


def _clear_globals() -> None:
    """Something that outlives the script, such as a signal's handler, may still refer to them."""
    ours = vars(sys.modules["__main__"])
    # An interpreter would have stopped the daemon threads, which may now miss a name.
    threading.excepthook = lambda _: None
    for names in [
        thing for thing in inherited_heap.new_objects() if type(thing) is dict and "__builtins__" in thing
    ]:
        if names is not ours and names.get("__name__") == "__main__":
            # The newest first, so that a destructor still finds the imports.
            for name in reversed([name for name in names if not str(name).startswith("__")]):
                names.pop(name, None)
            inherited_heap.collect_new()


def _wait_for_helpers() -> None:
    """A program lasts as long as its threads and processes that are not daemons."""
    threading._shutdown()  # type: ignore[attr-defined]
    for process in multiprocessing.active_children():
        if not process.daemon:
            process.join()
