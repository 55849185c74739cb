"""Remembers the user's line at which something was done to an object, without keeping the object alive."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from everyrank._core.system.frames import HARNESS, USER, kinds
from everyrank._rank.tap.call_sites import line_of
from everyrank._rules.advice.observations import Place
from everyrank._rules.checker.calls import Line

_lines: Any = WeakIdKeyDictionary()


def in_test(frame: FrameType | None) -> Iterator[FrameType]:
    """The user's frames, innermost first. Those beyond the harness are of the process that was forked."""
    while frame is not None and (kind := kinds[frame.f_code.co_filename]) != HARNESS:
        if kind == USER:
            yield frame
        frame = frame.f_back


def here(frame: FrameType | None = None) -> Place:
    own = next(in_test(frame or sys._getframe()), None)
    return own and line_of(own, os.getcwd() + os.sep)


def note(subject: object, what: str) -> None:
    lines = _lines.setdefault(subject, {})
    if (line := here()) is not None:
        lines[what] = line


def note_once(module: object) -> None:
    # FSDP registers its parameters anew around every forward.
    if module not in _lines:
        note(module, "made")


def of(subject: object) -> dict[str, Line]:
    return dict(_lines.get(subject, {}))
