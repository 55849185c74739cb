"""Which job runs which test."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci.balance import Shard, split, split_within
from everyrank._tools.ci.config import MAX_SHARDS, Config, RunnerConfig
from everyrank._tools.ci.files import check_version, read_json

VERSION = 1
_NAMED = 20


class DeviceTraits(Protocol):
    @property
    def backend(self) -> str:
        """What a test on this device gets when it names none."""

    @property
    def torch_type(self) -> str:
        """``cuda`` for ``rocm``, whose runners take the tests of both."""


DeviceOf = Callable[[str], DeviceTraits]
"""Raises `UsageError` for a device that this machine has never heard of."""


@dataclass(frozen=True)
class Demand:
    """What a distributed test needs. An empty device or backend takes the runner's."""

    size: int | Literal["all"] = 2
    device: str = ""
    backend: str = ""
    share_devices: bool = False
    fault: str = ""
    """What is wrong with the marker on this machine, such as a device whose package is not installed."""
    virtual: bool = False
    """It brings virtual GPUs of its own."""
    shared: bool = False
    """It makes shared GPUs of one real card."""

    def __str__(self) -> str:
        ranks = "a rank on each device" if self.size == "all" else f"a world of {self.size}"
        device = f" on {self.device}" if self.device else ""
        backend = f" with {self.backend}" if self.backend else ""
        return ranks + device + backend


Tests = Mapping[str, Demand | None]
"""By id. An ordinary test has no demand."""


@dataclass(frozen=True)
class PlannedJob:
    runner: RunnerConfig
    distributed: bool
    backend: str
    """For the tests that name none. Empty where that is the device's own."""
    shards: tuple[Shard, ...]
    builds_virtual_gpus: bool

    @property
    def name(self) -> str:
        return job_name(self.runner, self.distributed)


@dataclass(frozen=True)
class JobPlan:
    jobs: tuple[PlannedJob, ...]
    unplanned: tuple[str, ...]


def job_name(runner: RunnerConfig, distributed: bool) -> str:
    return f"{runner.name}-{'distributed' if distributed else 'ordinary'}"


def obstacle(runner: RunnerConfig, demand: Demand, device_of: DeviceOf) -> str:
    """Why the runner cannot run such a test; empty if it can."""
    if demand.fault:
        return demand.fault
    if (demand.virtual and runner.shared_gpus) or (demand.shared and runner.virtual_gpus):
        return f"has `{runner.devices_key}`, and a node has only one kind"
    kind, own = _facts(runner, device_of)
    device = runner.device if demand.device in ("", "auto") else demand.device
    if not demand.device and demand.backend in ("", "gloo"):
        device = runner.default_device
    if device not in ("cpu", kind, runner.device):
        return f"has no {device} device"
    # A test that names neither a device nor a backend gets the runner's first backend.
    backend = demand.backend
    if demand.device and not backend:
        backend = own if device == runner.device else device_of(device).backend
    listed = runner.backends or (own, "gloo")
    if backend and backend not in listed:
        for part in backend.split(","):
            paired, _, member = (word.strip() for word in part.rpartition(":"))
            if paired not in ("", "cpu", kind, runner.device):
                return f"has no {paired} device"
            if member not in listed:
                return f"does not list {member} in its `backends`"
    size = 2 if demand.size == "all" else demand.size
    limited = runner.device == "cpu" or not (device == "cpu" or demand.share_devices)
    if limited and runner.devices is not None and size > runner.devices:
        return f"has `{runner.devices_key} = {runner.devices}`"
    return ""


def _facts(runner: RunnerConfig, device_of: DeviceOf) -> tuple[str, str]:
    """The device's type and own backend. A vendor's package may exist only on the vendor's machines."""
    try:
        device = device_of(runner.device)
    except UsageError as error:
        if runner.backends:
            return runner.device, ""
        raise UsageError(f"Runner {runner.name!r}: {error} Or list the runner's `backends`.") from None
    return device.torch_type, device.backend


