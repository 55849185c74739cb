"""The pytest process's side of a ranked test.

The item keeps pytest's protocol, so skip marks, reruns and reporters work as usual. Its set-up runs the
whole job, and its set-up and call then give pytest the verdict.
"""

from __future__ import annotations

import pickle
import secrets
import sys
from collections.abc import Generator, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.engines import traits_of
from everyrank._core.model.errors import UsageError, WorldError, own_faults
from everyrank._core.model.observed import Observed
from everyrank._core.model.spec import WorldSpec, derive_seed
from everyrank._front.api import conditions
from everyrank._front.api.run import required
from everyrank._front.pytest_plugin import once_fixtures, parameters, report_properties, settings
from everyrank._front.pytest_plugin.fresh_session import Recipe
from everyrank._front.pytest_plugin.item_job import ItemJob
from everyrank._front.pytest_plugin.items import RANKED, spec_of
from everyrank._front.pytest_plugin.result import Result
from everyrank._launch.engines.pool import pool_key
from everyrank._launch.engines.runner import Runner
from everyrank._launch.supervisor.listener import Listener
from everyrank._rank import platform
from everyrank._rank.worker import unittest_stages

_NEEDED_FOR_CALL = ("_pytest.runner", "_pytest.skipping", "_pytest.capture")
_RESULT = pytest.StashKey[Result]()
_PLAN = pytest.StashKey["tuple[WorldSpec, str | None] | UsageError"]()


