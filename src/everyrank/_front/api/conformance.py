"""`suite` and `repeat`, which `everyrank.conformance` exports."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Iterable, Sequence

from everyrank._core.model.engines import ENGINES, traits_of
from everyrank._core.model.errors import UsageError, WorldSkipped
from everyrank._core.model.options import checked
from everyrank._core.model.outcomes import Status
from everyrank._front.api import run_context
from everyrank._front.api.run import error_of, required
from everyrank._front.api.specs import make_spec
from everyrank._rank import platform
from everyrank._tools.conform import driver
from everyrank._tools.conform.catalogue import catalogue
from everyrank._tools.conform.gaps import parse_gaps
from everyrank._tools.conform.selectors import Index
from everyrank._tools.conform.suite import build
from everyrank._tools.conform.target import LIMIT, SIZES, Target, check_limit, check_sizes, load

# The rest, such as an engine that keeps or simulates its ranks, would change what is being tested.
_SETTINGS = ("backend", "device", "env", "require", "share_devices", "shared_gpus")


def suite(
    backend: str | None = None,
    *,
    gaps: Iterable[str] = (),
    device: str | None = None,
    ranks: Sequence[int] = SIZES,
    timeout: float = LIMIT,
    share_devices: bool | None = None,
    engine: str | None = None,
    imports: Sequence[str] = (),
) -> type[unittest.TestCase]:
    """A class with a test for each operation and world size. Assign it to a name in a test module.

    A test fails if a case is not supported and no gap says so, or if a gap has closed. A gap is a grade and
    the words of its cases: ``"unsupported: all_reduce|reduce int16"``. `timeout` is the seconds for one case.
    `imports` names modules that register the backend.
    """
    choices = {"backend": backend, "device": device, "share_devices": share_devices, "engine": engine}
    checked((), choices)
    check_limit(timeout)
    tests = build(
        check_sizes(ranks),
        parse_gaps(gaps),
        lambda size: _runnable(target_of(size, timeout, imports, **choices)),
    )
    tests.__module__ = sys._getframe(1).f_globals["__name__"]
    return tests


def repeat(
    case: str,
    *,
    backend: str | None = None,
    device: str | None = None,
    timeout: float = LIMIT,
    share_devices: bool | None = None,
    shared_gpus: int | None = None,
    engine: str | None = None,
    imports: Sequence[str] = (),
) -> None:
    """Runs the one case with this id, and raises a `WorldError` unless it is supported."""
    __tracebackhide__ = True
    sizes = [int(word[5:]) for word in case.split() if word.startswith("ranks") and word[5:].isdecimal()]
    if len(sizes) != 1:
        raise UsageError(f"{case!r} must name one world size, such as ranks2.")
    index = Index([*catalogue(check_sizes(sizes)), *driver.bounds(sizes[0])])
    index.check(case)
    found = sorted(index.select(case), key=lambda each: each.id)
    if len(found) > 1:
        raise UsageError(f"{case!r} names {len(found)} cases. Give a whole id, such as {found[0].id!r}.")
    choices = {"backend": backend, "device": device, "share_devices": share_devices, "engine": engine}
    target = _runnable(target_of(sizes[0], timeout, imports, shared_gpus=shared_gpus, **choices))
    verdict = driver.run_alone(target, found[0])
    if verdict.status is not Status.PASSED:
        raise error_of(verdict)


def target_of(size: int, timeout: float, imports: Sequence[str], **choices: object) -> Target:
    """`choices` are keywords of the marker, and None is no choice."""
    check_sizes([size])
    check_limit(timeout)
    if any(traits.keeps_ranks and name == choices.get("engine") for name, traits in ENGINES.items()):
        raise UsageError(
            "The cases already share their worlds, and need fresh ones. "
            f"Leave out the {choices['engine']} engine."
        )
    load(imports)
    here = run_context.current()
    defaults = {name: value for name, value in here.defaults.items() if name in _SETTINGS}
    if traits_of(here.defaults.get("engine")).start == "spawn":
        defaults["engine"] = here.defaults["engine"]
    return Target(make_spec(size, defaults, check="off", **choices), here.runner, timeout, tuple(imports))


def _runnable(target: Target) -> Target:
    if (lack := platform.missing(target.spec)) is not None:
        raise UsageError(required(lack)) if target.spec.require else WorldSkipped(lack)
    return target
