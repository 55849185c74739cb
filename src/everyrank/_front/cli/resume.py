"""`everyrank resume`: stops a script and restarts it, and says whether that is the same run."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from everyrank._core.model.errors import UsageError, WorldError, WorldSkipped
from everyrank._core.model.options import At
from everyrank._front.api import run_context
from everyrank._front.api.resume import launcher
from everyrank._front.api.script import script_job, script_spec
from everyrank._front.cli.arguments import ScriptParser, announce
from everyrank._rank.worker.job import Job

_FOLDER = "{dir}"


def _parser() -> ScriptParser:
    parser = ScriptParser(
        At.RESUME,
        "Run a script unbroken, then stop it and restart it, and name the state that the restart lost. "
        f"In its arguments, {_FOLDER} stands for a fresh folder for its checkpoints.",
    )
    add = parser.add_argument
    parser.add_words("--again", "further arguments for the restart, such as --resume")
    stops = parser.add_mutually_exclusive_group()
    parser.add_words("--first", "further arguments with which it stops by itself, and is not killed", stops)
    stops.add_argument("--stop-at", type=int, metavar="STEP", help="kill it after so many steps (half)")
    add("--again-ranks", type=int, metavar="N", help="the number of ranks for the restart (the same)")
    add(
        "--leave-out",
        action="append",
        default=[],
        metavar="WHAT",
        help="data, randomness, optimizer, schedule, scaler, or tensors such as 'head.*'; may be repeated",
    )
    add("--kill-in-save", action="store_true", help="also restart from each point of the second save")
    return parser


def main(argv: Sequence[str]) -> int:
    """0 if the runs agree, 1 if they differ, and 2 if nothing could be compared."""
    parser = _parser()
    given = parser.read(argv)
    choices, (script, *args) = parser.choices(given), given.command
    if given.stop_at is not None and given.stop_at < 1:
        parser.error(f"--stop-at must be a number of steps, at least 1, not {given.stop_at}")
    name = os.path.basename(script_job(script, args, module=given.module).target)
    if not any(_FOLDER in word for word in args):
        raise UsageError(
            f"Say where the script's checkpoints go, with {_FOLDER} for a fresh folder, "
            f"as in: everyrank resume {name} --out {_FOLDER}"
        )
    spec = script_spec(given.size, **choices)
    again = spec if given.again_ranks is None else script_spec(given.again_ranks, **choices)
    announce(spec.hardware)
    run_context.current().runner.begin_warming(spec)

    from everyrank._tools.resume.trial import Plan, try_resuming

    def program(more: Sequence[str], folder: Path) -> Job:
        words = [word.replace(_FOLDER, str(folder)) for word in (*args, *more)]
        return script_job(script, words, module=given.module)

    plan = Plan(
        unbroken=partial(program, ()),
        first=None if given.first is None else partial(program, given.first),
        again=partial(program, given.again or ()),
        spec=spec,
        again_spec=again,
        stop_at=given.stop_at,
        leave_out=given.leave_out,
        kill_in_save=given.kill_in_save,
    )
    try:
        agrees, report = try_resuming(plan, launcher(name))
    except WorldSkipped as lack:
        raise UsageError(str(lack)) from None
    except WorldError as error:
        print(f"\nThat run failed, so nothing was compared.\n{error}", file=sys.stderr)
        return 2
    print(f"\n{report}")
    return 0 if agrees else 1
