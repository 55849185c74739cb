"""`everyrank run`: in place of torchrun on one machine, for a script that hangs or fails."""

from __future__ import annotations

import os
import secrets
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from everyrank._core.model.errors import FindingWarning, UsageError, own_faults
from everyrank._core.model.options import At
from everyrank._core.model.outcomes import Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api.run import run_job
from everyrank._front.api.script import script_job, script_spec
from everyrank._front.cli.arguments import ScriptParser, announce
from everyrank._rank import platform
from everyrank._rules.report.verdict import render, skip_reason


def _parser() -> ScriptParser:
    parser = ScriptParser(
        At.RUN,
        "Run a script as torchrun would, check its collectives, and explain a hang. "
        "Ctrl-C shows where each rank is.",
    )
    torchrun = parser.add_argument_group("for torchrun's command lines, which change nothing").add_argument
    torchrun("--standalone", action="store_true", help="the ranks are always on this machine")
    torchrun("--nnodes", default="1", metavar="1", help="for several machines, use everyrank exec on each")
    torchrun("--master-port", "--master_port", type=int, metavar="PORT", help="the ranks meet on a free port")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = parser.read(argv)
    if given.nnodes not in ("1", "1:1"):
        raise UsageError(
            f"--nnodes must be 1, not {given.nnodes!r}. To number the local ranks as if on several machines, "
            "use --nodes. To use several machines, run `everyrank exec -- torchrun ...` on each."
        )
    job = script_job(given.command[0], given.command[1:], module=given.module)
    choices = {"seed": secrets.randbits(32), **parser.choices(given)}
    with own_faults():
        spec = _spec(given.size, choices, insist=bool(given.device or given.require))
    announce(spec.hardware)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FindingWarning)
        verdict = run_job(job, spec, os.path.basename(job.target), explain_interrupt=True)
    status = _conclude(verdict)
    print(verdict.observed.report(), file=sys.stderr)
    return status


def _spec(size: int | str, choices: dict[str, Any], *, insist: bool) -> WorldSpec:
    spec = script_spec(size, **choices)
    if (lack := platform.missing(spec)) is None:
        return spec
    if insist:
        raise UsageError(lack)
    print(f"everyrank: no rank is given a device: {lack}", file=sys.stderr)
    return script_spec(size, **{**choices, "device": "cpu"})


def _conclude(verdict: Verdict) -> int:
    if verdict.status is Status.PASSED:
        for finding in verdict.findings:
            print(f"\nWarning: {finding}", file=sys.stderr)
        return 0
    report = f"Skipped: {skip_reason(verdict)}" if verdict.status is Status.SKIPPED else render(verdict)
    print(f"\n{report}", file=sys.stderr)
    return 1
