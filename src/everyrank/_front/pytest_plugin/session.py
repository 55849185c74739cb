"""What lives as long as the test loop: the fork servers, and the plugin that hands tests to them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import pytest

from everyrank._core.model.engines import traits_of
from everyrank._core.model.errors import UsageError
from everyrank._core.system import oscalls
from everyrank._core.system.debug_log import log
from everyrank._front.api import run_context
from everyrank._front.pytest_plugin import item_job, settings
from everyrank._front.pytest_plugin.dispatcher import Dispatcher
from everyrank._front.pytest_plugin.flags import HAZARD_DETECTOR
from everyrank._front.pytest_plugin.fresh_session import Recipe
from everyrank._front.pytest_plugin.items import RANKED, choices
from everyrank._launch.engines.runner import Runner
from everyrank._launch.launchers.forkserver import preloading
from everyrank._launch.launchers.forkserver.client import ForkServer
from everyrank._launch.launchers.forkserver.hazards import Hazard
from everyrank._launch.launchers.selection import Launchers
from everyrank._rules.report.verdict import render

if TYPE_CHECKING:
    from everyrank._front.pytest_plugin.torchrun_session import Role


@contextmanager
def ranks_session(session: pytest.Session, *, fork_now: bool) -> Iterator[None]:
    """Without `fork_now`, no fork server starts until a test asks for ranks."""
    config = session.config
    role: Role | None = config.pluginmanager.get_plugin("everyrank-cluster")
    if role is not None and not role.starts_ranks:
        yield
        return
    chosen = settings.of(config)
    recipe = Recipe.of(config)
    ranked = [item for item in session.items if RANKED in item.stash]
    files = list(dict.fromkeys(str(item.path) for item in ranked))

    def warm_up_for(wanted: Callable[[str], bool], lenient: bool) -> item_job.FreshWarmUp:
        allowed = None if lenient else chosen.allowed_readers
        return item_job.FreshWarmUp(recipe, tuple(filter(wanted, files)), chosen.preload, allowed)

    # Forked before any test has run, and before the dispatcher is a plugin.
    hazards = config.stash[HAZARD_DETECTOR].hazards(chosen.allowed_readers)
    for hazard in hazards:
        log.debug("hazard in %s: %s", hazard.path or "every file", hazard.reason)
    first = _fork_server(session, ranked, hazards) if fork_now else None
    dispatcher = Dispatcher(session, recipe)
    make = partial(Launchers, warm_up_for, hazards=hazards, first=first)
    engines = make(dispatcher.tell) if role is None else role.engines(make, dispatcher.tell, recipe)
    runner = dispatcher.runner = Runner(engines)
    config.pluginmanager.register(dispatcher, "everyrank-dispatcher")
    run_context.stack.append(run_context.RunContext(runner, chosen.defaults, dispatcher.listener))
    try:
        yield
    finally:
        run_context.stack.pop()
        runner.close()
        for verdict in runner.late_failures:
            dispatcher.report_late_failure(render(verdict))


def _fork_server(
    session: pytest.Session, ranked: list[pytest.Item], hazards: list[Hazard]
) -> ForkServer | None:
    """A copy of this process is the quickest fork server, if it is safe and some test will use it."""
    defaults = settings.of(session.config).defaults
    starts = {traits_of(_engine(item, defaults.get("engine"))).start for item in ranked}
    unsafe = any(hazard.kind != "read" or "fork" not in starts for hazard in hazards)
    useless = starts == {"spawn"} or defaults.get("hash_seeds", 1) > 1
    if not oscalls.LINUX or unsafe or useless or preloading.stop_openmp():
        return None
    # For a single small test the ranks can import what it needs side by side, and nothing that it does not.
    variant = ranked[0].stash[RANKED].variant if len(session.items) == len(ranked) == 1 else None
    alone = variant is not None and variant.size in (1, 2) and not settings.of(session.config).explore
    return ForkServer.forked(partial(_warm_copy, session, os.getpid(), () if alone else preloading.LAZY))


def _engine(item: pytest.Item, default: str | None) -> str | None:
    assert isinstance(item, pytest.Function)
    try:
        engine: str | None = choices(item).get("engine", default)
    except UsageError:
        return default
    return engine


def _warm_copy(session: pytest.Session, original: int, lazy: tuple[str, ...]) -> list[Hazard]:
    chosen = settings.of(session.config)
    item_job.adopt(session, copy_of=original)
    sources = {str(item.path) for item in session.items}
    return preloading.warm_for_ranks(lazy, chosen.preload, chosen.allowed_readers, sources)
