"""The log that `--ranks-debug` or EVERYRANK_DEBUG turns on. Write to it with `log.debug("...%s", value)`."""

from __future__ import annotations

import logging
import os

from everyrank._core.model.variables import DEBUG


class _DebugLogger(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        # A project's `logging.disable()` is meant for its own logs.
        return bool(self.handlers)


# Not from getLogger(): outside logging's tree, neither the user's handlers nor caplog can see it.
log = _DebugLogger("everyrank")


def enable() -> None:
    """Writes to what is stderr now, which keeps the log out of the output that pytest captures later."""
    # The wrapper does not own the descriptor, which stays open until the process ends.
    handler = logging.StreamHandler(open(os.dup(2), "w", errors="backslashreplace", closefd=False))  # noqa: SIM115
    handler.setFormatter(
        logging.Formatter("everyrank %(asctime)s.%(msecs)03d [%(process)d] %(message)s", "%H:%M:%S")
    )
    log.handlers = [handler]


if os.environ.get(DEBUG, "") not in ("", "0"):
    enable()
if hasattr(os, "register_at_fork"):
    # A forked rank may close the descriptor and reuse its number. The supervisor logs what ranks do.
    os.register_at_fork(after_in_child=lambda: log.handlers.clear())
