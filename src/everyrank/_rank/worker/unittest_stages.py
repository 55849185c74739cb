"""Lets a rank see the stages inside `unittest.TestCase.run`, which keeps its exceptions to itself."""

from __future__ import annotations

import inspect
import unittest
from collections.abc import Callable
from typing import Any

from everyrank._core.model.outcomes import Stage
from everyrank._rank.worker.exceptions import Stopped
from everyrank._rank.worker.job import must_run
from everyrank._rank.worker.link import Link


def follow(case: Any, link: Link) -> None:
    """Reports each failure as it happens: `tearDown` may hold a collective that never returns."""
    set_up, call, tear_down = case._callSetUp, case._callTestMethod, case._callTearDown
    awaits = isinstance(case, unittest.IsolatedAsyncioTestCase)

    def step(part: Callable[[], object]) -> None:
        __tracebackhide__ = True
        try:
            with link.interruptible():
                part()
        except unittest.case._ShouldStop:  # type: ignore[attr-defined]
            raise
        except BaseException as error:
            link.report(error)
            link.enter(Stage.TEARDOWN)
            raise

    def call_test(method: Callable[[], object]) -> None:
        __tracebackhide__ = True
        # An expected failure is judged once, on the merged verdict.
        case._outcome.expecting_failure = False
        if not link.enter(Stage.CALL):
            link.enter(Stage.TEARDOWN)
            raise Stopped
        step(lambda: call(method if awaits and inspect.iscoroutinefunction(method) else must_run(method)))
        link.enter(Stage.TEARDOWN)

    case._addUnexpectedSuccess = lambda result: result.addSuccess(case)
    case._callSetUp = lambda: step(set_up)
    case._callTestMethod = call_test
    case._callTearDown = lambda: step(tear_down)


def expects_failure(case: unittest.TestCase, method: str) -> bool:
    flag = "__unittest_expecting_failure__"
    return bool(getattr(case, flag, False) or getattr(getattr(case, method), flag, False))
