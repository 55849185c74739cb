"""Where a rank is in the user's program."""

from __future__ import annotations

import os
import sys
from types import FrameType

from everyrank._core.system.frames import LIBRARY, PACKAGE, kinds
from everyrank._rank.tap import call_sites
from everyrank._rules.checker.calls import Site

_NEVER_BLOCK = ("isend", "irecv", "batch_isend_irecv")


class Sites:
    """Describes each site once for all ranks."""

    def __init__(self) -> None:
        self._root = os.path.join(os.getcwd(), "")
        self._known: dict[object, call_sites.Origin] = {}

    def here(self) -> tuple[Site, bool]:
        """The site of the call that is being made, and whether the user gets its work to wait for."""
        frame: FrameType | None = sys._getframe(1)
        while (
            frame is not None
            and frame.f_code.co_filename.startswith(PACKAGE)
            and kinds[frame.f_code.co_filename] != LIBRARY
        ):
            frame = frame.f_back
        frames = call_sites.frames_from(frame)
        handled = sys.exc_info()[0]
        key = call_sites.fingerprint(frames), handled
        if key not in self._known:
            self._known[key] = call_sites.origin(frames, handled.__name__ if handled else "", self._root)
        origin = self._known[key]
        api = origin.site.api
        return origin.site, origin.direct and (
            api in _NEVER_BLOCK or any(f.f_locals.get("async_op") for f in frames if f.f_code.co_name == api)
        )


def dump(thread: int | None) -> str:
    """A thread's stack, as faulthandler would write it."""
    lines = ["Thread 0x0 (most recent call first):"]
    frame = sys._current_frames().get(thread or 0)
    while frame is not None:
        code = frame.f_code
        lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
        frame = frame.f_back
    return "\n".join(lines)
