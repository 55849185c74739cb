"""Gives pytest one result for what the ranks did."""

from __future__ import annotations

import os
import pickle
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import FindingWarning
from everyrank._core.model.names import name_ranks
from everyrank._core.model.outcomes import Outcome, Stage, Status, Verdict
from everyrank._front.api.run import error_of, is_expected
from everyrank._front.pytest_plugin import rank_reports, settings
from everyrank._front.pytest_plugin.items import RANKED
from everyrank._rank.worker import exceptions
from everyrank._rules.report.verdict import render, skip_reason, who


class Result:
    def __init__(self, item: pytest.Function, earlier: Result | None = None) -> None:
        """`earlier` is the result of the same test under the previous schedule."""
        self.misuse: str | None = None
        self.lacking = False
        """It skips because the machine lacks something."""
        self.schedule: int | None = None
        self._item = item
        self._verdict: Verdict | None = None
        self._reports: list[tuple[int, Any]] = []
        self._error: BaseException | None = None
        self._exit: BaseException | None = None
        self._sections: list[tuple[str, str]] = []
        self._warned: set[object] = earlier._warned if earlier else set()

    @property
    def passed(self) -> bool:
        return (
            self._verdict is not None and self._verdict.status is Status.PASSED and not self._failed_subtest
        )

    @property
    def _failed_subtest(self) -> bool:
        return any(subtest.outcome == "failed" for _, subtest in self._heard(rank_reports.Subtest))

    @property
    def wants_prompt(self) -> bool:
        """Whether --pdb is left to pytest, because no rank could hold the post-mortem."""
        return self._verdict is not None and not self._verdict.debugged and not self._heard(rank_reports.Quit)

    def hear(self, rank: int, report: object) -> None:
        self._reports.append((rank, report))

    def forget_reports(self) -> None:
        self._reports.clear()

    def _heard(self, kind: type) -> list[tuple[int, Any]]:
        return [(rank, report) for rank, report in self._reports if isinstance(report, kind)]

    def take(self, verdict: Verdict) -> None:
        item = self._item
        for _, phase in self._heard(rank_reports.PhaseEnded):
            item.user_properties += [entry for entry in phase.properties if entry not in item.user_properties]
        if added := next(
            (phase.xfail for _, phase in self._heard(rank_reports.PhaseEnded) if phase.xfail), None
        ):
            args, keywords = pickle.loads(added)
            item.add_marker(pytest.mark.xfail(*args, **keywords))
            pytest_private.reconsider_xfail(item)
        if self._heard(rank_reports.Quit):
            item.session.shouldstop = "Quitting debugger"
        self._verdict = verdict = self._with_exits(verdict)
        try:
            self._pass_on_warnings(verdict)
        except FindingWarning:
            # The user's filters make it an error.
            self._verdict = replace(verdict, status=Status.FAILED, stage=Stage.CALL)

    def _with_exits(self, verdict: Verdict) -> Verdict:
        """`pytest.exit()` ends the session. It chooses the exit status only if it hides nothing."""
        exits = [cause for cause in verdict.causes if isinstance(cause.exception, pytest.exit.Exception)]
        if not exits:
            return verdict
        others = [cause for cause in verdict.causes if not isinstance(cause.exception, pytest.exit.Exception)]
        errors: list[Any] = [cause.exception for cause in exits]
        unfinished = any(outcome.status is Status.STOPPED for outcome in verdict.outcomes)
        if not (others or unfinished or verdict.findings or self._failed_subtest):
            self._exit = min(errors, key=lambda error: error.returncode == 0)
        else:
            self._item.session.shouldfail = f"{who(exits)} called pytest.exit(): {errors[0].msg}"
        causes = (*others, *exits)
        return replace(verdict, status=causes[0].status, causes=causes, inexcusable=True)

    def set_up(self) -> None:
        """Raises a fixture's failure here, where pytest calls it an error. `call` raises any later one."""
        __tracebackhide__ = True
        verdict = self._verdict
        if verdict is None or verdict.stage > Stage.SETUP or self._heard(rank_reports.Subtest):
            return
        if verdict.causes[0].rank not in (rank for rank, _ in self._heard(rank_reports.InTestCase)):
            self._conclude(verdict)

    def call(self) -> None:
        __tracebackhide__ = True
        assert self._verdict is not None
        self._verdict = self._with_subtests(self._verdict)
        self._conclude(self._verdict)

    def _conclude(self, verdict: Verdict) -> None:
        __tracebackhide__ = True
        self._add_output(verdict)
        if self._exit is not None:
            raise self._exit
        if verdict.status is Status.PASSED:
            return
        first = verdict.causes[0].exception if verdict.causes else None
        if verdict.status is Status.SKIPPED:
            if all(isinstance(cause.exception, pytest.xfail.Exception) for cause in verdict.causes):
                pytest.xfail(skip_reason(verdict))
            raise pytest_private.skip(skip_reason(verdict))
        # Hooks may look at the exception, so it is the rank's own, unless raising that would end pytest.
        own = (
            isinstance(first, Exception | pytest.fail.Exception)
            and not isinstance(first, pytest.exit.Exception)
            and verdict.causes[0].status is verdict.status
        )
        has_finding = any(finding.grade == "error" for finding in verdict.findings)
        self._error = first if first is not None and own and not has_finding else error_of(verdict)
        raise self._error

    def raised(self, error: BaseException) -> bool:
        return error is self._error or self.misuse is not None

    def amend(self, report: Any, *, ours: bool) -> None:
        """`ours` says that the report is of the error that we raised."""
        verdict = self._verdict
        report.sections += self._sections
        if self.lacking and report.skipped:
            report.everyrank_lacking = True
        if verdict is not None:
            later = verdict.seconds[Stage.CALL], verdict.seconds[Stage.TEARDOWN]
            # The job ran inside the set-up.
            shift = {"setup": -sum(later), "call": later[0], "teardown": later[1]}[report.when]
            if verdict.stage > Stage.SETUP:
                report.duration = max(0.0, report.duration + shift)
        if not ours or not (report.failed or hasattr(report, "wasxfail")):
            return
        expected = pytest_private.expected_failure(self._item)
        if expected is not None:
            excused = verdict is not None and is_expected(verdict, expected.raises)
            report.outcome = "skipped" if excused else "failed"
            report.wasxfail = expected.reason
            if not excused:
                del report.wasxfail
        report.longrepr = pytest_private.failure_text(self._item, self.misuse or self._render(verdict))

    def _render(self, verdict: Verdict | None) -> str:
        assert verdict is not None
        config = self._item.config
        _, _, rest = self._item.stash[RANKED].selector.partition("::")
        try:
            path = os.path.relpath(self._item.path, config.invocation_params.dir)
        except ValueError:
            path = str(self._item.path)
        words = [_quoted(f"{path}::{rest}"), *map(shlex.quote, settings.of(config).repeat)]
        if self.schedule is not None and (flag := f"--ranks-schedule={self.schedule}") not in words:
            words.append(flag)
        if (seed := config.getoption("hypothesis_seed", None)) is not None:
            words.append(shlex.quote(f"--hypothesis-seed={seed}"))
        if config.getoption("usepdb", False) and self.wants_prompt:
            note = "No rank was left to debug, so the prompt is in the pytest process."
            verdict = replace(verdict, notes=(*verdict.notes, note))
        return render(verdict, f"pytest {' '.join(words)}")

    def _add_output(self, verdict: Verdict) -> None:
        texts: dict[tuple[str, str], list[int]] = defaultdict(list)
        if self._item.config.getoption("capture") != "no":
            for outcome in verdict.outcomes:
                texts["stdout", outcome.stdout].append(outcome.rank)
                texts["stderr", outcome.stderr].append(outcome.rank)
        for rank, phase in self._heard(rank_reports.PhaseEnded):
            for title, text in phase.sections:
                texts[title.removeprefix("Captured ").rpartition(" ")[0], text].append(rank)
        self._sections = [
            (f"Captured {kind} of {name_ranks(ranks)}", text) for (kind, text), ranks in texts.items() if text
        ]

    def _pass_on_warnings(self, verdict: Verdict) -> None:
        item = self._item
        for warned in self._new(one for _, one in self._heard(rank_reports.Warned)):
            category = UserWarning
            with suppress(Exception):
                category = pickle.loads(warned.category)
            # The rank's filters have let it through already.
            message = warnings.WarningMessage(warned.message, category, warned.filename, warned.lineno)
            item.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "nodeid": item.nodeid,
                    "when": "runtest",
                    "location": None,
                }
            )
        if self.passed:
            for finding in self._new(verdict.findings):
                item.warn(FindingWarning(finding))

    def _new(self, warned: Iterable[Any]) -> list[Any]:
        """Those that no other rank or schedule has given already."""
        new = [one for one in dict.fromkeys(warned) if one not in self._warned]
        self._warned.update(new)
        return new

    def _with_subtests(self, verdict: Verdict) -> Verdict:
        """Reports each subtest once. One that failed on any rank fails the test."""
        item, config = self._item, self._item.config
        subtests: dict[object, list[tuple[int, rank_reports.Subtest]]] = defaultdict(list)
        for rank, subtest in self._heard(rank_reports.Subtest):
            subtests[subtest.key].append((rank, subtest))
        expected = pytest_private.expected_failure(item)
        causes: list[Outcome] = []
        for results in subtests.values():
            failed = [_as_outcome(*result) for result in results if result[1].outcome == "failed"]
            causes += failed
            worst = min(
                (one for _, one in results),
                key=lambda one: ("failed", "skipped", "passed").index(one.outcome),
            )
            report = pytest_private.subtest_report(config, {**worst.report, "nodeid": item.nodeid})
            if failed:
                partial = Verdict(Status.FAILED, Stage.CALL, verdict.outcomes, tuple(failed))
                report.longrepr = pytest_private.failure_text(item, render(partial, bystanders=False))
            if not failed or expected is None:
                with pytest_private.uncaptured(config):
                    item.ihook.pytest_runtest_logreport(report=report)
        if not causes:
            return verdict
        briefly = tuple(replace(cause, details="") for cause in causes)
        earlier = () if verdict.status is Status.SKIPPED else verdict.causes
        # A rank that left a subtest early is out of step from then on, so findings come second.
        later = (*map(str, verdict.findings), *verdict.notes)
        causes = [*briefly, *earlier]
        return replace(
            verdict, status=Status.FAILED, stage=Stage.CALL, causes=tuple(causes), findings=(), notes=later
        )


def _as_outcome(rank: int, subtest: rank_reports.Subtest) -> Outcome:
    summary = f"subtest {subtest.key[0].partition(' ')[2]}: {subtest.summary}"
    error = exceptions.unpack(subtest.error) if subtest.error else None
    return Outcome(rank, Status.FAILED, Stage.CALL, summary, subtest.details, error, origin=repr(subtest.key))


def _quoted(word: str) -> str:
    """In double quotes where those are safe, since they work in every shell."""
    return shlex.quote(word) if set(word) & set('"$`\\!') else f'"{word}"'