def assign(config: Config, tests: Tests, device_of: DeviceOf) -> tuple[dict[str, list[str]], list[str]]:
    """The tests of every possible job, and those that no runner can run.

    A test's jobs follow from its own demand alone, so machines that collect different tests still agree.
    """
    by_demand: dict[Demand | None, list[str]] = {}
    for test, demand in tests.items():
        by_demand.setdefault(demand, []).append(test)
    jobs: dict[str, list[str]] = {job_name(runner, kind): [] for runner, kind in _slots(config)}
    homeless = []
    for demand, ids in by_demand.items():
        if demand is None:
            jobs[job_name(config.by_cost[0], False)] += ids
            continue
        able = [runner for runner in config.by_cost if not obstacle(runner, demand, device_of)]
        cheapest = {runner.devices_key: runner for runner in reversed(able)}
        real = cheapest.get("devices")
        # A pass on virtual or shared GPUs is no pass on several cards, so it never takes their place.
        chosen = [real] if real and real.device == "cpu" else list(cheapest.values())
        for runner in able:
            if runner in chosen or runner.always:
                jobs[job_name(runner, True)] += ids
        if not able:
            homeless += ids
    return jobs, sorted(homeless)


def make(config: Config, tests: Tests, durations: Mapping[str, float], device_of: DeviceOf) -> JobPlan:
    assigned, homeless = assign(config, tests, device_of)
    is_listed = _matcher(config.unplanned)
    if forgotten := [test for test in homeless if not is_listed(test)]:
        raise UsageError(_explain(config, forgotten, tests, device_of))
    jobs = []
    for runner, distributed in _slots(config):
        if ids := assigned[job_name(runner, distributed)]:
            if runner.minutes is None:
                shards = split(ids, durations, min(runner.shards, len(ids)))
            else:
                shards = split_within(ids, durations, runner.minutes * 60, min(MAX_SHARDS, len(ids)))
            first = runner.backends[0] if runner.backends else ""
            backend = first if first != _facts(runner, device_of)[1] else ""
            virtual = bool(runner.virtual_gpus) or any((demand := tests[id]) and demand.virtual for id in ids)
            jobs.append(PlannedJob(runner, distributed, backend, tuple(shards), virtual))
    return JobPlan(tuple(jobs), tuple(homeless))


def _slots(config: Config) -> list[tuple[RunnerConfig, bool]]:
    return [(config.by_cost[0], False), *((runner, True) for runner in config.runners)]


def _matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """A pattern names a folder, file, class, function or test. Only ``*`` is special: ids hold brackets."""
    either = "|".join(".*".join(map(re.escape, pattern.rstrip("/").split("*"))) for pattern in patterns)
    return re.compile(rf"(?:{either or '(?!)'})(?:$|/|::|\[)").match


def _explain(config: Config, forgotten: Sequence[str], tests: Tests, device_of: DeviceOf) -> str:
    by_demand: dict[Demand, list[str]] = {}
    for test in forgotten:
        if demand := tests[test]:
            by_demand.setdefault(demand, []).append(test)
    lines = [f"No runner can run {len(forgotten)} of the tests."]
    for demand, ids in by_demand.items():
        reasons = (f"{runner.name} {obstacle(runner, demand, device_of)}" for runner in config.runners)
        why = f"These need {demand}, but {'; '.join(reasons)}:"
        lines.append(f"These have a faulty marker. {demand.fault}" if demand.fault else why)
        lines += [f"  {test}" for test in ids[:_NAMED]]
        if len(ids) > _NAMED:
            lines.append(f"  and {len(ids) - _NAMED} more")
    lines.append("In [tool.everyrank.ci] of pyproject.toml, add a runner or list the tests as `unplanned`.")
    return "\n".join(lines)


def to_json(plan: JobPlan) -> dict[str, Any]:
    jobs = [
        {
            "name": job.name,
            "runner": job.runner.name,
            "label": job.runner.label,
            "device": job.runner.device,
            **({key: job.runner.devices} if (key := job.runner.devices_key) != "devices" else {}),
            "distributed": job.distributed,
            "shards": [{"seconds": round(shard.seconds, 3), "tests": shard.tests} for shard in job.shards],
        }
        for job in plan.jobs
    ]
    return {"version": VERSION, "jobs": jobs, "unplanned": plan.unplanned}


def read_planned(path: Path) -> dict[str, list[str]]:
    """Each job's tests, from what `to_json` wrote."""
    fix = "Make it with `everyrank ci plan --json`."
    document = read_json(path, fix)
    try:
        check_version(path, document["version"], VERSION)
        return {
            str(job["name"]): [str(test) for shard in job["shards"] for test in shard["tests"]]
            for job in document["jobs"]
        }
    except (KeyError, TypeError):
        raise UsageError(f"{path} is not a plan. {fix}") from None
