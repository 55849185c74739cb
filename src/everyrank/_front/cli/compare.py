"""`everyrank compare`: runs a script on one rank and on several, and finds where they first differ."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from everyrank._core.model.errors import UsageError, WorldError, WorldSkipped
from everyrank._core.model.options import At
from everyrank._core.model.outcomes import Verdict
from everyrank._front.api import run_context
from everyrank._front.api.parity import compare_jobs
from everyrank._front.api.script import script_job, script_spec
from everyrank._front.cli.arguments import ScriptParser, announce
from everyrank._rank.worker.job import Job
from everyrank._rank.worker.script_job import ScriptJob
from everyrank._tools.parity.checkout import InCheckout


def _parser() -> ScriptParser:
    parser = ScriptParser(
        At.COMPARE, "Run a script on one rank and on several, and name the first module that differs."
    )
    add = parser.add_argument
    parser.add_words("--reference", "the script's arguments in the reference (the same)")
    add("--reference-ranks", type=int, metavar="N", help="the reference's ranks (1, or -n in another folder)")
    add("--reference-dir", type=Path, metavar="DIR", help="another checkout, in which the reference runs")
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
    return parser


def _in_checkout(job: ScriptJob, given: Path) -> Job:
    home, folder = Path.cwd().resolve(), given.resolve()
    if not folder.is_dir() or folder == home:
        raise UsageError(f"--reference-dir must be another folder than the current one, not {str(given)!r}.")
    checkout = InCheckout(job, home, folder)
    if job.is_module:
        return checkout
    script = script_job(checkout.counterpart(os.path.abspath(job.target)), job.args, module=False)
    return replace(checkout, job=script)


def main(argv: Sequence[str]) -> int:
    """0 if the runs agree, 1 if they differ or one fails, and 2 if they could not be compared."""
    parser = _parser()
    given = parser.read(argv)
    choices, (script, *args) = parser.choices(given), given.command
    if odd := [name for name in given.name if "=" not in name]:
        parser.error(f"--name takes two names, as in stage=layers, not {odd[0]!r}")
    own = args if given.reference is None else given.reference
    job = script_job(script, args, module=given.module)
    alone: Job = replace(job, args=tuple(own))
    spec = script_spec(given.size, **choices)
    if given.reference_dir is not None:
        alone = _in_checkout(replace(job, args=tuple(own)), given.reference_dir)
    usual = 1 if given.reference_dir is None else spec.size
    size = usual if given.reference_ranks is None else given.reference_ranks
    if spec.size == size and job == alone:
        raise UsageError(
            "That would compare a run with itself. Give it other ranks, a --reference or a --reference-dir."
        )
    announce(spec.hardware)
    run_context.current().runner.begin_warming(spec)

    from everyrank._tools.parity.assembly import Hints
    from everyrank._tools.parity.explanation import explain

    hints = Hints(dict(name.split("=", 1) for name in given.name), dict.fromkeys(given.leave_out))
    reference = alone, script_spec(size, **(choices if size == spec.size else {**choices, "nodes": 1}))
    verdicts: list[Verdict] = []
    try:
        [comparison] = compare_jobs(
            reference, [(job, spec)], os.path.basename(job.target), hints, given.report, verdicts.append
        )
    except WorldSkipped as lack:
        raise UsageError(str(lack)) from None
    except WorldError as error:
        if isinstance(error.__cause__, UsageError):
            raise error.__cause__ from None
        run = f"The run on {len(error.outcomes)} ranks" if len(error.outcomes) > 1 else "A run on one rank"
        if size > 1 and len(verdicts) > 1:
            run = "The reference"
        print(f"\n{run} failed, so nothing was compared.\n{error}", file=sys.stderr)
        if error.outcomes:
            print(verdicts[-1].observed.report(), file=sys.stderr)
        return 1
    print(f"\n{explain(comparison)}", flush=True)
    print(next(run for run in verdicts if len(run.outcomes) == spec.size).observed.report(), file=sys.stderr)
    return 2 if comparison.faults else int(comparison.differs)
