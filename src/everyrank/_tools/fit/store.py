"""Keeps the ranks on our store, and ends a wait there for a rank that does not run."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from everyrank._core.compat import torch_groups
from everyrank._core.system import frames, patching

PATIENCE = 30.0
"""Seconds. The key may be one that a rank which does run is slow to set."""


def use_ours() -> None:
    """The program's own address may be the cluster's, and its store would wait for every rank."""
    port = int(os.environ["MASTER_PORT"])
    patching.wrap(
        *torch_groups.store_seam(),
        lambda plain: lambda host, _, *more, **named: plain(host, port, *more, **named),
    )


def bound_waits(need_all: Callable[[str], NoReturn]) -> None:
    first_asked: dict[object, float] = {}

    def still(state: object, key: str) -> None:
        if time.monotonic() - first_asked.setdefault(state, time.monotonic()) > PATIENCE:
            need_all(
                f"{frames.user_line()} waits in the store for {key!r}, which a rank that did not run may set"
            )

    def is_ours() -> bool:
        return sys._getframe(2).f_code.co_filename.startswith(frames.PACKAGE)

    def waiting(plain: Any) -> Any:
        def wait(store: Any, keys: str | list[str], *more: Any) -> Any:
            for key in [] if is_ours() else [keys] if isinstance(keys, str) else keys:
                while not store.check([key]):
                    still(key, key)
                    time.sleep(0.02)
            return plain(store, keys, *more)

        return wait

    def counting(plain: Any) -> Any:
        def add(store: Any, key: str, amount: int) -> Any:
            count = plain(store, key, amount)
            if not amount:
                still((key, count), key)
            return count

        return add

    for store in torch_groups.store_classes():
        for name, around in (("get", waiting), ("wait", waiting), ("add", counting)):
            patching.wrap(store, name, around)
