"""`everyrank conform`: tests a backend against a reference."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from everyrank._core.model.errors import UsageError
from everyrank._core.model.options import At
from everyrank._front.api.conformance import target_of
from everyrank._front.cli.arguments import Parser
from everyrank._rank import platform
from everyrank._rank.platform.probes import describe_backend
from everyrank._tools.conform import console, documents, driver
from everyrank._tools.conform.cases import FAULTS, Case
from everyrank._tools.conform.catalogue import catalogue
from everyrank._tools.conform.selectors import Index
from everyrank._tools.conform.target import SIZES, Target


def _sizes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is no list of world sizes, such as 2,3,4")
    return list(dict.fromkeys(map(int, words)))


def _parser() -> Parser:
    parser = Parser(
        At.CONFORM,
        "Run every operation on a backend, and compare it with a reference.",
        epilog="The exit status is 1 if a case was wrong, crashed or hung, and 2 if nothing could be run.",
    )
    add = parser.add_argument
    add("--ranks", type=_sizes, metavar="N,N", help="world sizes (default: those of 2,3,4 that can run here)")
    add("--json", type=Path, metavar="FILE", help="write every case's result")
    add("--markdown", type=Path, metavar="FILE", help="write the tables and the gaps")
    add(
        "--only",
        action="append",
        metavar="WORDS",
        help="run the cases that have these words; may be repeated",
    )
    add("--list", action="store_true", help="print the cases and run nothing")
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="registers the backend",
    )
    return parser


def _chosen(sizes: Sequence[int], selectors: Sequence[str] | None) -> list[Case]:
    cases = catalogue(sizes)
    if selectors is None:
        return cases
    index = Index(cases)
    wanted: set[Case] = set()
    for selector in selectors:
        index.check(selector)
        wanted |= index.select(selector)
    return [case for case in cases if case in wanted]


def _runnable(targets: Sequence[Target], *, all_needed: bool) -> list[Target]:
    lacks = {target.spec.size: why for target in targets if (why := platform.missing(target.spec))}
    if lacks and (all_needed or len(lacks) == len(targets)):
        raise UsageError(next(iter(lacks.values())))
    for size, why in lacks.items():
        print(f"Leaving out {size} ranks: {why}", file=sys.stderr)
    return [target for target in targets if target.spec.size not in lacks]


def _check_outputs(*paths: Path | None) -> None:
    """Checked before the run, since failing to write afterwards would waste it."""
    given = [path.resolve() for path in paths if path is not None]
    if len(set(given)) < len(given):
        raise UsageError("--json and --markdown name the same file. Give each its own.")
    for path in given:
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise UsageError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = parser.parse_args(argv)
    choices = parser.choices(given)
    fitting = [size for size in SIZES if size <= choices.get("shared_gpus", size)]
    cases = _chosen(given.ranks or fitting or SIZES, given.only)
    if given.list:
        print("\n".join(case.id for case in cases))
        return 0
    _check_outputs(given.json, given.markdown)
    if given.imports:
        # As under `python -m everyrank`.
        sys.path.insert(0, os.getcwd())
    began = time.monotonic()
    targets = [
        target_of(size, imports=given.imports, **choices)
        for size in dict.fromkeys(case.size for case in cases)
    ]
    targets = _runnable(targets, all_needed=given.ranks is not None)
    targets[0].runner.begin_warming(targets[0].spec)
    work = [(target, [case for case in cases if case.size == target.spec.size]) for target in targets]
    with console.progress_bar(sum(len(own) for _, own in work)) as advance:
        results = [result for target, own in work for result in driver.run_cases(target, own, advance)]
    seconds = time.monotonic() - began
    sizes, implementation = (
        [target.spec.size for target in targets],
        describe_backend(targets[0].spec.backend),
    )
    run = documents.ConformanceRun(targets[0], sizes, version("torch"), implementation, results, seconds)
    for path, render in ((given.json, documents.as_json), (given.markdown, documents.as_markdown)):
        if path is not None:
            path.write_text(render(run), encoding="utf-8")
    console.show(run)
    return int(any(result.grade in FAULTS for result in results))
