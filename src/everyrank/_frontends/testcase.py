"""`everyrank.DistributedTestCase`, for unittest's own runner. Under pytest the plugin runs it like a marked class."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from everyrank._frontends import ambient, options
from everyrank._model.errors import UsageError, WorldSkipped
from everyrank._model.outcomes import Status
from everyrank._rank import link, world
from everyrank._rank.world import World

if TYPE_CHECKING:
    from everyrank._model.spec import WorldSpec
    from everyrank._rank.restore import Baseline

__unittest = True


class DistributedTestCase(unittest.TestCase):
    """Each test, with its `setUp`, `tearDown` and `setUpClass`, runs on every rank.

    The three attributes take a value or a list. In a rank each holds the value of the world that is running.
    """

    world_size: Any = 2
    backend: Any = None
    device: Any = None

    @property
    def world(self) -> World:
        return world.current_world()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("setUpClass", "tearDownClass"):
            setattr(cls, name, _only_in_ranks(cls, name))

    def _everyrank_choices(self) -> dict[str, Any]:
        """Only what a subclass says, so that a module's marker and the flags can say the rest."""
        ours = DistributedTestCase
        named = {
            name: getattr(self, name)
            for name in ("world_size", "backend", "device")
            if any(name in vars(base) for base in type(self).__mro__ if base is not ours)
        }
        sizes = named.pop("world_size", ())
        try:
            return options.checked(sizes if isinstance(sizes, list | tuple) else [sizes], named)
        except UsageError as error:
            raise UsageError(f"{type(self).__name__}: {error}") from None

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        if world.joined is not None:
            here = world.joined
            vars(self).update(world_size=here.size, backend=here.backend, device=here.device)
            return super().run(result)
        if getattr(type(self), "__unittest_skip__", False) or getattr(
            self._method, "__unittest_skip__", False
        ):
            return super().run(result)
        result = self.defaultTestResult() if result is None else result
        result.startTest(self)
        try:
            _Attempt(self, result).run()
        finally:
            result.stopTest(self)
        return result

    def debug(self) -> None:
        raise UsageError(
            "debug() would run the test in this process alone. Use breakpoint(), or pytest --pdb."
        )

    @property
    def _method(self) -> Any:
        return getattr(self, self._testMethodName)


def _only_in_ranks(owner: type, name: str) -> Any:
    """unittest's runner calls these in its own process, where there is no world."""
    own = vars(owner).get(name)

    def call(cls: Any) -> None:
        if world.joined is not None:
            (getattr(super(owner, cls), name) if own is None else own.__get__(None, cls))()

    return classmethod(call)


@dataclass(frozen=True)
class _Attempt:
    """Runs a case in each of its worlds, and tells unittest one result."""

    case: DistributedTestCase
    result: unittest.TestResult

    def run(self) -> None:
        try:
            marks = self._marks()
            choices = self.case._everyrank_choices()
            for mark in reversed(marks):
                if mark.name == "ranks":
                    own = options.checked(mark.args, mark.kwargs)
                    choices = {**own, **choices} if mark in self._module_marks() else {**choices, **own}
            defaults = ambient.current().defaults
            specs = [
                options.spec_of(variant, choices, defaults) for variant in options.variants(choices, defaults)
            ]
            endings = [self._run_in(spec, marks) for spec in specs]
        except Exception:
            self.result.addError(self.case, sys.exc_info())
            return
        _, tell = min(endings, key=lambda ending: ending[0])
        tell()

    def _marks(self) -> list[Any]:
        """pytest's, closest first, so that both runners give the same verdict."""
        owners = [self.case._method, *type(self.case).__mro__]
        return [*(mark for owner in owners for mark in _marks_of(owner)), *self._module_marks()]

    def _module_marks(self) -> list[Any]:
        return _marks_of(sys.modules.get(type(self.case).__module__))

    def _run_in(self, spec: WorldSpec, marks: Sequence[Any]) -> tuple[int, Callable[[], None]]:
        """How to tell the result, after a number that is lower for the worse news."""
        from everyrank._frontends.conditions import evaluate
        from everyrank._frontends.expectation import is_expected
        from everyrank._frontends.run import error_of, required, run_job
        from everyrank._rank.cases import expects_failure
        from everyrank._report.verdict import render, skip_reason
        from everyrank._supervisor.jobs import function_job

        case, result = self.case, self.result
        conditions = evaluate(marks, spec)
        if conditions.skip is None and conditions.lacks is not None and spec.require:
            raise UsageError(required(conditions.lacks))
        if (reason := conditions.skip or conditions.lacks) is not None:
            return 4, lambda: result.addSkip(case, reason)
        xfail = {"strict": True} if expects_failure(case, case._testMethodName) else conditions.xfail
        try:
            job = _CaseJob(function_job(type(case), [case._testMethodName], None))
            verdict = run_job(job, spec, case.id())
        except WorldSkipped as skipped:
            return 4, lambda reason=str(skipped): result.addSkip(case, reason)
        if verdict.status is Status.SKIPPED:
            return 4, lambda: result.addSkip(case, skip_reason(verdict))
        if verdict.status is Status.PASSED:
            surprise = xfail is not None and xfail.get("strict", False)
            return (
                (1, lambda: result.addUnexpectedSuccess(case))
                if surprise
                else (3, lambda: result.addSuccess(case))
            )
        report = render(verdict, f"python -m unittest {case.id()}")
        asserted = all(isinstance(cause.exception, case.failureException) for cause in verdict.causes)
        error = case.failureException(report) if asserted else type(error_of(verdict))(report)
        info: Any = type(error), error, None
        if xfail is not None and is_expected(verdict, xfail.get("raises")):
            return 2, lambda: result.addExpectedFailure(case, info)
        return 0, lambda: (result.addFailure if asserted else result.addError)(case, info)


def _marks_of(owner: object) -> list[Any]:
    marks = vars(getattr(owner, "__func__", owner)).get("pytestmark", []) if owner is not None else []
    return [getattr(mark, "mark", mark) for mark in (marks if isinstance(marks, list | tuple) else [marks])]


@dataclass
class _CaseJob:
    maker: Any
    """A function job, for the way in which it finds the class."""

    def load(self) -> None:
        self.maker.load()
        kind, (name,), _ = self.maker.loaded
        self._case: unittest.TestCase = kind(name)

    def run(self, joined: World, line: link.Link, baseline: Baseline | None) -> None:
        from everyrank._rank.cases import follow

        follow(self._case, line)
        # A suite calls setUpModule and setUpClass, and their teardowns.
        with line.reporting():
            unittest.TestSuite([self._case]).run(_Reporter(line))

    def retire(self, line: link.Link) -> None:
        pass


class _Reporter(unittest.TestResult):
    """Passes on what `follow` does not see: class fixtures, clean-ups, subtests."""

    def __init__(self, line: link.Link) -> None:
        super().__init__()
        self._link = line

    def addError(self, test: object, err: Any) -> None:
        self._link.report(err[1])

    addFailure = addError

    def addSkip(self, test: object, reason: str) -> None:
        if self._link.sound and not isinstance(test, unittest.case._SubTest):  # type: ignore[attr-defined]
            self._link.report(unittest.SkipTest(reason))

    def addSubTest(self, test: object, subtest: Any, err: Any) -> None:
        if err is not None:
            from everyrank._rank.exceptions import render

            self._link.report(err[1], f"In subtest {subtest._subDescription()}:\n{render(err[1])}")
