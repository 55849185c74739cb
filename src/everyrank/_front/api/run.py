"""`everyrank.run()`: a function on every rank, with or without pytest."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from everyrank._core.model import errors
from everyrank._core.model.outcomes import Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api import run_context
from everyrank._front.api.keywords import Keywords
from everyrank._front.api.specs import make_spec
from everyrank._launch.engines.runner import function_job
from everyrank._rank import platform
from everyrank._rank.worker.job import Job
from everyrank._rules.report.verdict import render, skip_reason

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

_ERRORS = {
    Status.FAILED: errors.RankFailedError,
    Status.CRASHED: errors.RankCrashedError,
    Status.TIMED_OUT: errors.WorldTimeoutError,
}


def run(
    fn: Callable[..., Coroutine[Any, Any, T]] | Callable[..., T],
    size: int | Literal["all"],
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **keywords: Unpack[Keywords],
) -> list[T]:
    """Calls ``fn(world, *args, **kwargs)`` on every rank, and returns the results in rank order.

    Takes the marker's keywords, and ``seed``, ``hash_seeds``, ``schedule``, ``require`` and ``trace``. The
    ranks' output is passed on, each line with its rank. Raises a `WorldError` unless every rank returns.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise errors.UsageError(f"run() takes a function and then the number of ranks, not {fn!r}.")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise errors.UsageError(f"Calling {fn.__name__} would not run its body. Remove its `yield`.")
    if not isinstance(args, list | tuple):
        raise errors.UsageError(
            f"args must be a tuple, not {type(args).__name__}. For one, write args=(value,)."
        )
    spec = make_spec(size, run_context.current().defaults, **keywords)
    verdict = run_job(
        function_job(fn, args, kwargs), spec, getattr(fn, "__qualname__", type(fn).__qualname__)
    )
    if verdict.status is not Status.PASSED:
        raise error_of(verdict)
    return [outcome.result for outcome in verdict.outcomes]


def run_job(
    job: Job,
    spec: WorldSpec,
    name: str,
    *,
    explain_interrupt: bool = False,
    renew: Callable[[], Job] | None = None,
) -> Verdict:
    """Runs it with the output passed on and the warnings issued. Raises only if the machine cannot run it."""
    __tracebackhide__ = True
    with errors.own_faults():
        lack = platform.missing(spec)
    if lack is not None:
        raise errors.UsageError(required(lack)) if spec.require else errors.WorldSkipped(lack)
    here = run_context.current()
    echo = (lambda text: print(text, end="", flush=True)), (lambda text: print(text, end="", file=sys.stderr))
    listener = replace(here.listener(), echo=echo, explain_interrupt=explain_interrupt)
    verdict = here.runner.run(job, spec, name, listener, renew=renew)
    if verdict.status is Status.PASSED:
        for finding in verdict.findings:
            warnings.warn(errors.FindingWarning(finding), stacklevel=3)
    return verdict


def required(lack: str) -> str:
    return f"{lack.rstrip('.')}. That would skip the test, which --ranks-require forbids."


def error_of(verdict: Verdict) -> Exception:
    if verdict.status is Status.SKIPPED:
        return errors.WorldSkipped(skip_reason(verdict))
    error = _ERRORS[verdict.status](render(verdict), verdict.outcomes, verdict.findings)
    error._inexcusable = verdict.inexcusable
    if verdict.causes:
        error.__cause__ = verdict.causes[0].exception
    return error


def is_expected(verdict: Verdict, raises: Any = None) -> bool:
    """Whether `xfail(raises=raises)` covers every cause. A crash or a timeout must be expected by name."""
    if verdict.inexcusable:
        return False
    named = raises if isinstance(raises, tuple) else (raises,)
    ours = tuple(kind for kind in named if isinstance(kind, type) and issubclass(kind, errors.WorldError))
    if isinstance(error_of(verdict), ours):
        return True
    if any(cause.status is not Status.FAILED for cause in verdict.causes):
        return False
    if raises is None:
        return True
    found = not verdict.causes or any(finding.grade == "error" for finding in verdict.findings)
    raised = [error_of(verdict)] if found else [cause.exception for cause in verdict.causes]
    if isinstance(raises, type | tuple):
        return all(isinstance(error, raises) for error in raised)
    return all(raises.matches(error) for error in raised)
