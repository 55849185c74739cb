"""Runs cases one after another in one world, for as long as the world works."""

from __future__ import annotations

import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch.distributed as dist

from everyrank._rank.worker import link
from everyrank._tools.conform.cases import Answer, Case, Failed, Finished, Reached, Report
from everyrank._tools.conform.catalogue import FAMILIES, groups_of
from everyrank._tools.conform.checks.collectives import finish
from everyrank._tools.conform.checks.running_case import RankContext, RunningCase, WrongResult
from everyrank._tools.conform.checks.side_channel import SideChannel
from everyrank._tools.conform.grading import needs_new_world, needs_probe, raised

_MANY = 8
_MODULES = {
    name: {"coalesced": "collectives", "direct": "collectives", "errors": "invalid_calls"}.get(family, family)
    for family, operations in FAMILIES.items()
    for name in operations
}
_TIMED_OUT = re.compile(r"timed out|timeout (of|after|at)\b|wait timeout", re.IGNORECASE)
_CUT_OFF = re.compile(r"(connection|socket|pair) (closed|reset|closure)|broken pipe", re.IGNORECASE)
_SOURCE_LINE = re.compile(r"\[[^\]]*\.(cc|cpp|h):\d+\] ")


def _body(operation: str) -> Callable[[RunningCase], Any]:
    module = import_module(f"{__package__}.{_MODULES[operation]}")
    body: Callable[[RunningCase], Any] = getattr(module, operation.replace(".", "_"))
    return body


def _classify(error: Exception) -> Report:
    if isinstance(error, WrongResult):
        return Report(Answer.MISMATCH, str(error))
    message = _SOURCE_LINE.sub("", str(error).strip()).partition("\n")[0][:300]
    # torch declines some calls with a bare assert.
    text = f"{type(error).__name__}: {message or traceback.extract_tb(error.__traceback__)[-1].line}"
    if isinstance(error, TimeoutError) or _TIMED_OUT.search(message):
        return Report(Answer.TIMED_OUT, text, unusable=True)
    # torch's MPI backend declines a dtype or a reduce op by not finding it in a C++ table.
    declined = isinstance(error, IndexError) and message.startswith("map::at")
    clean = isinstance(error, RuntimeError | ValueError | TypeError | AssertionError)
    if declined or (clean and not _CUT_OFF.search(message)):
        return Report(Answer.REFUSED, text)
    return Report(Answer.BROKE, text, unusable=True)


class _CaseRunner:
    def __init__(self, world: Any, folder: Path) -> None:
        self.size: int = world.size
        self.context = RankContext(
            world.rank, world.device, SideChannel(world.rank, world.size, folder.name), folder
        )
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(world.size)): world.group}
        # Some backends write to a tensor after they have called its work done, so the last ones are kept.
        self._last: RunningCase | None = None

    def start(self, case: Case) -> RunningCase | None:
        own = None
        for members in groups_of(case.group, self.size):
            key = tuple(members)
            if key not in self._groups:
                self._groups[key] = dist.new_group(members)
            if self.context.rank in members:
                own = RunningCase(case, self.context, self._groups[key], members)
        return own

    def attempt(self, case: Case) -> Report:
        running = None
        try:
            running = self.start(case)
            if running is None:
                return Report(Answer.IDLE)
            _perform(running)
            report = Report(Answer.RIGHT)
        except Exception as error:
            report = _classify(error)
        self._last = running
        return Report(
            report.answer, report.text, report.unusable or (running is not None and running.unusable)
        )

    def works(self, topic: str) -> bool:
        """Whether a plain all_reduce gives every rank the right answer."""
        report = self.attempt(Case("all_reduce", self.size, "float32", "sum", group=topic))
        return all(self.context.side_channel.share(topic, report.answer is Answer.RIGHT))


def _perform(t: RunningCase) -> None:
    mode, body = t.case.mode, _body(t.case.operation)
    if (mode.startswith("late-") or mode == "many") and t.rank == t.size - 1:
        t.be_late()
    started = [body(t) for _ in range(_MANY if mode == "many" else 1)]
    if mode not in ("sync", ""):
        handles = [each for one in reversed(started) for each in (one if isinstance(one, list) else [one])]
        finish(handles, by_future=mode.endswith("future"))
    t.verify()


def _use_batch_scheduling() -> None:
    """Keeps a thread that wakes from displacing the one that woke it.

    gloo's network thread spins while the displaced thread holds a lock, which with more ranks than cores
    doubles the time spent in the kernel.
    """
    if sys.platform == "linux":
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError):
                os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))


def _start(world: Any, cases: Sequence[Case], folder: Path) -> _CaseRunner:
    """Does what is slow before the first case's clock starts."""
    # Several of the calls under test are deprecated in some versions of torch.
    warnings.simplefilter("ignore")
    _use_batch_scheduling()
    for operation in {case.operation for case in cases}:
        _body(operation)
    runner = _CaseRunner(world, folder)
    runner.context.side_channel.share("ready", None)
    link.relay(Reached(0))
    return runner


def run_cases(world: Any, folder: Path, cases: Sequence[Case], probe: bool, *imported: object) -> None:
    """With `probe`, checks after every error that the world still works."""
    runner = _start(world, cases, folder)
    after_an_error = False
    for index, case in enumerate(cases):
        report = runner.attempt(case)
        if after_an_error and report.answer is Answer.MISMATCH:
            # The error may be to blame, and would then spoil the cases after this one too.
            report = replace(report, unusable=True)
        if report.answer not in (Answer.RIGHT, Answer.IDLE):
            link.relay(Failed(index, report))
        reports = tuple(runner.context.side_channel.share(f"case {index}", report))
        # Every rank reports, so the driver knows that this case ended, whichever rank dies in the next.
        link.relay(Finished(index, reports))
        if needs_new_world(case, reports):
            return
        if probe and needs_probe(case, reports) and not runner.works(f"probe {index}"):
            return
        after_an_error = after_an_error or raised(case, reports)
        link.relay(Reached(index + 1))


def run_plainly(world: Any, folder: Path, cases: Sequence[Case], *imported: object) -> None:
    """Lets a case's error out, so that the report has its traceback."""
    runner = _start(world, cases, folder)
    for case in cases:
        if running := runner.start(case):
            _perform(running)
    runner.context.side_channel.share("done", None)
