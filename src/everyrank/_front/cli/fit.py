"""`everyrank fit`: says whether a script fits in the GPUs' memory, at its real size, with no GPU."""

from __future__ import annotations

import os
import re
import shlex
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from everyrank._core.model.errors import FindingWarning, UsageError, WorldSkipped
from everyrank._core.model.options import At
from everyrank._front.api.fit import predict
from everyrank._front.api.script import script_job, script_spec
from everyrank._front.cli.arguments import ScriptParser

_STATUS = {"fits": 0, "does not fit": 1, "hangs": 1, "unknown": 2}


def _parser() -> ScriptParser:
    parser = ScriptParser(
        At.FIT,
        "Run a script on virtual GPUs without computing its large tensors, and say whether it fits in their "
        "memory. Each node has 8 GPUs, or as many as there are ranks.",
        size=(1, "the number of ranks of the real run"),
    )
    add = parser.add_argument
    add("--steps", type=int, default=3, metavar="N", help="stop after so many optimizer steps (3)")
    add("--run-ranks", metavar="RANKS", help="of more than 8 ranks, run these too, as in 1,8-11 or all")
    add("--json", type=Path, metavar="FILE", help="write the prediction there as JSON")
    add("--report", type=Path, metavar="FILE", help="write a page there that plots memory over the steps")
    return parser


def main(argv: Sequence[str]) -> int:
    """0 if every rank fits, 1 if one does not or the ranks would hang, and 2 if it could not tell."""
    parser = _parser()
    given = parser.read(argv)
    job = script_job(given.command[0], given.command[1:], module=given.module)
    for path in filter(None, (given.json, given.report)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"{path} cannot be written. Name a file in a folder that exists.")
    name, ranks = os.path.basename(job.target), _ranks(given.run_ranks)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FindingWarning)
            spec_of = partial(script_spec, 1)
            prediction = predict(job, name, spec_of, given.size, given.steps, ranks, parser.choices(given))
    except WorldSkipped as lack:
        raise UsageError(str(lack)) from None

    from everyrank._tools.fit import document, page, report

    if prediction.answer in ("fits", "does not fit"):
        for finding in prediction.verdict.findings:
            print(f"\nWarning: {finding}", file=sys.stderr)
    print(f"\n{report.render(prediction)}")
    if given.json:
        given.json.write_text(document.render(prediction), "utf-8")
    if given.report:
        given.report.write_text(page.render(prediction, shlex.join(given.command)), "utf-8", "replace")
    return _STATUS[prediction.answer]


def _ranks(text: str | None) -> object:
    if text is None or text == "all":
        return text or ()
    if not re.fullmatch(r"\d{1,7}(-\d{1,7})?(,\d{1,7}(-\d{1,7})?)*", text):
        raise UsageError(f"--run-ranks must be `all`, or ranks as in 1,8-11, not {text!r}.")
    spans = [sorted(map(int, part.split("-"))) for part in text.split(",")]
    return [rank for span in spans for rank in range(span[0], span[-1] + 1)]
