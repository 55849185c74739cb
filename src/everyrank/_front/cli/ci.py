"""``everyrank ci plan``, ``workflow``, ``build-key`` and ``triage``."""

from __future__ import annotations

import argparse
import difflib
import io
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from everyrank._core.model.errors import UsageError
from everyrank._rank.platform import device_of
from everyrank._tools.ci import config, durations, history, inventory, junit, plan, summary
from everyrank._tools.ci.files import read_text
from everyrank._tools.ci.missing_results import MissingResults
from everyrank._tools.ci.triage import triage

_PYTEST_ARGUMENTS = "Further arguments go to pytest, in place of `args` of [tool.everyrank.ci]."


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given, rest = parser.parse_known_args(argv)
    if "--" in rest:
        rest.remove("--")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A job summary is UTF-8, whatever the runner's locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if given.command == "plan":
        return _plan(rest, given.json)
    if given.command == "workflow":
        return _workflow(given.service, rest, given.check)
    if rest:
        parser.error(f"unrecognized arguments: {shlex.join(rest)}")
    if given.command == "build-key":
        from everyrank._virtual_gpu import build

        print(build.key())
        return 0
    return _triage(given)


def _parser() -> argparse.ArgumentParser:
    # With abbreviations, pytest's --co or --c would be taken for our --check.
    parser = argparse.ArgumentParser(prog="everyrank ci", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, epilog: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)

    one = command("plan", "give every test a job and a shard", _PYTEST_ARGUMENTS)
    one.add_argument("--json", action="store_true", help="list every test, as JSON")

    one = command("workflow", "print a workflow that runs the plan", _PYTEST_ARGUMENTS)
    one.add_argument("service", choices=("github", "circleci"))
    one.add_argument("--check", type=Path, metavar="FILE", help="exit with 1 if FILE is not this workflow")

    command("build-key", "print a key for caching the build of the virtual GPUs", "It builds nothing.")

    one = command(
        "triage", "sort the failures in JUnit XML", "Exits with 1 for new failures or missing results."
    )
    one.add_argument("results", type=Path, nargs="+", metavar="RESULTS", help="XML files, or folders of them")
    one.add_argument(
        "--base",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="RESULTS",
        help="the base commit's",
    )
    one.add_argument(
        "--history", type=Path, metavar="FILE", help="remember outcomes here, to find flaky tests"
    )
    one.add_argument("--commit", help="what the history files the results under (default: git's HEAD)")
    one.add_argument("--plan", type=Path, metavar="FILE", help="require every test of this `plan --json`")
    one.add_argument(
        "--store-durations", type=Path, metavar="FILE", help="record the planned tests' durations"
    )
    one.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    return parser


def _make(settings: config.Config, arguments: Sequence[str]) -> plan.JobPlan:
    folder = Path.cwd() if arguments else settings.root
    tests, seconds = inventory.collect(arguments or settings.args, folder)
    return plan.make(settings, tests, seconds, device_of)


def _plan(arguments: Sequence[str], as_json: bool) -> int:
    made = _make(config.load(Path.cwd()), arguments)
    if as_json:
        print(json.dumps(plan.to_json(made), indent=1))
        return 0
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(name, justify="right") for name in ("Shard", "Tests", "Seconds"))
    table = Table(Column("Job", overflow="fold"), Column("Runs on", overflow="fold"), *numbers, box=None)
    for job in made.jobs:
        for at, shard in enumerate(job.shards, 1):
            cells = f"{at}/{len(job.shards)}", str(len(shard.tests)), f"{shard.seconds:.1f}"
            table.add_row(job.name, ", ".join(job.runner.label), *cells)
    Console(markup=False, emoji=False).print(table)
    if made.unplanned:
        print(f"Unplanned, so that no job runs them: {len(made.unplanned)}. --json lists them.")
    return 0


def _workflow(service: str, arguments: Sequence[str], check: Path | None) -> int:
    settings = config.load(Path.cwd())
    if arguments and settings.root != Path.cwd():
        raise UsageError(f"Jobs run in {settings.root}, so give pytest's arguments from there.")
    committed = None if check is None else read_text(check)
    made = _make(settings, arguments)
    if not made.jobs:
        raise UsageError("Every test is unplanned, so a workflow would run nothing. Add a runner for them.")
    settings = replace(settings, args=tuple(arguments or settings.args))
    text: str = import_module(f"everyrank._tools.ci.{service}").workflow(settings, made)
    if committed is None:
        print(text, end="")
    elif committed != text:
        again = (
            f"{shlex.join(['everyrank', 'ci', 'workflow', service, *arguments])} > {shlex.quote(str(check))}"
        )
        lines = difflib.unified_diff(
            committed.split("\n"), text.split("\n"), str(check), "wanted", lineterm=""
        )
        print("\n".join(lines))
        print(f"{check} is stale. Write it again with: {again}", file=sys.stderr)
        return 1
    return 0


def _triage(given: argparse.Namespace) -> int:
    if given.store_durations and not given.plan:
        raise UsageError("--store-durations needs --plan: JUnit XML does not hold pytest's own test ids.")
    commit = (given.commit or history.current_commit()) if given.history else ""
    planned, unreadable = {}, []
    if given.plan:
        try:
            planned = plan.read_planned(given.plan)
        except UsageError as error:
            unreadable.append(MissingResults(f"Nothing shows that every test ran: {error}"))
    runs, base = junit.read(given.results), junit.read(given.base)
    now, before = ({os.path.realpath(run.file) for run in some if run.results} for some in (runs, base))
    if now & before and now != before:
        # Its passes would count as reruns of the change's failures, or its failures as the base's.
        raise UsageError(
            f"{min(now & before)} is among both the results and the base. Keep their folders apart."
        )
    found = triage(runs, base, planned, given.history, commit)
    found = replace(found, gaps=(*unreadable, *found.gaps))
    if given.json:
        print(json.dumps(summary.to_json(found), indent=1))
    else:
        print(summary.to_markdown(found), end="")
    if given.store_durations:
        ids = {junit.junit_id(test): test for tests in planned.values() for test in tests}
        timed = (item for run in runs for item in run.results.items() if not item[1].causes)
        seconds: dict[str, float] = {}
        for name, result in timed:
            if name in ids:  # Of a test's jobs, the slowest decides whether a budget holds.
                seconds[ids[name]] = max(result.seconds, seconds.get(ids[name], 0))
        durations.store(given.store_durations, seconds, Path.cwd())
    return int(found.blocks)
