"""Tells whose code a stack frame runs: the user's, a library's, Python's or the test harness's."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from types import FrameType

# A walk outwards from a call passes over the kinds below USER, and ends at HARNESS.
INSTRUMENTATION, PYTHON, TORCH, GENERATED, LIBRARY, USER, HARNESS = range(7)

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

_OWN_KINDS = {
    "_rank/tap": INSTRUMENTATION,
    "_virtual_gpu": INSTRUMENTATION,
    "_tools/fit/job.py": HARNESS,
    "_tools/fit": INSTRUMENTATION,
    "_tools/parity": INSTRUMENTATION,
    "_tools/resume": INSTRUMENTATION,
    "_core/compat": INSTRUMENTATION,
    "_core/system": INSTRUMENTATION,
    # These make calls on the user's behalf, as any library does.
    "_rank/assertions": LIBRARY,
    "_tools/conform": LIBRARY,
    "_rank/platform": LIBRARY,
    "_front/api/conformance.py": LIBRARY,
}
_HARNESS_PACKAGES = ("_pytest", "pytest", "pluggy", "execnet", "xdist")
_RUNNERS = (
    "<frozen runpy>",
    "<string>",
    "<remote exec>",
    *(
        STANDARD_LIBRARY + os.path.normpath(name)
        for name in ("runpy.py", "unittest/case.py", "contextlib.py")
    ),
)
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\]+)")
_GENERATED = re.compile(r"^<eval_with_key|[\\/]c[a-z0-9]{51}\.py$")


@functools.cache
def folders_of(*packages: str) -> tuple[str, ...]:
    """Where they really are, since a user's folder may have the same name."""
    specs = filter(None, map(find_spec, packages))
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec.origin)


def _kind_of(path: str) -> int:
    if path.startswith(PACKAGE):
        inside = path.removeprefix(PACKAGE).replace(os.sep, "/")
        return next((kind for part, kind in _OWN_KINDS.items() if inside.startswith(part)), HARNESS)
    for torch in folders_of("torch"):
        if path.startswith(torch):
            return LIBRARY if path.startswith(torch + "testing") else TORCH
    if _GENERATED.search(path):
        return GENERATED
    # A stack from another node may have the harness in another place.
    installed = _INSTALLED.findall(path)
    if (
        path.startswith(folders_of(*_HARNESS_PACKAGES))
        or path.endswith(os.path.join(os.sep, "bin", "pytest"))
        or any(name in _HARNESS_PACKAGES for name in installed)
    ):
        return HARNESS
    if installed:
        return LIBRARY
    return PYTHON if path.startswith((STANDARD_LIBRARY, "<frozen")) else USER


class _Kinds(dict[str, int]):
    def __missing__(self, path: str) -> int:
        kind = self[path] = _kind_of(path)
        return kind


kinds = _Kinds()
"""The kind of each file. It is a dict because the tap looks up every frame of every collective."""


def is_harness_file(path: str) -> bool:
    """Whether a traceback leaves this file's frames out, since they say nothing about the user's program."""
    return kinds[path] == HARNESS or path.startswith(PACKAGE) or path in _RUNNERS


def is_users_file(path: str) -> bool:
    return kinds[path] == USER and path not in _RUNNERS


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The user's frames from `frame` outwards."""
    while frame is not None:
        if kinds[frame.f_code.co_filename] == USER:
            yield frame
        frame = frame.f_back


def own_error(error: BaseException) -> str:
    """A fault of ours in one line, with the innermost line of this package that led to it."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    ours = [f", at {file.removeprefix(PACKAGE)}:{line}" for file, line in places if file.startswith(PACKAGE)]
    return "".join([f"{type(error).__name__}: {error}".splitlines()[0], *ours[-1:]])


def user_line() -> str:
    """The innermost line of the user's own code, as ``file:line``. It is empty if there is none."""
    # On an accelerator, backward runs on a thread of autograd's while its caller waits.
    frame = next(user_frames(sys._getframe()), None) or next(
        user_frames(sys._current_frames().get(threading.main_thread().ident or 0)), None
    )
    return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}" if frame else ""
