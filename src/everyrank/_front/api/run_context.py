"""What a running pytest shares with `run()` and `run_script()`: its fork servers and its settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from everyrank._launch.supervisor.listener import Listener

if TYPE_CHECKING:
    from everyrank._launch.engines.runner import Runner


@dataclass(frozen=True)
class RunContext:
    runner: Runner
    defaults: Mapping[str, Any]
    listener: Callable[[], Listener]
    """For a job that starts now."""
    pid: int = field(default_factory=os.getpid)
    """A forked rank inherits the stack, and must not use its supervisor's fork servers."""


stack: list[RunContext] = []


def current() -> RunContext:
    if stack and stack[-1].pid == os.getpid():
        return stack[-1]
    from everyrank._launch.engines.runner import shared_runner, tell_once

    return RunContext(shared_runner(), {}, lambda: Listener(tell=tell_once))
