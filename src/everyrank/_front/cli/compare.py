"""`everyrank compare`: runs a script on one rank and on several, and finds where they first differ."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from everyrank._core.model.errors import UsageError, WorldError, WorldSkipped
from everyrank._core.model.options import At
from everyrank._core.model.outcomes import Verdict
from everyrank._front.api.parity import compare_jobs
from everyrank._front.api.script import script_job, script_spec
from everyrank._front.cli.arguments import ScriptParser, announce


def _parser() -> ScriptParser:
    parser = ScriptParser(
        At.COMPARE, "Run a script on one rank and on several, and name the first module that differs."
    )
    add = parser.add_argument
    parser.add_words("--reference", "the script's arguments on one rank (the same)")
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


def main(argv: Sequence[str]) -> int:
    """0 if the runs agree, 1 if they differ or one fails, and 2 if they could not be compared."""
    parser = _parser()
    given = parser.read(argv)
    choices, (script, *args) = parser.choices(given), given.command
    if odd := [name for name in given.name if "=" not in name]:
        parser.error(f"--name takes two names, as in stage=layers, not {odd[0]!r}")
    own = args if given.reference is None else given.reference
    job, alone = (script_job(script, words, module=given.module) for words in (args, own))
    spec = script_spec(given.size, **choices)
    if spec.size == 1 and job == alone:
        raise UsageError(
            "That would compare a run with itself. Give -n more than one rank, or a --reference."
        )
    announce(spec.hardware)

    from everyrank._tools.parity.assembly import Hints
    from everyrank._tools.parity.explanation import explain

    hints = Hints(dict(name.split("=", 1) for name in given.name), dict.fromkeys(given.leave_out))
    reference = alone, script_spec(1, **{**choices, "nodes": 1})
    verdicts: list[Verdict] = []
    try:
        [comparison] = compare_jobs(
            reference, [(job, spec)], os.path.basename(job.target), hints, given.report, verdicts.append
        )
    except WorldSkipped as lack:
        raise UsageError(str(lack)) from None
    except WorldError as error:
        run = f"The run on {spec.size} ranks" if len(error.outcomes) > 1 else "A run on one rank"
        print(f"\n{run} failed, so nothing was compared.\n{error}", file=sys.stderr)
        if error.outcomes:
            print(verdicts[-1].observed.report(), file=sys.stderr)
        return 1
    print(f"\n{explain(comparison)}", flush=True)
    print(max(verdicts, key=lambda run: len(run.outcomes)).observed.report(), file=sys.stderr)
    return 2 if comparison.faults else int(comparison.differs)
