"""Naming sets of cases by their words: ``all_reduce|reduce int* avg``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import combinations

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._tools.conform.cases import Case, Grade, Graded

# A selector as its alternatives for each of a case's slots, and the results that it stands for.
_Named = dict[tuple[tuple[str, ...], ...], list[Graded]]


class Index:
    """Finds the cases that have every word of a selector."""

    def __init__(self, cases: Iterable[Case]) -> None:
        self._with: dict[str, set[Case]] = defaultdict(set)
        for case in cases:
            for word in filter(None, case.slots):
                self._with[word].add(case)

    def select(self, selector: str) -> set[Case]:
        found = [
            set[Case]().union(
                *(self._with[word] for choice in term.split("|") for word in self._words(choice))
            )
            for term in selector.split()
        ]
        return set.intersection(*found) if found else set()

    def check(self, selector: str) -> None:
        """A selector that names nothing is a mistake, and would quietly test or excuse nothing."""
        for choice in selector.replace("|", " ").split():
            if not self._words(choice):
                message = unknown("word", choice, self._with).partition(" Choose from")[0]
                raise UsageError(f"In {selector!r}: {message} `everyrank conform --list` prints every case.")
        if not self.select(selector):
            raise UsageError(
                f"No case has all the words of {selector!r}. Write alternatives as a|b. "
                "`everyrank conform --list` prints every case."
            )

    def _words(self, pattern: str) -> list[str]:
        if pattern in self._with:
            return [pattern]
        return [word for word in self._with if fnmatchcase(word, pattern)]


@dataclass(frozen=True)
class Selection:
    """Cases with one grade that one selector names."""

    grade: Grade
    selector: str
    results: tuple[Graded, ...]


def selections(results: Sequence[Graded], grades: Collection[Grade]) -> list[Selection]:
    """A few selectors that between them name every case with one of `grades`, and none that is supported."""
    found = []
    for grade in grades:
        named: _Named = {}
        for operation in dict.fromkeys(result.case.operation for result in results if result.grade is grade):
            named |= _cover([result for result in results if result.case.operation == operation], grade)
        # Operations are joined last, so that a selector stays about one operation where it can.
        for slot in reversed(range(len(results[0].case.slots) if results else 0)):
            named = _join(named, slot)
        found += [
            Selection(grade, " ".join("|".join(words) for words in slots if words), tuple(members))
            for slots, members in named.items()
        ]
    return found


def _cover(results: list[Graded], grade: Grade) -> _Named:
    """For the results of one operation: each case gets the widest selector that stays true."""
    fine = [result.case.slots for result in results if result.grade is Grade.SUPPORTED]
    left = [result for result in results if result.grade is grade]
    named: _Named = {}
    while left:
        slots = left[0].case.slots

        def fits(other: tuple[str, ...], kept: tuple[int, ...], slots: tuple[str, ...] = slots) -> bool:
            return all(other[slot] == slots[slot] for slot in kept)

        filled = [slot for slot in range(1, len(slots)) if slots[slot]]
        choices = (kept for count in range(len(filled) + 1) for kept in combinations(filled, count))
        true = (kept for kept in choices if not any(fits(other, kept) for other in fine))
        best = max(true, key=lambda kept: sum(fits(result.case.slots, kept) for result in left))
        key = tuple((word,) if slot == 0 or slot in best else () for slot, word in enumerate(slots))
        named[key] = [result for result in left if fits(result.case.slots, best)]
        left = [result for result in left if not fits(result.case.slots, best)]
    return named


def _join(named: _Named, slot: int) -> _Named:
    """Makes one selector of those that differ only in their word for `slot`."""
    alike = defaultdict(list)
    for key in named:
        alike[key[:slot], bool(key[slot]), key[slot + 1 :]].append(key)
    return {
        (*before, tuple(dict.fromkeys(word for key in keys for word in key[slot])), *after): [
            result for key in keys for result in named[key]
        ]
        for (before, _, after), keys in alike.items()
    }
