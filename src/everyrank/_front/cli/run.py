"""`everyrank run`: in place of torchrun on one machine, for a script that hangs or fails."""

from __future__ import annotations

import argparse
import math
import os
import secrets
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from everyrank._core.model.engines import SCRIPT_ENGINES
from everyrank._core.model.errors import FindingWarning, UsageError, own_faults
from everyrank._core.model.outcomes import Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api.options import CHECK_LEVELS
from everyrank._front.api.run import run_job
from everyrank._front.api.script import script_job, script_spec
from everyrank._rank import platform
from everyrank._rules.report.verdict import render, skip_reason


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="everyrank run",
        description="Run a script as torchrun would, check its collectives, and explain a hang. "
        "Ctrl-C shows where each rank is.",
        usage="%(prog)s [options] SCRIPT [ARGS ...]\n       %(prog)s [options] -m MODULE [ARGS ...]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        *("-n", "--nproc-per-node", "--nproc_per_node"),
        dest="size",
        default="2",
        metavar="N",
        help="the number of ranks, or `all` for one on each device (2)",
    )
    add("-m", "--module", action="store_true", help="the script is a module's name, as for python -m")
    add("--timeout", type=float, default=math.inf, metavar="SECONDS", help="a time limit (none)")
    add(
        "--check",
        choices=CHECK_LEVELS,
        help="under `strict` warnings fail the run too, and under `all` so does advice",
    )
    add(
        "--require",
        action="store_true",
        help="fail if the collectives cannot be checked, or devices are lacking",
    )
    add(
        "--ignore",
        action="append",
        metavar="CODE[:PATTERN]",
        help="leave out a kind of finding; may be repeated",
    )
    add(
        "--device",
        metavar="NAME",
        help="what each rank is given (the accelerator if there are enough, else cpu)",
    )
    add("--virtual-gpus", type=int, metavar="N", help="give each node N CUDA devices, served by the CPU")
    add("--virtual-gpu-memory", metavar="SIZE", help="the memory of each, such as 2GiB (80GiB)")
    add("--engine", choices=SCRIPT_ENGINES, help="how ranks start (fork, where that is safe)")
    add("--nodes", type=int, metavar="N", help="number the local ranks as if on N machines")
    add("--seed", type=int, metavar="N", help="what the ranks' random seeds derive from (new for each run)")
    add(
        "--hash-seeds", type=int, metavar="N", help="how many string-hash seeds the ranks have among them (1)"
    )
    torchrun = parser.add_argument_group("for torchrun's command lines, which change nothing").add_argument
    torchrun("--standalone", action="store_true", help="the ranks are always on this machine")
    torchrun("--nnodes", default="1", metavar="1", help="for several machines, use everyrank exec on each")
    torchrun("--master-port", "--master_port", type=int, metavar="PORT", help="the ranks meet on a free port")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    choices = vars(parser.parse_args(argv))
    command, module, size = (choices.pop(name) for name in ("command", "module", "size"))
    _, nodes, _ = (choices.pop(name) for name in ("standalone", "nnodes", "master_port"))
    if nodes not in ("1", "1:1"):
        raise UsageError(
            f"--nnodes must be 1, not {nodes!r}. To number the local ranks as if on several machines, use "
            "--nodes. To use several machines, run `everyrank exec -- torchrun ...` on each."
        )
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("name a script, as in: everyrank run -n 4 train.py")
    job = script_job(command[0], command[1:], module=module)
    if choices["seed"] is None:
        choices["seed"] = secrets.randbits(32)
    with own_faults():
        spec = _spec(int(size) if size.isdigit() else size, choices)
    if spec.virtual is not None:
        print(f"everyrank: running on {spec.virtual}, not on real ones", file=sys.stderr)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FindingWarning)
        verdict = run_job(job, spec, os.path.basename(job.target), explain_interrupt=True)
    return _conclude(verdict)


def _spec(size: int | str, choices: dict[str, Any]) -> WorldSpec:
    spec = script_spec(size, **{**choices, "device": choices["device"] or "auto"})
    if (lack := platform.missing(spec)) is None:
        return spec
    if choices["device"] or choices["require"]:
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
