"""A pytest plugin that notes when each test ended and whether it passed, and samples the run's resources."""

import json
import os
import time

import pytest

_ends = []
_failed = set()
_samples = {}


def pytest_runtest_logreport(report):
    if not report.passed:
        _failed.add(report.nodeid)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish(nodeid):
    _ends.append((nodeid, time.perf_counter(), nodeid not in _failed))
    if len(_ends) in json.loads(os.environ.get("BENCH_SAMPLES", "[]")):
        import psutil

        ours = psutil.Process()
        hosts = ours.children()
        _samples[len(_ends)] = {
            "megabytes": sum(process.memory_full_info().uss for process in (ours, *hosts)) / 1e6,
            "files": ours.num_fds(),
        }


def pytest_sessionfinish():
    with open(os.environ["BENCH_RESULT"], "w") as file:
        json.dump({"ends": _ends, "samples": _samples}, file)
