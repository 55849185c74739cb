"""`assert_resumes`: a run that is stopped and restarted is the same run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from everyrank._core.model.engines import traits_of
from everyrank._core.model.errors import UsageError, WorldError
from everyrank._core.model.outcomes import Status
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api import run_context
from everyrank._front.api.invariance import check_call
from everyrank._front.api.run import error_of, run_job
from everyrank._front.api.specs import make_spec
from everyrank._launch.engines.runner import function_job
from everyrank._rank.worker.job import Job

if TYPE_CHECKING:
    from everyrank._tools.resume.trial import Launch


def assert_resumes(
    fn: Callable[..., object],
    size: int | Literal["all"],
    *,
    stop_at: int | None = None,
    again_size: int | Literal["all"] | None = None,
    leave_out: str | Sequence[str] = (),
    kill_in_save: bool = False,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **keywords: Any,
) -> None:
    """Fails unless ``fn(world, folder)``, killed and started again, goes on as if it had never been stopped.

    `fn` saves in `folder`, and resumes from what it finds there. It is killed after `stop_at` steps, or half,
    and restarts on `again_size` ranks. `leave_out` is what need not be restored, and `kill_in_save` also
    tries each point of the second save. The other keywords are those of `run`.
    """
    __tracebackhide__ = True
    from everyrank._tools.resume.trial import Plan, try_resuming

    check_call("assert_resumes", [fn], (), args)
    words = [leave_out] if isinstance(leave_out, str) else leave_out
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise UsageError(f'leave_out must be a word or a list of words, such as ["data"], not {leave_out!r}.')
    if stop_at is not None and (type(stop_at) is not int or stop_at < 1):
        raise UsageError(f"stop_at must be a number of steps, at least 1, not {stop_at!r}.")
    if not isinstance(kill_in_save, bool):
        raise UsageError(f"kill_in_save must be True or False, not {kill_in_save!r}.")
    defaults = dict(run_context.current().defaults)
    if not traits_of(defaults.get("engine")).fresh_processes:
        del defaults["engine"]
    spec = make_spec(size, defaults, **keywords)
    if not traits_of(spec.engine).fresh_processes:
        raise UsageError("assert_resumes() needs fresh processes for each run. Use the fork or spawn engine.")
    again = spec if again_size is None else make_spec(again_size, defaults, **keywords)

    def program(folder: Path) -> Job:
        return function_job(fn, (folder, *args), kwargs)

    plan = Plan(program, None, program, spec, again, stop_at, words, kill_in_save)
    agrees, report = try_resuming(plan, launcher(getattr(fn, "__qualname__", type(fn).__qualname__)))
    if not agrees:
        raise AssertionError(report)
    print(report)


def launcher(name: str) -> Launch:
    """All runs have one name, from which the ranks' seeds derive."""

    def launch(job: Job, spec: WorldSpec, title: str, renew: Callable[[], Job]) -> WorldError | None:
        __tracebackhide__ = True
        print(f"everyrank: {title}", file=sys.stderr, flush=True)
        verdict = run_job(job, spec, name, renew=renew)
        failure = None if verdict.status is Status.PASSED else error_of(verdict)
        if failure is None or isinstance(failure, WorldError):
            return failure
        raise failure

    return launch
