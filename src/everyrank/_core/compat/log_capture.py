"""Makes pytest's log capture cheap in a process that has imported torch.

Six times a test, pytest 9 visits every logger and gives its handler to those that do not propagate. torch has
hundreds: that is a third of a pooled test's time, and in a forked rank each visit copies a page.
"""

from __future__ import annotations

import functools
import logging
import os
from typing import Any

from _pytest import logging as pytest_logging

from everyrank._core.compat.declarations import uses
from everyrank._core.system import patching

uses("_pytest.logging.catching_logs")
uses("_pytest.logging.catching_logs.attached_loggers", since=(9, 1))
_REACHES_EVERY_LOGGER = hasattr(pytest_logging.catching_logs, "attached_loggers")


def speed_up() -> None:
    if _REACHES_EVERY_LOGGER:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=lambda: _others(len(logging.root.manager.loggerDict)))
        patching.replace(pytest_logging, "catching_logs", _CatchingLogs)


@functools.lru_cache(maxsize=1)
def _others(count: int) -> list[logging.Logger]:
    """The loggers that are not torch's, cached until their `count` changes. torch's get a lasting relay."""
    others = []
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if not isinstance(logger, logging.Logger):
            continue
        if name.partition(".")[0] not in ("torch", "functorch"):
            others.append(logger)
        # torch takes a handler on its trace as a request to write one.
        elif not logger.propagate and name != "torch.__trace":
            logger.addHandler(relay(logger))
    return others


@functools.cache
def relay(logger: logging.Logger) -> logging.Handler:
    """Hands a logger's records to those handlers of pytest's that the root logger has at the time."""

    class RelayHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            for handler in () if logger.propagate else logging.root.handlers:
                if type(handler).__module__ == pytest_logging.__name__ and record.levelno >= handler.level:
                    handler.handle(record)

    return RelayHandler()


class _CatchingLogs(pytest_logging.catching_logs):  # type: ignore[type-arg]
    def __enter__(self) -> Any:
        root = logging.root
        apart = [logger for logger in _others(len(root.manager.loggerDict)) if not logger.propagate]
        self.attached_loggers += [root, *apart]
        for logger in self.attached_loggers:
            logger.addHandler(self.handler)
        if self.level is not None:
            self.handler.setLevel(self.level)
            self.orig_level = root.level
            root.setLevel(min(root.level, self.level))
        return self.handler
