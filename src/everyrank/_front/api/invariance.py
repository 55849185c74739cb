"""`assert_size_invariant`: the distributed program computes what one process does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from everyrank._core.model.errors import UsageError, WorldError, WorldSkipped, warn_without_raising
from everyrank._core.model.outcomes import Status
from everyrank._front.api import run_context
from everyrank._front.api.run import error_of, run_job
from everyrank._front.api.specs import make_spec
from everyrank._launch.engines.runner import function_job
from everyrank._rank.worker import world


def assert_size_invariant(
    fn: Callable[..., object],
    sizes: Iterable[int | Literal["all"]] = (1, 2, 4),
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    **keywords: Any,
) -> None:
    """Runs ``fn(world)`` at each size, and fails unless its records and rank 0's result are the same.

    The smallest size is the reference. `args` and `kwargs` go to `fn`, after the world. `rtol`, `atol` and
    `equal_nan` are those of `torch.testing.assert_close`, and the other keywords those of `run`.
    What could not be compared is shown as a `UserWarning`, which no filter turns into an error.
    """
    __tracebackhide__ = True
    from everyrank._rank.assertions import divergence, recording
    from everyrank._rank.assertions.distance import Tolerance

    check_call("assert_size_invariant", [fn], sizes, args)
    tolerance = Tolerance(rtol, atol, equal_nan)
    defaults = run_context.current().defaults
    specs = {spec.size: spec for spec in (make_spec(size, defaults, **keywords) for size in sizes)}
    if len(specs) < 2:
        raise UsageError(f"Give at least two different sizes to compare, such as (1, 2), not {tuple(specs)}.")
    job = function_job(recording.recorded, (fn, tuple(args), dict(kwargs or {})), None)
    worlds: dict[int, divergence.Records] = {}
    for size in sorted(specs):
        try:
            # Seeds derive from the name and the rank, so rank 0's is the same at every size.
            verdict = run_job(job, specs[size], getattr(fn, "__qualname__", type(fn).__qualname__))
            if verdict.status is not Status.PASSED:
                raise error_of(verdict)
        except (WorldError, WorldSkipped, UsageError):
            # A skip, above all, must not hide what the smaller sizes have shown.
            if worlds:
                divergence.compare(worlds, tolerance)
            raise
        worlds[size] = divergence.Records([outcome.result for outcome in verdict.outcomes])
        del verdict  # Freed before the next size runs, since it holds every rank's records.
        if len(worlds) == 1:
            divergence.require_values(worlds[size].entries.values())
    divergence.compare(worlds, tolerance)
    for doubt in divergence.doubts(worlds, tolerance):
        warn_without_raising(f"assert_size_invariant: {doubt}", stacklevel=2)


def check_call(name: str, functions: Iterable[object], sizes: object, args: object) -> None:
    """For the assertions that run a function at several sizes."""
    __tracebackhide__ = True
    if world.joined is not None:
        raise UsageError(
            f"{name}() starts worlds of its own, so call it outside ranks. "
            "Remove @pytest.mark.ranks from the test."
        )
    for fn in functions:
        if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise UsageError(f"{name}() takes a function of the world without `yield`, not {fn!r}.")
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise UsageError(f"sizes must be several numbers of ranks, such as (1, 2, 4), not {sizes!r}.")
    if not isinstance(args, list | tuple):
        raise UsageError(f"args must be a tuple, not {type(args).__name__}. For one, write args=(value,).")
