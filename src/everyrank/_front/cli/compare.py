"""`everyrank compare`: runs a script on one rank and on several, and finds where they first differ."""

from __future__ import annotations

import argparse
import math
import os
import shlex
import sys
from collections.abc import Sequence

from everyrank._core.model.engines import SCRIPT_ENGINES
from everyrank._core.model.errors import UsageError, WorldError, WorldSkipped
from everyrank._front.api.parity import compare_jobs
from everyrank._front.api.script import script_job, script_spec


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="everyrank compare",
        description="Run a script on one rank and on several, and name the first module that differs.",
        usage="%(prog)s [options] SCRIPT [ARGS ...]\n       %(prog)s [options] -m MODULE [ARGS ...]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", dest="size", default="2", metavar="N", help="the number of ranks, or `all` (2)")
    add("-m", "--module", action="store_true", help="the script is a module's name, as for python -m")
    add("--reference", metavar='"ARGS"', help="the script's arguments on one rank (the same)")
    add("--report", metavar="FILE", help="write an HTML page that plots error against noise")
    add(
        "--name",
        action="append",
        default=[],
        metavar="OURS=THEIRS",
        help="a module's name on the ranks, and in the reference; may be repeated",
    )
    add(
        "--leave-out",
        action="append",
        default=[],
        metavar="PATTERN",
        help="tensors not to compare, such as 'router.*'; may be repeated",
    )
    add("--timeout", type=float, default=math.inf, metavar="SECONDS", help="a time limit for each run (none)")
    add("--device", default="auto", metavar="NAME", help="what each rank is given (the accelerator, or cpu)")
    add("--virtual-gpus", type=int, metavar="N", help="give each node N CUDA devices, served by the CPU")
    add("--engine", choices=SCRIPT_ENGINES, help="how ranks start (fork, where that is safe)")
    add("--seed", type=int, metavar="N", help="what the ranks' random seeds derive from (0)")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str]) -> int:
    """0 if the runs agree, and 1 if they differ or one fails."""
    parser, words = _parser(), list(argv)
    if "--reference" in words[:-1]:
        at = words.index("--reference")
        # argparse takes a value such as "--plain" for an option, unless it is joined to its own.
        if not parser.parse_args(words[:at]).command:
            words[at : at + 2] = [f"--reference={words[at + 1]}"]
    choices = vars(parser.parse_args(words))
    command, module, size, reference, report, names, left_out = (
        choices.pop(name)
        for name in ("command", "module", "size", "reference", "report", "name", "leave_out")
    )
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("name a script, as in: everyrank compare -n 4 train.py")
    if odd := [name for name in names if "=" not in name]:
        parser.error(f"--name takes two names, as in stage=layers, not {odd[0]!r}")
    try:
        own = command[1:] if reference is None else shlex.split(reference)
    except ValueError as error:
        raise UsageError(f"--reference cannot be split into words: {error}.") from None
    job, alone = (script_job(command[0], args, module=module) for args in (command[1:], own))
    spec = script_spec(int(size) if size.isdecimal() else size, **choices)
    if spec.size == 1 and job == alone:
        raise UsageError(
            "That would compare a run with itself. Give -n more than one rank, or a --reference."
        )
    if spec.virtual is not None:
        print(f"everyrank: running on {spec.virtual}, not on real ones", file=sys.stderr)

    from everyrank._tools.parity.assembly import Hints
    from everyrank._tools.parity.explanation import explain

    hints = Hints(dict(name.split("=", 1) for name in names), dict.fromkeys(left_out))
    try:
        [comparison] = compare_jobs(
            (alone, script_spec(1, **choices)), [(job, spec)], os.path.basename(job.target), hints, report
        )
    except WorldSkipped as lack:
        raise UsageError(str(lack)) from None
    except WorldError as error:
        run = f"The run on {spec.size} ranks" if len(error.outcomes) > 1 else "A run on one rank"
        print(f"\n{run} failed, so nothing was compared.\n{error}", file=sys.stderr)
        return 1
    print(f"\n{explain(comparison)}")
    return int(comparison.differs)
