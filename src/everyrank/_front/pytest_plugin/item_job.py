"""pytest in a rank: runs one item through pytest's own hooks, and reports to the supervisor."""

from __future__ import annotations

import bdb
import inspect
import pickle
import warnings
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pytest

from everyrank._core.compat import log_capture, pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.model.outcomes import Stage
from everyrank._core.model.text import clip
from everyrank._core.system import pickling
from everyrank._front.pytest_plugin import hypothesis, once_fixtures, parameters, rank_reports
from everyrank._front.pytest_plugin.flags import HAZARD_DETECTOR
from everyrank._front.pytest_plugin.fresh_session import Recipe
from everyrank._launch.launchers.forkserver import preloading
from everyrank._launch.launchers.forkserver.hazards import Hazard
from everyrank._rank.worker import debugger, exceptions, unittest_stages
from everyrank._rank.worker.job import must_run
from everyrank._rank.worker.link import Link, relay

if TYPE_CHECKING:
    from everyrank._rank.worker.snapshot import Snapshot
    from everyrank._rank.worker.world import World

_LONGEST_SECTION = 512 * 1024

# These act once for each test, in the pytest process.
_SILENCED_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_exception_interact",
)
_SILENCED_PLUGINS = ("_cov", "_cov_contexts", "timeout", "rerunfailures", "faulthandler")

_copied_from: int | None = None
"""The id of the pytest process that this one was forked from, and whose items it therefore holds."""
_plugins: list[_RankPlugin] = []


def adopt(session: pytest.Session, *, copy_of: int | None = None) -> None:
    """Turns this process's pytest into one that runs tests for a supervisor."""
    global _copied_from
    _copied_from = copy_of
    config = session.config
    pytest_private.stop_capturing(config)
    log_capture.speed_up()
    pytest_private.unregister(config, _SILENCED_PLUGINS)
    for name in _SILENCED_HOOKS:
        pytest_private.keep_implementations(getattr(config.hook, name), lambda _: False)
    # xfail is judged once, on the merged verdict. pytest-randomly would give all ranks the same seed.
    config.option.runxfail = True
    config.option.randomly_reset_seed = False
    pytest_private.replace_debugger(debugger.acquire)
    _plugins.append(_RankPlugin(session))
    config.pluginmanager.register(_plugins[-1], "everyrank-rank")


@dataclass(frozen=True)
class FreshWarmUp:
    """Prepares a fork server that is a fresh interpreter: it imports the libraries and collects the files."""

    recipe: Recipe
    files: tuple[str, ...]
    preload: tuple[str, ...]
    allowed_readers: Sequence[str] | None

    def __call__(self) -> list[Hazard]:
        hazards = preloading.warm_for_ranks(preloading.LAZY, self.preload, self.allowed_readers, self.files)
        if hazards or not self.files:
            return hazards
        session = self.recipe.collect(self.files)
        adopt(session)
        return session.config.stash[HAZARD_DETECTOR].hazards(self.allowed_readers) + preloading.stop_openmp()


@dataclass(frozen=True)
class ItemJob:
    nodeid: str
    path: str
    supervisor: int
    recipe: bytes
    parameters: dict[str, parameters.SentValue]
    values: dict[str, bytes]
    """The pickled values of the fixtures that ran in the pytest process."""
    basetemp: Path | None
    spare_folder: Path | None
    seed: int
    following: str | None
    """The next test that this pool is likely to get."""

    def load(self) -> None:
        if not any(plugin.has_file(self.path) for plugin in _plugins):
            recipe: Recipe = pickle.loads(self.recipe)
            adopt(recipe.collect([self.path]))
        item = self._plugin().find(self.nodeid)
        if _copied_from != self.supervisor:
            parameters.adopt(item, self.parameters)

    def separate(self) -> None:
        """On the thread engine: gives this rank its own copy of what pytest keeps for a running test."""
        from everyrank._front.pytest_plugin import thread_support

        thread_support.separate(self._plugin(), self._plugin().find(self.nodeid))

    def _plugin(self) -> _RankPlugin:
        return next(plugin for plugin in _plugins if plugin.has_file(self.path))

    def run(self, world: World, link: Link, snapshot: Snapshot | None) -> None:
        plugin = self._plugin()
        for other in _plugins:
            if other is not plugin:
                other.tear_down(link)
        plugin.run(self, world, link, snapshot)

    def retire(self, link: Link) -> None:
        self._plugin().tear_down(link)


