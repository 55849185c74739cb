"""``--ranks-job``, ``--ranks-shard`` and ``--ranks-store-durations``, and what ``ci plan`` asks of pytest."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._core.model.options import default_of
from everyrank._core.model.variables import VIRTUAL_GPUS
from everyrank._front.pytest_plugin import suite_properties
from everyrank._front.pytest_plugin.items import multiplied, needs
from everyrank._rank.platform import device_of
from everyrank._tools.ci import balance, durations, inventory, plan
from everyrank._tools.ci import config as ci_config


def register(config: pytest.Config) -> None:
    with _as_usage_error():
        shards = Shards(config)
    # Of two hooks that ask to be first, the later one is. So the exit status is final when it is written.
    suite_properties.register(config, shards.facts)
    config.pluginmanager.register(shards, "everyrank-shards")


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= 9999:
        raise UsageError(f"--ranks-shard takes I/N with I from 1 to N, as in 1/4, not {text!r}.")
    return int(found[1]), int(found[2])


def _tests(items: Sequence[pytest.Item]) -> plan.Tests:
    return {item.nodeid: _demand(item) for item in items}


def _demand(item: pytest.Item) -> plan.Demand | None:
    try:
        asked = needs(item)
    except UsageError as error:
        # One test must not stop every job. It gets none, and the plan names it.
        return plan.Demand(fault=str(error))
    if asked is None:
        return None
    return plan.Demand(
        asked.size,
        asked.device,
        asked.backend,
        asked.share_devices,
        virtual=asked.virtual,
        shared=asked.shared,
    )


def _is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


class Shards:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.job: str | None = config.getoption("ranks_job")
        shard: str | None = config.getoption("ranks_shard")
        self.shard = None if shard is None else _parse_shard(shard)
        self.path = config.rootpath / (config.getini("ranks_durations") or default_of("durations"))
        self.known = durations.load(self.path)
        if self.job is not None:
            self.settings = ci_config.load(config.invocation_params.dir)
            jobs, _ = plan.assign(self.settings, {}, device_of)
            if self.job not in jobs:
                raise UsageError(f"{unknown('job', self.job, jobs)} Is the workflow stale?")
            runner = next(r for r in self.settings.runners if self.job.rpartition("-")[0] == r.name)
            if VIRTUAL_GPUS in os.environ and runner.device in ("cuda", "rocm") and not runner.virtual_gpus:
                raise UsageError(
                    f"Job {self.job} is for real GPUs, and virtual ones would hide them. Give its runner "
                    'env = { PYTEST_ADDOPTS = "--ranks-virtual-gpus=0" }.'
                )
        self.split = ""
        self.emptied = False
        self.seconds: dict[str, float] = {}
        self.untimed: set[str] = set()
        self.stored = ""

    # Last, so that only the tests which -k, -m and --deselect have left are balanced.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # A conftest.py may just have added the marker, and each size may belong to another job.
        items[:] = multiplied(items, late=True)
        mine = {item.nodeid for item in items}
        if self.job is not None:
            with _as_usage_error():
                mine = set(plan.assign(self.settings, _tests(items), device_of)[0][self.job])
        if self.shard is not None:
            index, count = self.shard
            shards = [shard.tests for shard in balance.split(mine, self.known, count)]
            self.split = hashlib.sha256(ascii(shards).encode()).hexdigest()[:16]
            mine = set(shards[index - 1])
        self.emptied = bool(items) and not mine
        if others := [item for item in items if item.nodeid not in mine]:
            self.config.hook.pytest_deselected(items=others)
            items[:] = [item for item in items if item.nodeid in mine]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if _is_worker(self.config):
            self.config.workeroutput["everyrank_shard"] = self.split, self.emptied  # type: ignore[attr-defined]
        elif path := self.config.getoption("ranks_inventory"):
            inventory.write(Path(path), _tests(session.items), self.known)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        """Under pytest-xdist only the workers collect, and only the controller writes results."""
        if said := getattr(node, "workeroutput", {}).get("everyrank_shard"):
            self.split, self.emptied = said

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup":  # Also of each rerun.
            self.seconds[report.nodeid] = 0.0
            self.untimed.discard(report.nodeid)
        # A subtest's time is part of its test's, which is reported too.
        if not hasattr(report, "context"):
            self.seconds[report.nodeid] = self.seconds.get(report.nodeid, 0) + max(0, report.duration)
        # A skip here, or a timeout, says little about how long the test takes where it works.
        if report.failed or (report.skipped and report.nodeid in self.known):
            self.untimed.add(report.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if _is_worker(self.config):
            return
        if self.emptied and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
        if self.config.getoption("ranks_store_durations") and not self.config.getoption("collectonly"):
            self._store(session)

    def _store(self, session: pytest.Session) -> None:
        if self.config.getoption("setuponly"):
            return
        measured = {test: time for test, time in self.seconds.items() if test not in self.untimed}
        try:
            waiting = durations.store(
                self.path, measured, self.config.rootpath, self.job or "", self.shard or (1, 1)
            )
        except UsageError as error:
            self.stored = f"Durations were not stored. {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
            return
        self.stored = f"Stored {len(measured)} durations in {self.path}"
        if waiting:
            self.stored += f"; they count once the other shards ({waiting}) have stored theirs"

    def facts(self) -> dict[str, str | None]:
        """Triage reads these in the JUnit XML, to notice a missing shard."""
        return {"job": self.job, "shard": self.shard and "{}/{}".format(*self.shard), "split": self.split}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.stored:
            terminalreporter.write_line(self.stored)
