"""The entry point that pytest loads.

Every project that has everyrank installed pays for this module, so it imports little, and never torch.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from everyrank._core.model.options import OPTIONS
from everyrank._core.model.variables import DEBUG, GPU_PROPERTIES, SHARED_GPUS, VIRTUAL_GPUS
from everyrank._front.pytest_plugin import flags, report_properties
from everyrank._launch.launchers.forkserver.hazards import HazardDetector

if TYPE_CHECKING:
    from everyrank._rank.worker.world import World


class _HookSpecs:
    @pytest.hookspec
    def pytest_ranks_setup(self, world: World) -> None:
        """Called in each rank, once it has joined the world and before the test's fixtures."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_HookSpecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.declare(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _give_gpus(early_config, early_config.known_args_namespace)
    _hazard_detector(early_config)


def _give_gpus(config: pytest.Config, options: object) -> None:
    if any(
        getattr(options, option.key, None) is not None
        or variable in os.environ
        or flags.has_key(config, option)
        for option, variable in (
            (OPTIONS["virtual_gpus"], VIRTUAL_GPUS),
            (OPTIONS["shared_gpus"], SHARED_GPUS),
        )
    ):
        from everyrank._front.pytest_plugin import gpu_hooks

        gpu_hooks.register(config, options)


def _hazard_detector(config: pytest.Config) -> HazardDetector:
    if flags.HAZARD_DETECTOR not in config.stash:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            from everyrank._front.pytest_plugin import torchrun_session

            torchrun_session.register(config)
        config.stash[flags.HAZARD_DETECTOR] = HazardDetector()
        config.add_cleanup(config.stash[flags.HAZARD_DETECTOR].close)
    return config.stash[flags.HAZARD_DETECTOR]


def pytest_configure(config: pytest.Config) -> None:
    for line in flags.MARKERS:
        config.addinivalue_line("markers", line)
    if config.pluginmanager.has_plugin(flags.FRESH_SESSION):
        return
    if config.getoption("ranks_debug") or os.environ.get(DEBUG, "") not in ("", "0"):
        from everyrank._core.system import debug_log

        # Now, since pytest does not capture stderr while it configures.
        debug_log.enable()
    # A conftest.py that loads this plugin does so too late for the first hook.
    _give_gpus(config, config.option)
    if flags.any_given(config):
        from everyrank._front.pytest_plugin import settings

        settings.of(config)
    if config.getoption("ranks_fast_spawn") or config.getini("ranks_fast_spawn"):
        from everyrank._front.pytest_plugin import fast_spawn_hooks

        fast_spawn_hooks.register(config)
    if flags.wants_shards(config):
        from everyrank._front.pytest_plugin import shards

        shards.register(config)
    elif config.getoption("xmlpath", None):
        from everyrank._front.pytest_plugin import suite_properties

        suite_properties.register(config)


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Session):
        _hazard_detector(collector.config).look(None)


# The innermost wrapper, so that --lf and the selection by id see the final ids.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    _hazard_detector(collector.config).look(
        None if isinstance(collector, pytest.Session) else str(collector.path)
    )
    if any(map(flags.is_ranked, report.result)):
        from everyrank._front.pytest_plugin import items

        report.result = items.multiplied(report.result)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    _hazard_detector(session.config).close()
    if any(map(flags.is_ranked, session.items)):
        from everyrank._front.pytest_plugin import items

        # A conftest.py may have added the marker since.
        session.items[:] = items.multiplied(session.items, late=True)


def pytest_report_collectionfinish(items: Sequence[pytest.Item]) -> list[str]:
    counts = {
        kind: sum(
            any(mark.kwargs.get(f"{kind}_gpus") for mark in item.iter_markers("ranks")) for item in items
        )
        for kind in GPU_PROPERTIES
    }
    return [
        f"everyrank: {n} of the tests will run on {kind} GPUs of their own" for kind, n in counts.items() if n
    ]


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    expected = "everyrank._front.pytest_plugin.items" in sys.modules or _mentions_us(session)
    # A helper may call `run()` all the same, and must not lose a setting such as `strict`.
    idle = not expected and not flags.any_for_ranks(config)
    # An error in collection is no reason to be idle: xdist's workers run the other tests all the same.
    if idle or config.option.collectonly or not session.items:
        return (yield)
    from everyrank._front.pytest_plugin.session import ranks_session

    with ranks_session(session, fork_now=expected):
        return (yield)


def _mentions_us(session: pytest.Session) -> bool:
    """Whether tests may call `everyrank.run()`, which should then find a fork server ready."""
    if "everyrank._front.api.run" in sys.modules:
        return True
    parents = {item.parent: item for item in session.items if isinstance(item, pytest.Function)}
    modules = (*(item.module for item in parents.values()), *session.config.pluginmanager.get_plugins())
    return any(
        getattr(module, "__dict__", {}).get("everyrank") is sys.modules["everyrank"] for module in modules
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for reports in terminalreporter.stats.values() for report in reports]
    lines = [line for report in reports for line in getattr(report, "everyrank_news", ())]
    if lacking := sum(
        hasattr(report, "everyrank_lacking") for report in terminalreporter.stats.get("skipped", ())
    ):
        tests = "1 test" if lacking == 1 else f"{lacking} tests"
        lines.append(
            f"everyrank: {tests} skipped for a missing device or backend; --ranks-require fails those."
        )
    passed = [r for r in terminalreporter.stats.get("passed", ()) if isinstance(r, pytest.TestReport)]
    lines += report_properties.summarise_hardware(passed)
    report_properties.summarise_advice(reports, terminalreporter)
    for line in dict.fromkeys(lines):
        terminalreporter.write_line(line, yellow=True)
    if totals := report_properties.summarise_observed(reports):
        terminalreporter.write_line(totals)


@pytest.fixture(scope="session")
def world() -> World:
    """This rank's place in the test's world: `rank`, `size`, `device`, `backend` and `group`."""
    __tracebackhide__ = True
    from everyrank._core.model.errors import UsageError
    from everyrank._rank.worker import world as state

    if state.joined is None:
        raise UsageError(
            "The `world` fixture, which `ranks_rpc` uses too, exists only in ranks. "
            "Mark the test with @pytest.mark.ranks(2)."
        )
    return state.joined


@pytest.fixture
def ranks_rpc(world: World) -> Iterator[tuple[str, ...]]:
    """Runs `torch.distributed.rpc` on every rank. Its value is the workers' names, in rank order."""
    __tracebackhide__ = True
    import torch.distributed.rpc

    if not torch.distributed.rpc.is_available():
        pytest.skip("this build of torch has no RPC")
    from everyrank._rank.worker import link, rpc

    own = link.current
    assert own is not None
    yield rpc.start(world, own)
    rpc.stop(own)
