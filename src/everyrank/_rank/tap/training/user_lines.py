"""Remembers the user's line at which something was done to an object, without keeping the object alive."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from everyrank._core.system.frames import HARNESS, USER, kinds
from everyrank._rank.tap.call_sites import line_of
from everyrank._rules.advice.observations import Place
from everyrank._rules.checker.calls import Line

_CALLERS = 2

_lines: Any = WeakIdKeyDictionary()
latest: dict[str, Place] = {}
"""Where this test last set a `seed`, and made a `sampler`."""


def in_test(frame: FrameType | None) -> Iterator[FrameType]:
    """The user's frames, innermost first. Those beyond the harness are of the process that was forked."""
    while frame is not None and (kind := kinds[frame.f_code.co_filename]) != HARNESS:
        if kind == USER:
            yield frame
        frame = frame.f_back


def stack(frame: FrameType | None = None) -> tuple[Line, ...]:
    """The user's own line, then its nearest callers."""
    root = _root()
    return tuple(line_of(own, root) for own in islice(in_test(frame or sys._getframe().f_back), 1 + _CALLERS))


def here() -> Place:
    frame = next(in_test(sys._getframe(1)), None)
    return frame and line_of(frame, _root())


def _root() -> str:
    try:
        return os.getcwd() + os.sep
    except OSError:  # The program may have removed its folder.
        return ""


def note(subject: object, what: str) -> None:
    with suppress(TypeError):  # It has no weak references.
        lines = _lines.setdefault(subject, {})
        if (line := here()) is not None:
            lines[what] = line


def note_once(subject: object) -> bool:
    """Whether it is new. FSDP registers its parameters anew around every forward."""
    if new := subject not in _lines:
        note(subject, "made")
    return new


def note_sampler(sampler: object) -> None:
    note(sampler, "made")
    latest["sampler"] = here()


def note_seed() -> None:
    latest["seed"] = here()


def of(subject: object) -> dict[str, Line]:
    return dict(_lines.get(subject, {}))
