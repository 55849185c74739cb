"""Files that several ranks use with no call between them to give an order."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, combinations, product

from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._rules.advice.observations import CallSpan, FileAccess, LockFile, Observations, Place, of_kind
from everyrank._rules.advice.text import advice, called_from

_Position = tuple[int, int]
"""A rank, and a place among its accesses."""
_Spans = Sequence[Sequence[tuple[Hashable, CallSpan]]]
"""By rank."""

_VERBS = {"read": "reads", "write": "writes", "append": "appends"}


def racing(observations: Observations, silenced: Callable[[str, str], bool]) -> Iterator[Finding]:
    accesses = [[one for one in some if isinstance(one, FileAccess)] for some in observations]
    by_path: dict[str, list[_Position]] = {}
    for rank, some in enumerate(accesses):
        for at, access in enumerate(some):
            by_path.setdefault(access.path, []).append((rank, at))
    sent = [[entry for access in some for entry in access.sent.items()] for some in accesses]
    received = [[entry for access in some for entry in access.received.items()] for some in accesses]
    informed = cache(partial(_informed, sent, received))
    for _, lock in of_kind(observations, LockFile):
        by_path.pop(lock.path, None)
    for path, positions in by_path.items():
        found = {position: accesses[position[0]][position[1]] for position in positions}
        if len({rank for rank, _ in positions}) > 1 and any(one.mode != "read" for one in found.values()):
            for finding in (_race(found, informed), _other_node(found)):
                if finding and not silenced(finding.code, path):
                    yield finding
    yield from _named_by_clock(observations, silenced)


def _informed(sent: _Spans, received: _Spans, rank: int, calls: int) -> dict[int, int]:
    """For each rank, after how many of its calls it can know what `rank` did after `calls` of its own.

    Spans leave open how the calls of different groups interleaved. They are taken in the order that passes
    the news on soonest, so a race may be missed, and none is made up.
    """
    informed = {rank: calls}
    first_calls: dict[Hashable, int] = {}
    """For each group, the first call through which its members can know what `rank` did."""
    pending = [rank]
    while pending:
        rank = pending.pop()
        for key, span in sent[rank]:
            if (since := span.last_at - informed[rank]) > 0:
                number = max(span.first, span.last - since + 1)
                first_calls[key] = min(number, first_calls.get(key, number))
        for other, some in enumerate(received):
            for key, span in some:
                if (number := first_calls.get(key, span.last + 1)) <= span.last:
                    at = span.last_at if number == span.last else span.first_at + max(0, number - span.first)
                    if at < informed.get(other, at + 1):
                        informed[other] = at
                        if other not in pending:
                            pending.append(other)
    return informed


def _race(
    found: dict[_Position, FileAccess], informed: Callable[[int, int], dict[int, int]]
) -> Finding | None:
    def ordered(one: _Position, other: _Position) -> bool:
        return informed(one[0], found[one].calls).get(other[0], math.inf) <= found[other].calls

    reads, writes, appends = (
        [entry for entry in found.items() if entry[1].mode == mode and not entry[1].guarded]
        for mode in _VERBS
    )
    # Appends do not overwrite each other, and another node has another disk.
    pairs = chain(combinations(writes, 2), product(writes, appends), product(writes + appends, reads))
    for (here, one), (there, other) in pairs:
        if here[0] == there[0] or one.node != other.node:
            continue
        if not ordered(here, there) and not ordered(there, here):
            both_write = other.mode != "read"
            name = os.path.basename(one.path)
            return advice(
                "file-race",
                (here[0], there[0]),
                f"Ranks {here[0]} and {there[0]} both write {name}, with nothing to order them."
                if both_write
                else f"Rank {there[0]} reads {name}, which rank {here[0]} writes, with no call between.",
                (*_lines(here[0], one), *_lines(there[0], other)),
                f"The file is {one.path}.",
                "Write it on one rank, or give each rank a file."
                if both_write
                else "Close the file, and put a barrier between the write and the read.",
                name=name,
            )
    return None


def _lines(rank: int, access: FileAccess) -> list[tuple[str, Place]]:
    return called_from(f"rank {rank} {_VERBS[access.mode]}", access.lines)


def _other_node(found: dict[_Position, FileAccess]) -> Finding | None:
    writers = {access.node: (rank, access) for (rank, _), access in found.items() if access.mode != "read"}
    readers = {
        rank: one for (rank, _), one in found.items() if one.mode == "read" and one.node not in writers
    }
    if not readers:
        return None
    writer, written = writers[min(writers)]
    name = os.path.basename(written.path)
    return advice(
        "file-on-other-node",
        (*readers, writer),
        f"{name} is written on node {written.node} alone, by rank {writer}, and read on another by "
        f"{name_ranks(readers)}.",
        (*_lines(writer, written), *_lines(min(readers), readers[min(readers)])),
        "That works only on a shared file system. Write it once on each node, or broadcast its contents.",
        name=name,
    )


def _named_by_clock(observations: Observations, silenced: Callable[[str, str], bool]) -> Iterator[Finding]:
    folders: dict[Hashable, dict[int, FileAccess]] = {}
    for rank, access in of_kind(observations, FileAccess):
        folder = os.path.dirname(access.path)
        if access.mode != "read" and not silenced("folder-by-clock", access.path):
            folders.setdefault((access.lines[:1], re.sub(r"\d+", "0", folder)), {}).setdefault(rank, access)
    for by_rank in folders.values():
        (rank, one), *others = by_rank.items()
        for other_rank, other in others:
            parts = zip(one.path.split(os.sep)[:-1], other.path.split(os.sep)[:-1], strict=True)
            for mine, theirs in parts:
                if _stamp(mine, one.time) not in ("", _stamp(theirs, other.time)):
                    yield advice(
                        "folder-by-clock",
                        by_rank,
                        f"Each rank names its folder by its own clock: rank {rank} writes to {mine}, "
                        f"and rank {other_rank} to {theirs}.",
                        called_from("the write", one.lines),
                        "Choose the name on one rank, and broadcast it.",
                    )
                    return


def _stamp(name: str, now: float) -> str:
    """The digits with which a folder's name tells today's date and a time, if it does."""
    digits = re.sub(r"\D", "", re.sub(r"(?i)rank[_-]?\d+", "", name))
    for today in (time.strftime("%Y%m%d", time.localtime(now)), time.strftime("%Y%m%d", time.gmtime(now))):
        if found := re.search(rf"{today}\d{{4,}}", digits):
            return found[0]
    found = re.search(rf"{int(now) // 100_000}\d{{5,}}", digits)
    return found[0] if found else ""
