"""What we know of torch's launchers and test classes. It imports none of them: that changes torch's flags."""

from __future__ import annotations

import functools
import re
import sys
import time
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from everyrank._core.compat.declarations import uses

_COMMON = "torch.testing._internal.common_distributed"
_AGENT = "torch.distributed.elastic.agent.server.api"
_RENDEZVOUS = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"

# Polling loops whose deadline is a time on the clock, so shortening their sleeps changes nothing.
_POLLS = {
    _COMMON: ("_join_processes",),
    _AGENT: ("_invoke_run",),
    "torch.distributed.elastic.rendezvous.utils": ("_delay",),
    "torch.testing._internal.dist_utils": ("wait_until_pending_futures_and_users_flushed",),
    "torch.testing._internal.distributed.distributed_test": ("sync",),
}
SLOW_MODULES = (*_POLLS, _RENDEZVOUS)
_POLL_SECONDS = 0.004

_HELPER_THREAD = re.compile(
    r'/common_distributed\.py", line \d+ in _event_listener$'
    r'|/strategies/launchers/subprocess_script\.py", line \d+ in run$'
    r'|/fast_spawn/unlisted_thread\.py"',
    re.MULTILINE,
)
_PLUMBING = re.compile(
    r'^  File ".*/(multiprocessing/(process|spawn|context|popen_fork|api|errors/__init__)'
    r'|testing/_internal/common_\w+)\.py".*\n',
    re.MULTILINE,
)
_THREAD_START = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)


class _FastPollingTime:
    """Stands in for `time` in one module."""

    def __init__(self, functions: Collection[str]) -> None:
        self._functions = functions

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    def sleep(self, seconds: float) -> None:
        caller = sys._getframe(1)
        polls = caller.f_code.co_name in self._functions
        if polls and caller.f_code.co_name == "_delay":
            # Only the pause that keeps many nodes from arriving at once.
            polls = caller.f_back is not None and caller.f_back.f_code.co_name == "next_rendezvous"
        time.sleep(min(seconds, _POLL_SECONDS) if polls else seconds)


def _method_name(depth: int = 2) -> str:
    return sys._getframe(depth).f_code.co_name


@uses("torch.distributed.elastic.rendezvous.utils._delay", f"{_RENDEZVOUS}.get_method_name")
def hasten() -> None:
    """Shortens the idle time of those of `SLOW_MODULES` that are loaded."""
    # torch's own searches every loaded module for each event's name, which is half of a forked launch.
    if (rendezvous := sys.modules.get(_RENDEZVOUS)) is not None:
        vars(rendezvous)["get_method_name"] = _method_name
    for name, functions in _POLLS.items():
        module: Any = sys.modules.get(name)
        if getattr(module, "time", None) is time:
            module.time = _FastPollingTime(functions)


@uses(
    f"{_COMMON}.MultiProcessTestCase._check_return_codes",
    "torch.testing._internal.common_utils.TestCase._testMethodName",
)
def hear_of_overlooked(tell: Callable[[int, Any], None]) -> None:
    """MultiProcessTestCase judges by rank 0's exit code. `tell` gets each rank whose failure it misses."""
    module = sys.modules.get(_COMMON)
    case: Any = getattr(module, "MultiProcessTestCase", None)
    if module is None or not hasattr(case, "_check_return_codes"):
        return
    judge = getattr(case._check_return_codes, "_everyrank_original", case._check_return_codes)

    @functools.wraps(judge)
    def check(self: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        judge(self, *args, **kwargs)
        # Older versions of torch pass no function, and list the tests by name.
        excused = [
            *getattr(self, "skip_return_code_checks", ()),
            *getattr(self, "special_return_code_checks", ()),
        ]
        if any(test in args or getattr(test, "__name__", None) == self._testMethodName for test in excused):
            return
        fine = {0, *(skip.exit_code for skip in module.TEST_SKIPS.values())}
        for rank, process in enumerate(self.processes):
            if process.exitcode not in fine:
                tell(rank, process)

    check._everyrank_original = judge  # type: ignore[attr-defined]
    case._check_return_codes = check


def restore() -> None:
    for name in _POLLS:
        module: Any = sys.modules.get(name)
        if isinstance(getattr(module, "time", None), _FastPollingTime):
            module.time = time
    case: Any = getattr(sys.modules.get(_COMMON), "MultiProcessTestCase", None)
    if judge := getattr(getattr(case, "_check_return_codes", None), "_everyrank_original", None):
        case._check_return_codes = judge


def without_helper_threads(dump: str) -> str:
    """MultiProcessTestCase's listener, Lightning's observer and the monitor's threads make no call."""
    return "".join(thread for thread in _THREAD_START.split(dump) if not _HELPER_THREAD.search(thread))


@uses(f"{_COMMON}.MultiProcessTestCase._join_processes", f"{_AGENT}.SimpleElasticAgent._invoke_run")
def awaits_all_ranks(frame: FrameType) -> bool:
    """Whether this is a launcher that will not let the test pass until every rank has ended."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place == ("torch.multiprocessing.spawn", "join"):
        return frame.f_locals.get("timeout") is None
    return place in ((_COMMON, "_join_processes"), (_AGENT, "_invoke_run"))


def without_plumbing(dump: str) -> str:
    """Leaves out the frames that lead from the start of a process to its target."""
    return _PLUMBING.sub("", without_helper_threads(dump))
