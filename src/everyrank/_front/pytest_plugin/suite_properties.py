"""Adds to pytest's JUnit XML what triage needs and the format loses.

A run that stopped in a set-up looks complete, a rerun looks like a second copy of the test, and a subtest's
outcome looks like its test's. This imports nothing of ours, since it also serves projects that use no ranks.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import pytest

_ENDED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)

Facts = Callable[[], Mapping[str, str | None]]


def register(config: pytest.Config, shard: Facts | None = None) -> None:
    """Without `shard`, the XML of a run is left as it is unless it would mislead."""
    # Under pytest-xdist the controller hears every report, and alone writes the file.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(SuiteProperties(shard), "everyrank-suite-properties")


class SuiteProperties:
    def __init__(self, shard: Facts | None) -> None:
        self._shard = shard
        self._selected: set[str] = set()
        self._begun: Counter[str] = Counter()
        self._reruns: dict[str, int] = {}
        self._passed: set[str] = set()
        self._failed: set[str] = set()
        self._marred: set[str] = set()
        """Tests with a subtest that did not pass, in any attempt."""
        self._failed_subtests: set[tuple[str, object]] = set()
        """By test and worker, in the latest attempt."""

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected.update(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._selected.update(ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test, worker = report.nodeid, getattr(report, "node", None)
        self._begun[test] += report.when == "setup"
        if hasattr(report, "context"):
            if not report.passed:
                self._marred.add(test)
            if report.failed:
                self._failed_subtests.add((test, worker))
        elif str(report.outcome) == "rerun":
            self._reruns[test] = getattr(report, "rerun", 0) + 1
            self._failed_subtests.discard((test, worker))
        elif report.failed:
            self._failed.add(test)
        elif report.passed and report.when == "call":
            self._passed.add(test)

    # First, so that the file is not yet written.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        if config.getoption("collectonly"):
            return
        facts = dict(self._shard()) if self._shard else {}
        unrun = len(self._selected - self._begun.keys())
        if self._shard or unrun or session.exitstatus not in _ENDED:
            facts |= {"status": str(int(session.exitstatus)), "unrun": str(unrun)}
        if self._shard or self._reruns or max(self._begun.values(), default=0) > 1:
            facts["reruns"] = json.dumps(self._reruns)
        failed = self._failed | {test for test, _ in self._failed_subtests}
        if passed := self._marred & self._passed - failed:
            facts["passed"] = json.dumps(sorted(passed))
        if facts:
            facts["prefix"] = config.getoption("junitprefix", None)
        for plugin in config.pluginmanager.get_plugins():
            # The `record_testsuite_property` fixture calls this method, but an empty shard runs no fixture.
            if add := getattr(plugin, "add_global_property", None):
                for name, value in facts.items():
                    if value:
                        add(f"everyrank.{name}", value)
