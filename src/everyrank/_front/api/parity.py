"""`assert_parity`: a parallel run computes what one process does, module by module."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from everyrank._core.model.engines import traits_of
from everyrank._core.model.errors import UsageError, own_fault, warn_without_raising
from everyrank._core.model.outcomes import Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api import run_context
from everyrank._front.api.invariance import check_call
from everyrank._front.api.run import error_of, run_job
from everyrank._front.api.specs import make_spec
from everyrank._launch.engines.runner import function_job
from everyrank._rank.worker.job import Job

if TYPE_CHECKING:
    from everyrank._tools.parity.assembly import Hints, Layouts, Names
    from everyrank._tools.parity.pieces import Capture, Perturbation
    from everyrank._tools.parity.results import Comparison


def assert_parity(
    fn: Callable[..., object],
    sizes: Iterable[int | Literal["all"]] = (1, 4),
    *,
    reference: Callable[..., object] | None = None,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    names: Names | None = None,
    layouts: Layouts | None = None,
    report: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> None:
    """Runs ``fn(world)`` at each size, and fails at the first module that differs from a run on one rank.

    That run is of `reference`, if given. `names` and `layouts` say how the ranks name and cut what cannot be
    inferred, `report` is a file for an HTML page, and the other keywords are those of `run`.
    """
    __tracebackhide__ = True
    from everyrank._tools.parity.assembly import Hints
    from everyrank._tools.parity.explanation import explain

    reference_fn = fn if reference is None else reference
    check_call("assert_parity", [fn, reference_fn], sizes, args)
    hints = Hints({} if names is None else names, {} if layouts is None else layouts)
    defaults = dict(run_context.current().defaults)
    if not traits_of(defaults.get("engine")).fresh_processes:
        del defaults["engine"]
    specs = {spec.size: spec for spec in (make_spec(size, defaults, **keywords) for size in sizes)}
    if not all(traits_of(spec.engine).fresh_processes for spec in specs.values()):
        raise UsageError("assert_parity() needs fresh processes for each run. Use the fork or spawn engine.")
    if len(specs) > 1 or reference is None:
        specs.pop(1, None)
    if not specs:
        raise UsageError("Give a size of more than one rank, as in sizes=(1, 4), or a reference.")
    alone = make_spec(1, defaults, **{**keywords, "nodes": 1, "faults": ()})
    comparisons = compare_jobs(
        (function_job(reference_fn, args, kwargs), alone),
        [(function_job(fn, args, kwargs), specs[size]) for size in sorted(specs)],
        getattr(fn, "__qualname__", type(fn).__qualname__),
        hints,
        report,
    )
    if comparisons[-1].faults:
        raise own_fault(explain(comparisons[-1]))
    if comparisons[-1].differs:
        raise AssertionError(explain(comparisons[-1]))
    for comparison in comparisons:
        print(text := explain(comparison))
        if comparison.is_incomplete:
            # pytest hides a passing test's output, and this much must not go unseen.
            warn_without_raising(f"assert_parity: {text}", stacklevel=2)


def compare_jobs(
    alone: tuple[Job, WorldSpec],
    parallel: Sequence[tuple[Job, WorldSpec]],
    name: str,
    hints: Hints,
    report: str | os.PathLike[str] | None,
    after_run: Callable[[Verdict], None] = lambda verdict: None,
) -> list[Comparison]:
    """Stops after the first that differs. All have one name, from which the ranks' seeds derive."""
    __tracebackhide__ = True
    from everyrank._tools.parity.capture_folder import capture_folder
    from everyrank._tools.parity.captured_job import CapturedJob
    from everyrank._tools.parity.comparison import compare_runs
    from everyrank._tools.parity.error_plot import plot_page
    from everyrank._tools.parity.several_ranks import compare_with_ranks
    from everyrank._tools.parity.traffic import explain_traffic

    if report is not None and (
        not isinstance(report, str | os.PathLike) or Path(report).is_dir() or not Path(report).parent.is_dir()
    ):
        raise UsageError(f"The report must be a file in a folder that exists, not {report!r}.")
    with capture_folder() as folder:

        def capture(job: Job, spec: WorldSpec, perturbation: Perturbation | None = None) -> list[Capture]:
            __tracebackhide__ = True
            captured = CapturedJob(job, folder, perturbation)
            after_run(verdict := run_job(captured, spec, name))
            if verdict.status is not Status.PASSED:
                raise error_of(verdict)
            return captured.captures(spec.size)

        runs = (capture(job, spec) for job, spec in parallel)
        if alone[1].size == 1:
            comparisons = list(compare_runs(lambda change: capture(*alone, change)[0], runs, hints, folder))
        else:
            [captures], wanted = runs, capture(*alone)
            comparison = compare_with_ranks(
                wanted, lambda change: capture(*alone, change), captures, hints, folder
            )
            comparison.reference = "the reference"
            if len(wanted) == len(captures):
                comparison.traffic = explain_traffic(wanted, captures)
            comparisons = [comparison]
    if report is not None:
        Path(report).write_text(plot_page(comparisons), "utf-8", "backslashreplace")
    return comparisons
