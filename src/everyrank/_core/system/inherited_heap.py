"""Keeps what a fork inherits from its server cheap, and out of the way of a test that looks for leaks."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from everyrank._core.system.environment_reads import is_installed, namespace

new_objects, collect_new = gc.get_objects, gc.collect
"""For our own searches, which leave the inherited objects frozen."""
_freeze, _unfreeze = gc.freeze, gc.unfreeze
_OF_ALL_OBJECTS = ("collect", "get_objects", "get_referrers", "freeze", "unfreeze", "get_freeze_count")
_PLUGS = (1 << 16, 1 << 12)
"""Both are below the size from which malloc maps memory instead."""
_is_frozen = False


class _HeapInfo(ctypes.Structure):
    """glibc's `mallinfo`."""

    _fields_ = (("_", ctypes.c_int * 8), ("free", ctypes.c_uint), ("top", ctypes.c_int))


@cache
def thaw_on_request() -> None:
    """Call it before a server's imports, which may keep one of these functions."""
    namespaces = [namespace(module) for module in list(sys.modules.values())]
    for name in _OF_ALL_OBJECTS:
        original = getattr(gc, name)
        thawing = _thawing(original)
        # Those of `gc` itself, and of the modules that took the function from it.
        for names in (names for names in namespaces if names.get(name) is original):
            names[name] = thawing


def _thawing(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def thawing(*arguments: Any, **named: Any) -> Any:
        global _is_frozen
        # A library collects to free memory, as Accelerate does in every run. Thawing would cost it 0.5 s.
        if _is_frozen and not (function is collect_new and is_installed(sys._getframe(1).f_code.co_filename)):
            _is_frozen = False
            _unfreeze()
        return function(*arguments, **named)

    return thawing


def prepare_for_forks() -> None:
    global _is_frozen
    # The collector would otherwise touch, and so copy, every inherited object in every fork.
    _freeze()
    _is_frozen = True
    _plug_holes()


def _plug_holes() -> None:
    """What the imports freed is still resident, so a fork could leak megabytes into it and never grow."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo"):
        return
    libc.mallinfo.restype, libc.sbrk.restype = _HeapInfo, ctypes.c_void_p
    for size in _PLUGS:
        end = libc.sbrk(0)
        for _ in range(libc.mallinfo().free // size):
            libc.malloc(size)
            if libc.sbrk(0) != end:
                break
