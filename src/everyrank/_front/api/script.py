"""`everyrank.run_script()`: a whole program on every rank, as torchrun would start it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, Literal

from everyrank._core.model.engines import ENGINES, SCRIPT_ENGINES
from everyrank._core.model.errors import UsageError
from everyrank._core.model.outcomes import Outcome, Status
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api import run_context
from everyrank._front.api.run import error_of, run_job
from everyrank._front.api.specs import make_spec, own_gpus
from everyrank._rank.worker.script_job import ScriptJob


def run_script(
    path: str | os.PathLike[str],
    size: int | Literal["all"],
    *,
    args: Sequence[str | os.PathLike[str]] = (),
    module: bool = False,
    **keywords: Any,
) -> list[Outcome]:
    """Runs ``python path *args`` on every rank, and returns each rank's `stdout` and `stderr`, in rank order.

    With ``module=True``, `path` is a module's name, as after ``python -m``. The script makes its own process
    group. Takes the keywords of `run`, and raises a subclass of `WorldError` unless every rank succeeds.
    """
    __tracebackhide__ = True
    job = script_job(path, args, module=module)
    verdict = run_job(job, script_spec(size, **keywords), os.path.basename(job.target))
    if verdict.status is not Status.PASSED:
        raise error_of(verdict)
    return list(verdict.outcomes)


def script_spec(size: object, **keywords: Any) -> WorldSpec:
    if keywords.get("engine") in [name for name in ENGINES if name not in SCRIPT_ENGINES]:
        raise UsageError(
            f"A script needs processes of its own, which the {keywords['engine']} engine does not give. "
            f"Use {' or '.join(SCRIPT_ENGINES)}."
        )
    # These defaults are for tests whose group we make.
    defaults = {**run_context.current().defaults, "init": False, "script": True}
    if own_gpus(keywords):
        # torchrun starts any number of ranks, and it is for the script to give each a device.
        defaults["share_devices"] = True
    if defaults.get("engine") not in SCRIPT_ENGINES:
        defaults.pop("engine", None)
    return make_spec(size, defaults, **keywords)


def script_job(path: object, args: object, *, module: bool) -> ScriptJob:
    target = _text(path, "The script")
    if not isinstance(args, list | tuple):
        raise UsageError(f'args must be a list of words, such as ["--epochs", "2"], not {args!r}.')
    if module:
        package = target.partition(".")[0]
        if not package or not (
            package in sys.modules or PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)
        ):
            raise UsageError(f"There is no module {target!r} in {os.getcwd()} or on the import path.")
    elif not os.path.isfile(target) and not os.path.isfile(os.path.join(target, "__main__.py")):
        hint = "" if target.endswith(".py") or os.sep in target else " For a module, use -m or module=True."
        raise UsageError(f"There is no script at {os.path.abspath(target)}.{hint}")
    return ScriptJob(target, tuple(_text(word, "Each of args") for word in args), module)


def _text(given: object, what: str) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise UsageError(f"{what} must be a string or a path, not {given!r}.")
    return text