class _RankPlugin:
    """The plugin that runs an item in a rank. A process has one for each session that it has collected."""

    _job: ItemJob
    _world: World
    _link: Link
    _snapshot: Snapshot | None

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._items = {item.nodeid: item for item in session.items if isinstance(item, pytest.Function)}
        self._files = {str(item.path) for item in self._items.values()}
        self._subtests: Counter[str] = Counter()
        self._last_error: BaseException | None = None
        self._once_values: dict[str, bytes] = {}

    def has_file(self, path: str) -> bool:
        return path in self._files

    def find(self, nodeid: str) -> pytest.Function:
        if nodeid not in self._items:
            # An id can differ between interpreters. Any case will do, as it is given the right parameters.
            function = nodeid[: nodeid.find("[", nodeid.index("::")) + 1]
            cases = [item for known, item in self._items.items() if known.startswith(function)]
            if not cases:
                raise UsageError(
                    f"A fresh interpreter did not collect {nodeid}. Tests must be the same in every process: "
                    "do not make them depend on chance, the time or the rank."
                )
            self._items[nodeid] = cases[0]
        return self._items[nodeid]

    def run(self, job: ItemJob, world: World, link: Link, snapshot: Snapshot | None) -> None:
        self._job, self._world, self._link, self._snapshot = job, world, link, snapshot
        self._subtests.clear()
        item = self.find(job.nodeid)
        pytest_private.reset(item)
        pytest_private.share_basetemp(item.config, job.basetemp)
        following = self._items.get(job.following or "") if snapshot else None
        # A test that is run again is its own successor, and its fixtures must still be torn down.
        item.ihook.pytest_runtest_protocol(
            item=item, nextitem=item.parent if following is item else following
        )

    def tear_down(self, link: Link) -> None:
        with link.reporting():
            pytest_private.tear_down_to(self._session, None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function, nextitem: pytest.Item | None) -> bool:
        link, hook = self._link, item.ihook
        marks = list(item.own_markers)

        begun = False

        def set_up() -> None:
            __tracebackhide__ = True
            nonlocal begun
            pytest_private.tear_down_to(self._session, None if self._once_has_changed(item) else item)
            with link.interruptible():
                hook.pytest_ranks_setup(world=self._world)
            begun = True
            hook.pytest_runtest_setup(item=item)

        def call() -> None:
            __tracebackhide__ = True
            with hypothesis.in_step(item, self._job.seed):
                hook.pytest_runtest_call(item=item)

        self._phase(item, "setup", set_up, marks)
        if pytest_private.is_unittest(item) and link.healthy:
            relay(rank_reports.InTestCase())
            unittest_stages.follow(item.instance, link)
            self._phase(item, "call", call, marks)
        elif link.healthy and link.enter(Stage.CALL):
            self._phase(item, "call", call, marks)
        link.enter(Stage.TEARDOWN)
        # Plugins assume that they have seen the set-up of whatever they tear down.
        if begun:
            self._phase(
                item, "teardown", lambda: hook.pytest_runtest_teardown(item=item, nextitem=nextitem), marks
            )
        item.own_markers[:] = marks
        item.user_properties.clear()
        item.funcargs = {}
        return True

    def _once_has_changed(self, item: pytest.Function) -> bool:
        """The pytest process may have set a wider fixture up anew since this pool last saw it."""
        values = self._job.values
        wider = {
            name: values[name]
            for name in values
            if pytest_private.fixture_definition(item, name).scope != "function"
        }
        changed = any(self._once_values.get(name, value) != value for name, value in wider.items())
        self._once_values = wider if changed else self._once_values | wider
        return changed

    def _phase(
        self,
        item: pytest.Function,
        when: Literal["setup", "call", "teardown"],
        action: Any,
        marks: list[pytest.Mark],
    ) -> None:
        link = self._link
        call = pytest.CallInfo.from_call(action, when)
        errors = [*pytest_private.pending_errors(item), *([call.excinfo.value] if call.excinfo else [])]
        for error in errors:
            link.report(error)
        unread = all(isinstance(error, exceptions.Stopped) or exceptions.lost_peer(error) for error in errors)
        with pytest_private.cheap_failures(item) if errors and unread else nullcontext():
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        if report.failed and call.excinfo is not None and not unread:
            link.report(call.excinfo.value, report.longreprtext)
        elif report.failed and not errors:
            # A plugin has failed it, as pytest-check does.
            link.report(AssertionError(report.longreprtext), report.longreprtext)
        self._send_phase(item, report, marks)
        if report.failed and call.excinfo is not None:
            self._debug(item, call.excinfo.value, report)

    def _send_phase(self, item: pytest.Function, report: pytest.TestReport, marks: list[pytest.Mark]) -> None:
        ending = f" {report.when}"
        sections = [
            (title, clip(text, _LONGEST_SECTION)) for title, text in report.sections if title.endswith(ending)
        ]
        added = [
            mark for mark in item.own_markers if mark.name == "xfail" and not any(mark is m for m in marks)
        ]
        xfail = pickling.dumps((added[0].args, added[0].kwargs)) if added else None
        properties = [(name, _plain(value)) for name, value in item.user_properties]
        if sections or xfail or properties:
            relay(rank_reports.PhaseEnded(sections, properties, xfail))

    def _debug(self, item: pytest.Item, error: BaseException, report: pytest.TestReport) -> None:
        wanted = item.config.getoption("usepdb") and not item.get_closest_marker("xfail")
        if isinstance(error, bdb.BdbQuit) or (
            wanted and debugger.post_mortem(self._link, error, report.longreprtext)
        ):
            relay(rank_reports.Quit())

    # These two are the innermost wrappers, so that a stop leaves no plugin's wrapper half done.

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        with self._link.interruptible():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        # A TestCase has its teardown in here, so `unittest_stages.follow` says where it may be interrupted.
        with nullcontext() if pytest_private.is_unittest(item) else self._link.interruptible():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        __tracebackhide__ = True
        test = pyfuncitem.obj
        # An `async def` belongs to whichever plugin awaits it, and pytest itself refuses one that none does.
        if not inspect.iscoroutinefunction(test) and not inspect.isasyncgenfunction(test):
            pyfuncitem.obj = must_run(test)
        try:
            return (yield)
        finally:
            pyfuncitem.obj = test

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        once_fixtures.substitute(fixturedef, self._job.values, self._job.spare_folder)
        snapshot = self._snapshot
        with nullcontext() if snapshot is None or fixturedef.scope == "function" else snapshot.lasting():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self._snapshot is not None:
            # Between the test's own fixtures and the wider ones, whose teardown must not be undone.
            pytest_private.add_last_finalizer(item, self._snapshot.restore_settings)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self._last_error = call.excinfo.value if call.excinfo else None

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Only subtests come here."""
        description = report.head_line or ""
        self._subtests[description] += 1
        data = self._session.config.hook.pytest_report_to_serializable(
            config=self._session.config, report=report
        )
        data["user_properties"] = []
        summary = getattr(getattr(report.longrepr, "reprcrash", None), "message", "").partition("\n")[0]
        error = exceptions.pack(self._last_error) if report.failed and self._last_error else None
        key = description, self._subtests[description]
        relay(rank_reports.Subtest(key, data, report.outcome, summary, report.longreprtext, error))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            category = pickling.dumps(UserWarning)
            with suppress(Exception):
                category = pickling.dumps(warning_message.category)
            relay(
                rank_reports.Warned(
                    category, str(warning_message.message), warning_message.filename, warning_message.lineno
                )
            )


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | bool | None) else str(value)
