"""Keeps the loggers of hidden modules as they would be if those had not been imported yet."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from everyrank._core.system import hidden_modules, patching
from everyrank._launch.launchers.forkserver.observation import Observation

Function = Callable[..., Any]

_makers: dict[str, str] = {}
"""The module whose import has made each logger."""


@contextmanager
def watching(running: Callable[[], list[Observation]]) -> Iterator[None]:
    """Tells the import that is `running`, if any, of its levels and handlers. Then puts levels back."""
    before: dict[logging.Logger, int] = {}

    def around_level(original: Function) -> Function:
        def set_level(logger: logging.Logger, level: int | str) -> None:
            before.setdefault(logger, logger.level)
            original(logger, level)
            for seen in running():
                seen.levels[logger] = logger.level

        return set_level

    def around_creation(original: Function) -> Function:
        def initialise(made: Any, *args: Any, **kwargs: Any) -> None:
            original(made, *args, **kwargs)
            for seen in running():
                if isinstance(made, logging.Logger):
                    _makers[made.name] = seen.name
                else:
                    seen.handlers.append(made)

        return initialise

    _spare_hidden_loggers()
    with ExitStack() as undo:
        undo.callback(patching.wrap(logging.Logger, "setLevel", around_level))
        for kind in (logging.Logger, logging.StreamHandler):
            undo.callback(patching.wrap(kind, "__init__", around_creation))
        yield
    for logger, level in before.items():
        logger.setLevel(level)


@cache
def _spare_hidden_loggers() -> None:
    """`dictConfig` and `fileConfig` disable or reset the loggers that exist."""

    def around(original: Function) -> Function:
        return lambda existing, *rest: original(
            [name for name in existing if not hidden_modules.holds(_makers.get(name, ""))], *rest
        )

    patching.when_imported(
        "logging.config", lambda module: patching.wrap(module, "_handle_existing_loggers", around)
    )
