"""Runs a `DistributedTestCase` for unittest's own runner: in each of its worlds, with one result."""

from __future__ import annotations

import os
import platform
import sys
import unittest
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from everyrank._core.model import options
from everyrank._core.model.errors import UsageError, WorldSkipped
from everyrank._core.model.outcomes import Status
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api import run_context
from everyrank._front.api.conditions import evaluate
from everyrank._front.api.run import error_of, is_expected, required, run_job
from everyrank._front.api.specs import spec_of, variants
from everyrank._launch.engines.runner import function_job
from everyrank._rank.worker import exceptions, unittest_stages
from everyrank._rank.worker.link import Link
from everyrank._rank.worker.world import World
from everyrank._rules.report.verdict import render, skip_reason

if TYPE_CHECKING:
    from everyrank._rank.worker.snapshot import Snapshot

__unittest = True

# The methods of a TestResult, the worst first.
_RESULT_METHODS = (
    "addError",
    "addFailure",
    "addUnexpectedSuccess",
    "addExpectedFailure",
    "addSuccess",
    "addSkip",
)


def run(
    case: unittest.TestCase, attributes: Callable[[], dict[str, Any]], result: unittest.TestResult
) -> None:
    """`attributes` gives the choices that the class makes. pytest's marks count too, as under pytest."""
    try:
        kind = type(case)
        own = _marks_of(getattr(kind, case._testMethodName))
        of_class, of_module = _marks_of(*reversed(kind.__mro__)), _marks_of(sys.modules.get(kind.__module__))
        if (skip := _holding(case, [*own, *of_class, *of_module], "skipif", "skip")) is not None:
            result.addSkip(case, skip["reason"])
            return
        choices = _choices(of_module) | attributes() | _choices([*of_class, *reversed(own)])
        defaults = run_context.current().defaults
        specs = [spec_of(variant, choices, defaults) for variant in variants(choices, defaults)]
        results = [_run_in(case, spec, own, of_class + of_module) for spec in specs]
    except Exception:
        results = [("addError", sys.exc_info())]
    method, *arguments = min(results, key=lambda one: _RESULT_METHODS.index(one[0]))
    getattr(result, method)(case, *arguments)


def _marks_of(*owners: object) -> list[Any]:
    """In the order in which pytest lists them."""
    found = (getattr(owner, "__dict__", {}).get("pytestmark", []) for owner in owners)
    marks = [mark for some in found for mark in (some if isinstance(some, list | tuple) else [some])]
    return [getattr(mark, "mark", mark) for mark in marks]


def _choices(marks: Sequence[Any]) -> dict[str, Any]:
    """The last mark wins."""
    layers = (options.checked(mark.args, mark.kwargs) for mark in marks if mark.name == "ranks")
    return {name: value for layer in layers for name, value in layer.items()}


def _holding(case: unittest.TestCase, marks: Sequence[Any], *names: str) -> dict[str, Any] | None:
    """The keywords of the first of pytest's own `skipif`, `skip` or `xfail` marks whose condition holds."""
    scope = {"os": os, "sys": sys, "platform": platform, **vars(sys.modules[type(case).__module__])}
    for mark in (mark for name in names for mark in marks if mark.name == name):
        if mark.name == "skip":
            return {"reason": mark.args[0] if mark.args else "unconditional skip", **mark.kwargs}
        conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
        if not conditions or any(eval(one, scope) if isinstance(one, str) else one for one in conditions):
            return {"reason": "", **mark.kwargs}
    return None


def _run_in(case: unittest.TestCase, spec: WorldSpec, own: list[Any], wider: list[Any]) -> tuple[Any, ...]:
    """One of `_RESULT_METHODS`, and its arguments. `own` are the method's marks."""
    conditions = evaluate(own + wider, spec)
    decorated = {"strict": True} if unittest_stages.expects_failure(case, case._testMethodName) else None
    xfail = _holding(case, own, "xfail") or conditions.xfail or decorated or _holding(case, wider, "xfail")
    if conditions.skip is None and xfail is not None and not xfail.get("run", True):
        failure = case.failureException
        return "addExpectedFailure", (failure, failure(f"[NOTRUN] {xfail['reason']}"), None)
    if conditions.skip is None and conditions.lacks is not None and spec.require:
        raise UsageError(required(conditions.lacks))
    if (reason := conditions.skip or conditions.lacks) is not None:
        return "addSkip", reason
    try:
        verdict = run_job(_CaseJob(function_job(type(case), [case._testMethodName], None)), spec, case.id())
    except WorldSkipped as skipped:
        return "addSkip", str(skipped)
    if verdict.status is Status.SKIPPED:
        return "addSkip", skip_reason(verdict)
    if verdict.status is Status.PASSED:
        return ("addUnexpectedSuccess" if xfail and xfail.get("strict") else "addSuccess",)
    asserted = all(isinstance(cause.exception, case.failureException) for cause in verdict.causes)
    kind = case.failureException if asserted else type(error_of(verdict))
    info = kind, kind(render(verdict, f"python -m unittest {case.id()}")), None
    if xfail is not None and is_expected(verdict, xfail.get("raises")):
        return "addExpectedFailure", info
    return "addFailure" if asserted else "addError", info


@dataclass
class _CaseJob:
    class_job: Any
    """A function job whose function is the class, since such a job knows how to import it."""

    def load(self) -> None:
        self.class_job.load()
        kind, (name,), _ = self.class_job.loaded
        self._case: unittest.TestCase = kind(name)

    def run(self, joined: World, link: Link, snapshot: Snapshot | None) -> None:
        unittest_stages.follow(self._case, link)
        # A suite calls setUpModule and setUpClass, and their teardowns.
        with link.reporting(), ExitStack() as class_set_up:
            class_set_up.enter_context(link.interruptible())
            unittest.TestSuite([self._case]).run(_ForwardingResult(link, on_start=class_set_up.close))

    def retire(self, link: Link) -> None:
        pass


class _ForwardingResult(unittest.TestResult):
    """Passes on what `follow` does not see: class fixtures, clean-ups, subtests."""

    def __init__(self, link: Link, on_start: Callable[[], None]) -> None:
        super().__init__()
        self._link = link
        self._on_start = on_start

    def startTest(self, test: unittest.TestCase) -> None:
        self._on_start()
        super().startTest(test)

    def addError(self, test: object, err: Any) -> None:
        self._link.report(err[1])

    addFailure = addError

    def addSkip(self, test: object, reason: str) -> None:
        if self._link.healthy and not isinstance(test, unittest.case._SubTest):  # type: ignore[attr-defined]
            self._link.report(unittest.SkipTest(reason))

    def addSubTest(self, test: object, subtest: Any, err: Any) -> None:
        if err is not None:
            self._link.report(err[1], f"In subtest {subtest._subDescription()}:\n{exceptions.render(err[1])}")
