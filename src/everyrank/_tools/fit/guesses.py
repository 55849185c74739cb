"""Lists the lines that read a value which was not computed, and ends a loop on one."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import NoReturn

from everyrank._core.system import frames
from everyrank._tools.fit.records import MIRRORED, Guess, Record
from everyrank._virtual_gpu.hollow import Values

MOST_READS = 4096
"""At one line of one module, in one step."""
_SHAPES = ("nonzero", "index", "masked_select", "bincount", "repeat_interleave", "unique", "_unique")


class Guesses:
    def __init__(
        self, record: Record, place: Callable[[], object], give_up: Callable[[str], NoReturn]
    ) -> None:
        self._record, self._place, self._give_up = record, place, give_up
        self._reads: Counter[object] = Counter()

    def read(self, operator: str, values: int, answer: str) -> None:
        line = _line()
        if not line:
            return
        if values == Values.MIRRORED:
            why = MIRRORED
        elif values == Values.SPREAD:
            why = "indices, taken as evenly spread"
        elif operator.startswith(_SHAPES):
            why = "a shape, for which a mask that was not computed keeps every element"
        elif answer in ("True", "False"):
            why = f"a condition, taken as {answer}"
        else:
            why = "a number, worked out from 1.0 for a float, 0.001 for a norm and 0 for an integer"
        self._record.guesses[Guess(line, why)] += 1
        self._reads[key := (line, self._place())] += 1
        if self._reads[key] > MOST_READS:
            self._give_up(
                f"{line} seems to loop on a value that was not computed, and has read {MOST_READS:,} of them "
                "in one step. Give that loop a bound."
            )


def _line() -> str:
    """The user's line, and the library's that read the value for it."""
    frame, inside = sys._getframe().f_back, ""
    while frame is not None and (kind := frames.kinds[frame.f_code.co_filename]) != frames.USER:
        if not inside and kind in (frames.LIBRARY, frames.TORCH):
            inside = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        frame = frame.f_back
    line = frames.user_line()
    return f"{line} (in {inside})" if line and inside else line or inside
