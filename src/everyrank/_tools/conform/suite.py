"""The cases as tests, one for each operation and world size."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Sequence
from functools import cache

from everyrank._tools.conform import driver
from everyrank._tools.conform.cases import FAULTS, Case, Grade, Graded
from everyrank._tools.conform.catalogue import END, FAMILIES, START, catalogue
from everyrank._tools.conform.gaps import Gap, surprises
from everyrank._tools.conform.selectors import Index
from everyrank._tools.conform.target import SIZES, Target

_FAMILY = {operation: family for family, operations in FAMILIES.items() for operation in operations}


def build(
    sizes: Sequence[int], gaps: Sequence[Gap], target_for: Callable[[int], Target]
) -> type[unittest.TestCase]:
    """`target_for` is called only when a test runs, so that collecting asks nothing of the machine."""
    cases = catalogue(sizes)
    if gaps:
        # One list of gaps serves whichever of the usual sizes a machine runs.
        every = sorted({*sizes, *SIZES})
        index = Index([*cases, *catalogue(every), *(Case(END, size) for size in every)])
        for gap in gaps:
            index.check(gap.selector)

    @cache
    def run_family(family: str, size: int) -> list[Graded]:
        own = [case for case in cases if case.size == size and _FAMILY[case.operation] == family]
        return driver.run_cases(target_for(size), own)

    def test_for(operation: str, size: int) -> Callable[[unittest.TestCase], None]:
        def test(self: unittest.TestCase) -> None:
            __tracebackhide__ = True
            if problem := _judge(operation, run_family(_FAMILY[operation], size), gaps, target_for(size)):
                raise AssertionError(problem)

        return test

    tests = {
        f"test_{operation.replace('.', '_')}_ranks{size}": test_for(operation, size)
        for operation, size in dict.fromkeys((case.operation, case.size) for case in cases)
    }
    return type("Conformance", (unittest.TestCase,), tests)


def _judge(operation: str, family: Sequence[Graded], gaps: Sequence[Gap], target: Target) -> str:
    for result in family:
        if result.case.operation == START and result.grade is not Grade.SUPPORTED:
            return f"The ranks did not start: {result.detail}"
    own = [result for result in family if result.case.operation == operation]
    # Nobody can say which operation spoiled a world's end, so that counts against all that ran in it.
    at_end = [result for result in family if result.case.operation == END and result.grade in FAULTS]
    return "\n".join(surprises(own, gaps, target.script) + surprises(at_end, gaps, target.script))
