"""Keeps torch from asking DNS for the name of each store's address.

It asks twice for every connection, only to word its log, and the hosts file has no line for loopback in the
form that it asks about. One lost answer stalls a test for 5 s.
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import socket
from contextlib import ExitStack

_LOOPBACK = "127.0.0.1"


class _Resolver(ctypes.Structure):
    """The start of glibc's `_res`, of which each thread has its own."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int))


@functools.cache
def stop() -> None:
    """Makes one lookup fail. From torch 2.9 on there is then no other, in this process or its forks."""
    import torch
    import torch.distributed as dist

    if torch.__version__ < "2.9" or not dist.is_available() or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc["__res_init"]()
    resolver = ctypes.CFUNCTYPE(ctypes.POINTER(_Resolver))(("__res_state", libc))().contents
    with ExitStack() as undo, socket.create_server((_LOOPBACK, 0)) as listener, open(os.devnull, "w") as null:
        undo.callback(setattr, resolver, "retry", resolver.retry)
        resolver.retry = 0
        # torch warns of the failure.
        undo.callback(os.close, stderr := os.dup(2))
        undo.callback(os.dup2, stderr, 2)
        os.dup2(null.fileno(), 2)
        dist.TCPStore(
            _LOOPBACK,
            listener.getsockname()[1],
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,
        )
