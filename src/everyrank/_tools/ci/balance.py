"""Splits tests into shards of equal time.

Each shard's process works the split out for itself, so it depends on nothing but the set of ids and their
durations: every tie is broken by id, and all arithmetic is on whole microseconds.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_UNKNOWN_SECONDS = 1.0
_LEAST_SECONDS = 0.001
"""No test is free: ten thousand that round to nothing must not land in one shard."""
_GOOD_ENOUGH = 1.01
_RESOLUTION = 4096
_EFFORT = 300_000
"""How many tests the improvement may look at. A count, since a clock would differ between shards."""

_Load = list[tuple[int, str]]


@dataclass(frozen=True)
class Shard:
    tests: tuple[str, ...]
    seconds: float


def weigh(tests: Iterable[str], durations: Mapping[str, float]) -> _Load:
    """Microseconds and id, longest first. A test that was never timed counts as the mean of the others."""
    ids = set(tests)
    known = {test: round(max(durations[test], _LEAST_SECONDS) * 1e6) for test in ids if test in durations}
    guess = sum(known.values()) // len(known) if known else round(_UNKNOWN_SECONDS * 1e6)
    return sorted(((known.get(test, guess), test) for test in ids), reverse=True)


def lower_bound(weighed: _Load, count: int) -> float:
    """No split into `count` shards has a shorter longest shard."""
    weights = [weight for weight, _ in weighed]
    bound = sum(weights) / count
    # Of the longest k * count + 1 tests, some shard gets k + 1.
    for k in range(min(32, (len(weights) - 1) // count + 1)):
        bound = max(bound, sum(weights[k * count - k : k * count + 1]))
    return bound


def split(tests: Iterable[str], durations: Mapping[str, float], count: int) -> list[Shard]:
    return _shards(_split(weigh(tests, durations), count))


def split_within(
    tests: Iterable[str], durations: Mapping[str, float], seconds: float, most: int
) -> list[Shard]:
    """As few shards as keep to the budget, or to the longest test where that alone is over it."""
    weighed = weigh(tests, durations)
    budget = max(seconds * 1e6, weighed[0][0])
    best = None
    low, high = min(most, max(1, int(-(-_total(weighed) // budget)))), most
    count = low
    while low < high:
        loads = _split(weighed, count)
        if max(map(_total, loads)) <= budget:
            best, high = loads, count
        else:
            low = count + 1
        # The answer is nearly always the first guess or the next, so bisect only once there is a ceiling.
        count = (low + high) // 2 if best else min(high - 1, low + low // 16)
    return _shards(best or _split(weighed, most))


def _total(load: _Load) -> int:
    return sum(weight for weight, _ in load)


def _shards(loads: list[_Load]) -> list[Shard]:
    return [Shard(tuple(sorted(test for _, test in load)), _total(load) / 1e6) for load in loads]


def _split(weighed: _Load, count: int) -> list[_Load]:
    loads: list[_Load] = [[] for _ in range(count)]
    lightest = [(0, at) for at in range(count)]
    for entry in weighed:
        total, at = lightest[0]
        loads[at].append(entry)
        heapq.heapreplace(lightest, (total + entry[0], at))
    _improve(loads, lower_bound(weighed, count) * _GOOD_ENOUGH)
    return loads


def _improve(loads: list[_Load], goal: float) -> None:
    """Longest-first can be a third too long with few tests a shard, so deal pairs of shards again."""
    totals = [_total(load) for load in loads]
    effort = _EFFORT
    while max(totals) > goal:
        order = sorted(range(len(loads)), key=totals.__getitem__)
        # When the longest shard is stuck, evening out the others makes the room that it needs.
        pairs = ((long, short) for at, long in reversed(list(enumerate(order))) for short in order[:at])
        for long, short in pairs:
            effort -= len(loads[long]) + len(loads[short])
            if effort < 0:
                return
            first, second = _halve(loads[long] + loads[short])
            if max(_total(first), _total(second)) < totals[long]:
                loads[long], loads[short] = first, second
                totals[long], totals[short] = _total(first), _total(second)
                break
        else:
            return


def _halve(load: _Load) -> tuple[_Load, _Load]:
    """The most even two parts, by subset sum: bit s of `reachable[i]` says that the first i tests make s."""
    unit = max(1, _total(load) // max(_RESOLUTION, min(16 * len(load), 16 * _RESOLUTION)))
    sizes = [max(1, round(weight / unit)) for weight, _ in load]
    below_half = (2 << (sum(sizes) // 2)) - 1
    reachable = [1]
    for size in sizes:
        reachable.append((reachable[-1] | reachable[-1] << size) & below_half)
    rest = reachable[-1].bit_length() - 1
    first: _Load = []
    second: _Load = []
    for at in reversed(range(len(load))):
        if reachable[at] >> rest & 1:
            first.append(load[at])
        else:
            second.append(load[at])
            rest -= sizes[at]
    return first, second
