"""Keeps the ranks of a hypothesis test on the same example."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import pytest


@contextmanager
def in_step(item: pytest.Function, seed: int) -> Iterator[None]:
    """One shared seed, and nothing that a rank would do alone: no database, deadline or shrinking."""
    if "hypothesis" not in sys.modules:
        yield
        return
    hypothesis: Any = sys.modules["hypothesis"]

    def lockstep(settings: Any) -> Any:
        phases = [phase for phase in settings.phases if phase.name in ("explicit", "generate")]
        checks = [*settings.suppress_health_check, hypothesis.HealthCheck.too_slow]
        return hypothesis.settings(
            settings,
            database=None,
            deadline=None,
            phases=phases,
            report_multiple_bugs=False,
            suppress_health_check=checks,
        )

    with ExitStack() as undo:
        if hypothesis.core.global_force_seed is None:
            undo.enter_context(mock.patch.object(hypothesis.core, "global_force_seed", seed))
        test: Any = item.function
        if hypothesis.is_hypothesis_test(test) and hasattr(test, "_hypothesis_internal_use_settings"):
            # Decorators copy these attributes outwards, and hypothesis reads those of its own wrapper.
            while hasattr(getattr(test, "__wrapped__", None), "hypothesis"):
                test = test.__wrapped__
            settings = lockstep(test._hypothesis_internal_use_settings)
            undo.enter_context(mock.patch.object(test, "_hypothesis_internal_use_settings", settings))
            undo.enter_context(
                mock.patch.object(test.hypothesis, "inner_test", _failing_once(test.hypothesis.inner_test))
            )
        elif isinstance(getattr(item.cls, "settings", None), hypothesis.settings):
            undo.enter_context(mock.patch.object(item.cls, "settings", lockstep(item.cls.settings)))
        yield


def _failing_once(body: Any) -> Any:
    """hypothesis replays a failure before reporting it, and that would meet the peers' next example."""
    if inspect.iscoroutinefunction(body):
        return body
    rejected = sys.modules["hypothesis.errors"].UnsatisfiedAssumption
    failures: list[BaseException] = []

    @functools.wraps(body)
    def once(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not failures:
            try:
                return body(*args, **kwargs)
            except rejected:
                raise
            except (Exception, pytest.fail.Exception) as error:
                failures.append(error)
        raise failures[0]

    return once
