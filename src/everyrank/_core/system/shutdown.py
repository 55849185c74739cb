"""What a program can count on at the interpreter's end, for a process that leaves by `os._exit`."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Collection
from contextlib import suppress

from everyrank._core.system import hidden_modules, inherited_heap


def exit_code(leave: SystemExit) -> int:
    if leave.code is None or isinstance(leave.code, int):
        return leave.code or 0
    print(leave.code, file=sys.stderr)
    return 1


def finalise(kept: Collection[str]) -> None:
    """Lets go of all modules but the `kept` and the preloaded, which destroys objects and writes files."""
    logging.shutdown()
    # Before the collector, which may close a file ahead of the buffer that wraps it.
    for thing in inherited_heap.new_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):
                thing.flush()
    for name in [name for name in sys.modules if name not in kept and name not in hidden_modules.bundles]:
        del sys.modules[name]
    inherited_heap.collect_new()
