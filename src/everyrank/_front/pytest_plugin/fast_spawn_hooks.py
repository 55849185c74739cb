"""`--ranks-fast-spawn`: ties the interceptor to pytest's session, and its evidence to each test's report."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import FindingWarning, RankFailedError
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system.import_log import preload_hint
from everyrank._front.pytest_plugin import report_properties, settings
from everyrank._launch.fast_spawn import diagnosis
from everyrank._launch.fast_spawn.interceptor import Interceptor
from everyrank._launch.supervisor.policy import Evidence

_MOST_REASONS = 8


def register(config: pytest.Config) -> None:
    config.pluginmanager.register(_LaunchSummary(), "everyrank-fast-spawn-summary")
    hands_out_tests = config.getoption("dist", "no") != "no" and not hasattr(config, "workerinput")
    if not hands_out_tests and not config.option.collectonly:
        config.pluginmanager.register(_FastSpawn(config), "everyrank-fast-spawn")


class _FastSpawn:
    def __init__(self, config: pytest.Config) -> None:
        chosen = settings.of(config)
        wanted = {
            name: chosen.defaults[name]
            for name in ("check", "ignore", "hash_seeds", "require")
            if name in chosen.defaults
        }
        spec = self._spec = WorldSpec(**wanted)
        self._interceptor = Interceptor(spec, chosen.preload)
        self._pid = os.getpid()
        self._unchecked = ""
        """Why the running test was not checked, until a report has said so."""
        self._said_unchecked = False
        self._real: str | None = None
        """Why the running test was begun again, with real processes."""

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.add_cleanup(self._interceptor.close)
        self._interceptor.install()
        # The fork server warms up while the tests are collected.
        self._interceptor.expect_tests()

    def pytest_collection_finish(self) -> None:
        if os.getpid() == self._pid:
            self._interceptor.expect_tests()

    def pytest_runtest_logstart(self) -> None:
        if os.getpid() == self._pid:
            self._interceptor.next_test()
            self._said_unchecked, self._real = False, None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield from self._with_real_processes_if_stale(item, "setup")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield from self._with_real_processes_if_stale(item, "call")

    def _with_real_processes_if_stale(self, item: pytest.Item, when: str) -> Generator[None, None, None]:
        """A fork that got a stale module cannot go back, so its test does."""
        __tracebackhide__ = True
        interceptor = self._interceptor
        if os.getpid() != self._pid:
            return (yield)
        begun = interceptor.phase = object()
        try:
            with interceptor.forking(unless=self._real):
                yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception):
            if not interceptor.stale:
                raise
        if not interceptor.stale:
            return None
        self._real, phase = interceptor.stale
        # A fixture of any scope may hold the process, or what it gave.
        pytest_private.tear_down_for_another_run(item, wholly=when == "setup" or phase is not begun)
        interceptor.begin_again()
        with interceptor.forking(unless=self._real):
            pytest_private.set_up(item)
            if when == "call":
                item.runtest()
        return None

    # The outermost wrapper, since no `xfail` expects this failure.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
    def pytest_judge_unchecked(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        reason, self._unchecked = self._unchecked, ""
        if reason and not self._said_unchecked:
            self._said_unchecked = True
            report_properties.note_unchecked(item, reason, report)
            vars(report).setdefault("everyrank_news", []).append(f"everyrank: checking is off: {reason}")
            note, forbidden = Evidence(self._spec, unchecked=reason).judge_unchecked()
            if report.failed:
                _explain(report, note)
            elif forbidden and (report.passed or hasattr(report, "wasxfail")):
                _fail(report, call, note)
                report_properties.fail_despite_xfail(report)
        return report

    # The innermost wrapper, so that `xfail` applies to a failure of our making.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A marked test's ranks have a copy of this plugin. Ranks that set-up starts belong to the body.
        if os.getpid() != self._pid or (report.when == "setup" and report.passed):
            return report
        evidence = self._interceptor.monitor.take_evidence(failed=report.failed)
        tally = self._interceptor.take_tally()
        self._unchecked = evidence.unchecked
        if evidence.started_cold and not tally.reasons:
            tally.reasons.append(
                "a subprocess started its ranks in its own way, such as mp.spawn or python -c"
            )
        for reason in evidence.unfollowed:
            # It fails nothing, since these processes may not be ranks, or may be on another machine.
            report_properties.note_unchecked(item, reason, report)
            vars(report).setdefault("everyrank_news", []).append(f"everyrank: checking is off: {reason}")
        report_properties.note_observed(report, evidence.observed)
        for finding in evidence.advice:
            report_properties.note_advice(item, finding, report)
        ignored = diagnosis.overlooked(evidence, tally) if report.passed else []
        if evidence.own_fault:
            _warn(item, f"everyrank stopped checking this test; please report this:\n{evidence.own_fault}")
        if evidence.hung:
            _fail(
                report,
                call,
                diagnosis.explanation(evidence),
                "The ranks would have hung, so they were stopped.",
            )
        elif report.failed:
            _explain(report, diagnosis.explanation(evidence))
        elif report.passed and evidence.strict and (ignored or evidence.fatal):
            _fail(
                report,
                call,
                *map(str, evidence.findings),
                *ignored,
                f"That fails under --ranks-check {evidence.spec.check}.",
            )
        else:
            for text in ignored:
                _warn(item, text)
        findings = [*map(str, evidence.findings), *ignored, *filter(None, [evidence.own_fault])]
        if tally.forked or tally.reasons or findings:
            # An attribute of plain data reaches xdist's controller.
            told = {"forked": tally.forked, "reasons": sorted(set(tally.reasons)), "findings": findings}
            told["own_seconds"] = tally.own_seconds
            report.everyrank_fast_spawn = told  # type: ignore[attr-defined]
        return report


def _fail(report: pytest.TestReport, call: pytest.CallInfo[None], *blocks: str) -> None:
    report.outcome, report.longrepr = "failed", "\n\n".join(blocks)
    try:
        raise RankFailedError(report.longrepr)
    except RankFailedError:
        call.excinfo = pytest.ExceptionInfo.from_current()


def _explain(report: pytest.TestReport, text: str) -> None:
    if text and hasattr(report.longrepr, "addsection"):
        longrepr: Any = report.longrepr
        longrepr.addsection("everyrank", text)
    elif text:
        report.sections.append(("everyrank", text))


def _warn(item: pytest.Item, text: str) -> None:
    """Past the warning filters, so that `-W error` gives the verdicts that it gave without us."""
    message = warnings.WarningMessage(
        FindingWarning(text), FindingWarning, str(item.path), (item.location[1] or 0) + 1
    )
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    )


class _LaunchSummary:
    def __init__(self) -> None:
        self._reasons: dict[str, set[str]] = {}
        """For each test that started processes."""
        self._own_seconds: list[dict[str, float]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        told = getattr(report, "everyrank_fast_spawn", None)
        if told and (told["forked"] or told["reasons"]):
            self._reasons.setdefault(report.nodeid, set()).update(told["reasons"])
            self._own_seconds += told["own_seconds"]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        slow = {test: reasons for test, reasons in self._reasons.items() if reasons}
        if not self._reasons:
            return
        fast = len(self._reasons) - len(slow)
        line = f"everyrank: {_tests(fast)} forked their processes, {len(slow)} really spawned"
        terminalreporter.write_line(line + (":" if slow else "."), yellow=bool(slow))
        counts = Counter(reason for reasons in slow.values() for reason in reasons)
        for reason, count in counts.most_common(_MOST_REASONS):
            first = next(test for test, reasons in slow.items() if reason in reasons)
            named = f"{first}, ..." if count > 1 else first
            terminalreporter.write_line(f"  {_tests(count)}: {reason} ({named})")
        if len(counts) > _MOST_REASONS:
            terminalreporter.write_line(f"  and {len(counts) - _MOST_REASONS} more reasons")
        if hint := preload_hint(self._own_seconds):
            terminalreporter.write_line(hint)


def _tests(count: int) -> str:
    return "1 test" if count == 1 else f"{count} tests"
