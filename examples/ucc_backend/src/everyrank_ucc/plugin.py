"""The row that this package adds to everyrank's table of backends."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext

from everyrank import Backend
from everyrank_ucc import register

# Shared memory only, so a test opens no port. Set these yourself to use a network.
_DEFAULTS = {
    "UCC_TLS": "ucp,self",
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "UCX_ERROR_SIGNALS": "",  # Leaves a crash to Python's fault handler, which knows the test's lines.
}


def _built_in() -> bool:
    import torch.distributed as dist

    return dist.is_ucc_available()


def _probe() -> str | None:
    try:
        _describe()
    except ImportError as error:
        return f"everyrank-ucc does not load, so build it again against this torch and libucc: {error}"
    return None


def _describe() -> str:
    if _built_in():
        return "torch's own backend"
    from everyrank_ucc import _native

    return f"the example package everyrank-ucc, over libucc {_native.version()}"


def _environment() -> AbstractContextManager[dict[str, str]]:
    return nullcontext({name: os.environ.get(name, value) for name, value in _DEFAULTS.items()})


UCC = Backend(
    "ucc",
    # The example takes CPU tensors only. "cuda" is here for torch's own backend.
    devices=("cpu", "cuda"),
    load=register,
    probe=_probe,
    describe=_describe,
    environment=_environment,
    ops=lambda device: None if device == "cpu" or _built_in() else (),
)
