"""Records a rank's collectives, sends, waits and groups for the checker."""

from __future__ import annotations

import socket


def install() -> str | None:
    return None


def start(stream: socket.socket | None, rank: int) -> None:
    pass


def finish() -> None:
    pass


def clean() -> bool:
    return False
