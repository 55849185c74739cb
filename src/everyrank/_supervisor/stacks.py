"""Reads faulthandler's dumps."""

from __future__ import annotations

import linecache
import re

from everyrank._model.text import is_harness_file

_THREAD = re.compile(r"^(Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_MOST_FRAMES = 12
_MOST_THREADS = 4


def tidy(dump: str) -> str:
    """The main thread, then the others that run user's code, outermost frame first as in a traceback."""
    # faulthandler lists the newest thread first.
    threads = [_FRAME.findall(block)[::-1] for block in _THREAD.split(dump)[2::2]][::-1]
    parts = []
    for at, frames in enumerate(threads):
        shown = [frame for frame in frames if not is_harness_file(frame[0])]
        if shown and (
            at == 0 or any("-packages" not in path and "/lib/" not in path for path, _, _ in shown)
        ):
            title = "Stack (most recent call last):" if at == 0 else "Another thread:"
            parts.append("\n".join((title, *_lines(shown))))
    return "\n".join(parts[:_MOST_THREADS])


def _lines(frames: list[tuple[str, str, str]]) -> list[str]:
    lines = []
    for path, number, function in frames:
        source = linecache.getline(path, int(number)).strip()
        lines.append(f'  File "{path}", line {number}, in {function}' + (f"\n    {source}" if source else ""))
    if len(lines) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        lines[half:-half] = [f"  [... {len(lines) - _MOST_FRAMES} frames ...]"]
    return lines


def waits_for_peers(dump: str) -> bool:
    """Whether the main thread is inside torch.distributed."""
    return "/torch/distributed/" in _THREAD.split(dump)[-1].replace("\\", "/")
