"""The collected tests, on their way from a pytest process to the planner."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci.plan import Demand, Tests

_NO_TESTS = 5
_SHOWN_LINES = 60


def write(path: Path, tests: Tests, durations: Mapping[str, float]) -> None:
    demands = {demand: astuple(demand) for demand in set(tests.values()) if demand}
    listed = {test: demand and demands[demand] for test, demand in tests.items()}
    path.write_text(json.dumps({"tests": listed, "durations": durations}), encoding="utf-8")


def collect(arguments: Sequence[str], folder: Path) -> tuple[Tests, dict[str, float]]:
    """Collects in a process of its own, so that nothing a test module prints or imports reaches ours."""
    with tempfile.TemporaryDirectory(prefix="everyrank-plan-") as scratch:
        path = Path(scratch, "inventory.json")
        command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", f"--ranks-inventory={path}"]
        done = subprocess.run(
            [*command, *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode == _NO_TESTS:
            raise UsageError(f"pytest found no tests in {folder} with the arguments {list(arguments)}.")
        if done.returncode or not path.exists():
            output = "\n".join(done.stdout.strip().splitlines()[-_SHOWN_LINES:])
            raise UsageError(f"pytest could not collect the tests (status {done.returncode}):\n{output}")
        document = json.loads(path.read_text(encoding="utf-8"))
    return {test: row and Demand(*row) for test, row in document["tests"].items()}, document["durations"]