class Dispatcher:
    runner: Runner

    def __init__(self, session: pytest.Session, recipe: Recipe) -> None:
        self._session = session
        self._config = session.config
        self._recipe = pickle.dumps(recipe)
        self._told: set[str] = set()
        self._summary_lines: list[str] = []
        """Lines for the summary. They travel on a report, which pytest-xdist passes on."""
        self._observed: list[Observed] = []
        self._item: pytest.Item | None = None

    def listener(self) -> Listener:
        """For a job of the test that is running, be it marked or a caller of `run()`."""
        item = self._item
        expects_failure = item is not None and item.get_closest_marker("xfail") is not None
        return Listener(
            tell=self.tell,
            uncaptured=self._uncaptured,
            post_mortem=self._config.getoption("usepdb", False) and not expects_failure,
            on_unchecked=None if item is None else partial(report_properties.note_unchecked, item),
            on_hardware=None if item is None else partial(report_properties.note_hardware, item),
            on_advice=None if item is None else partial(report_properties.note_advice, item),
            on_observed=self._observed.append,
        )

    def tell(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            self._summary_lines.append(line)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._item = item
        if RANKED not in item.stash:
            self.runner.release_devices()
            return (yield)
        assert isinstance(item, pytest.Function)
        item.setup = partial(self._set_up, item)  # type: ignore[method-assign]
        item.runtest = lambda: item.stash[_RESULT].call()  # type: ignore[method-assign]
        item.teardown = lambda: None  # type: ignore[method-assign]
        try:
            spec = spec_of(item)
            item.stash[_PLAN] = spec, _apply_conditions(item, spec)
        except UsageError as error:
            item.stash[_PLAN] = error
        if pytest_private.is_unittest(item) and unittest_stages.expects_failure(
            pytest_private.test_case(item), item.originalname
        ):
            item.add_marker(pytest.mark.xfail(reason="", strict=True))
        # Other plugins wrap the body in this hook, and hypothesis sets fixtures up there. The ranks do that.
        hook = self._config.hook
        undo = [
            pytest_private.keep_implementations(
                hook.pytest_runtest_call, lambda module: module in _NEEDED_FOR_CALL
            )
        ]
        if not once_fixtures.used_by(item):
            # Nothing here logs, and it takes a millisecond to listen to all of torch's loggers.
            for phase in (hook.pytest_runtest_setup, hook.pytest_runtest_teardown):
                undo.append(
                    pytest_private.keep_implementations(phase, lambda module: module != "_pytest.logging")
                )
        try:
            return (yield)
        finally:
            for restore in undo:
                restore()
            if _RESULT in item.stash:
                del item.stash[_RESULT]
            del item.setup, item.runtest, item.teardown, item.stash[_PLAN]

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Leaves pytest-timeout's limit to the supervisor, which can say where each rank is."""
        return RANKED in item.stash or None

    def _set_up(self, item: pytest.Function) -> None:
        __tracebackhide__ = True
        result = item.stash[_RESULT] = Result(item)
        plan = item.stash[_PLAN]
        try:
            if isinstance(plan, UsageError):
                raise plan
            spec, lack = plan
            with own_faults():
                lack = platform.missing(spec) or lack
            if lack is not None:
                if spec.require:
                    raise UsageError(required(lack))
                result.lacking = True
                raise pytest_private.skip(lack)
            for turn, schedule in enumerate(self._schedules(spec)):
                if turn:
                    # A file left in `tmp_path` by the schedule before would hide a race.
                    pytest_private.renew_fixtures(item)
                    result = item.stash[_RESULT] = Result(item, earlier=result)
                values = once_fixtures.set_up(item)
                result.schedule = schedule
                if self._config.getoption("setuponly", False):
                    break
                with own_faults():
                    self._run(item, replace(spec, schedule=schedule), values, result)
                if not result.passed:
                    break
        except UsageError as error:
            result.misuse = str(error)
            raise
        result.set_up()

    def _schedules(self, spec: WorldSpec) -> Sequence[int | None]:
        count = settings.of(self._config).explore
        return range(1, count + 1) if count and spec.schedule is None else [spec.schedule]

    def _run(self, item: pytest.Function, spec: WorldSpec, values: dict[str, bytes], result: Result) -> None:
        following = self._following.get(item) if traits_of(spec.engine).keeps_ranks else None
        basetemp = pytest_private.share_basetemp(self._config)
        job = ItemJob(
            nodeid=item.nodeid,
            path=str(item.path),
            supervisor=self.runner.pid,
            recipe=self._recipe,
            parameters=parameters.send(item),
            values=values,
            basetemp=basetemp,
            spare_folder=basetemp and basetemp / f"ranks-{secrets.token_hex(6)}",
            seed=derive_seed(spec.seed, item.nodeid),
            following=following,
        )
        echo = None
        if self._config.getoption("capture") in ("no", "tee-sys") or self._live_logging:
            echo = partial(self._echo, "stdout"), partial(self._echo, "stderr")
        listener = replace(self.listener(), echo=echo, on_relayed=result.hear)

        def renew() -> ItemJob:
            pytest_private.renew_fixtures(item)
            result.forget_reports()
            spare = job.spare_folder and job.spare_folder.with_suffix(".again")
            return replace(job, values=once_fixtures.set_up(item), spare_folder=spare)

        last = following is None
        result.take(self.runner.run(job, spec, item.nodeid, listener, job.path, last=last, renew=renew))

    @cached_property
    def _following(self) -> dict[pytest.Item, str]:
        """For each pooled test, the next one that its pool can run."""
        following = {}
        latest: dict[Hashable, pytest.Item] = {}
        for item in self._session.items:
            try:
                spec = spec_of(item) if isinstance(item, pytest.Function) and RANKED in item.stash else None
            except UsageError:
                continue
            if spec is not None and traits_of(spec.engine).keeps_ranks:
                if (key := pool_key(spec)) in latest:
                    following[latest[key]] = item.nodeid
                latest[key] = item
        return following

    @cached_property
    def _live_logging(self) -> bool:
        if not self._config.pluginmanager.has_plugin("logging"):
            return False
        return bool(self._config.getoption("log_cli_level") is not None or self._config.getini("log_cli"))

    def _uncaptured(self) -> AbstractContextManager[object]:
        return pytest_private.uncaptured(self._config)

    def _echo(self, stream: str, text: str) -> None:
        with self._uncaptured() if self._config.getoption("capture") in ("fd", "sys") else nullcontext():
            print(text, end="", file=getattr(sys, stream), flush=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        result = item.stash.get(_RESULT, None)
        ours = result is not None and call.excinfo is not None and result.raised(call.excinfo.value)
        with pytest_private.cheap_failures(item) if ours else nullcontext():
            report = yield
        if result is not None:
            result.amend(report, ours=ours)
            if ours and self._config.getoption("usepdb") and not result.wants_prompt:
                call.excinfo = None
        if hasattr(report, "wasxfail") and call.excinfo and _is_inexcusable(item, call.excinfo.value):
            report_properties.fail_despite_xfail(report)
        if self._summary_lines and call.when == "teardown":
            vars(report)["everyrank_news"], self._summary_lines = self._summary_lines, []
        while self._observed:
            report_properties.note_observed(report, self._observed.pop())
        return report

    def report_late_failure(self, text: str) -> None:
        """A pool's fixtures failed to tear down after its last test had its result."""
        report = pytest.TestReport(
            "everyrank::pool", ("everyrank", None, "pool"), {}, "failed", text, "teardown"
        )
        if hasattr(self._config, "workerinput"):
            # pytest-xdist takes reports only of the test that is running.
            print(text, file=sys.stderr)
            self._session.shouldfail = "a pool failed in teardown"
        else:
            self._config.hook.pytest_runtest_logreport(report=report)


def _apply_conditions(item: pytest.Item, spec: WorldSpec) -> str | None:
    """Turns `ranks_skip` and `ranks_xfail` into pytest's own marks. Returns what `ranks_need` misses."""
    found = conditions.evaluate(item.iter_markers(), spec)
    if found.skip is not None:
        item.add_marker(pytest.mark.skip(reason=found.skip))
        return None  # A test that is skipped on purpose is not missing anything.
    if found.xfail is not None:
        item.add_marker(pytest.mark.xfail(**found.xfail))
    return found.lacks


def _is_inexcusable(item: pytest.Item, error: BaseException) -> bool:
    """For what `run()` raises, and for ranks that could not be started."""
    if isinstance(error, UsageError):
        # A test of somebody's own wrapper may name it.
        return getattr(pytest_private.expected_failure(item), "raises", None) is None
    return isinstance(error, WorldError) and error._inexcusable
