"""How ranks and near misses are worded in messages."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import groupby


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3``, ``ranks 0-6`` or ``ranks 0, 2, 4-7``."""
    ordered = sorted(set(ranks))
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0]))
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def counted(number: int, one: str, several: str = "") -> str:
    """``1 rank`` or ``1,024 ranks``."""
    return f"{number:,} {one if number == 1 else several or f'{one}s'}"


def unknown(kind: str, given: object, known: Iterable[str]) -> str:
    """The message for a name that is none of `known`, with the likeliest correction."""
    names = sorted(known)
    word = str(given).lower()
    # By its letters, "gpu" is nearest to the devices that people mean least.
    close = get_close_matches("cuda" if (kind, word) == ("device", "gpu") else word, names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {given!r}.{guess} Choose from: {', '.join(names)}."
