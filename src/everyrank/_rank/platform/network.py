"""Keeps the backends' own sockets on this machine."""

from __future__ import annotations

import os
import sys

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
_INTERFACES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def loopback_defaults() -> dict[str, str]:
    """The interface for each backend: the user's choice, else loopback."""
    return {name: os.environ.get(name, _LOOPBACK) for name in _INTERFACES} if _LOOPBACK else {}
