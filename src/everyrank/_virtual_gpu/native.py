"""Loads the compiled library. Its functions run with the GIL held, and raise torch's own errors."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import sys
from typing import Any

from everyrank._virtual_gpu import build


@functools.cache
def library() -> ctypes.PyDLL:
    """torch must have been imported, since the library links to it."""
    path = build.ensure_built(lambda line: print(f"everyrank: {line}", file=sys.stderr))
    loaded = ctypes.PyDLL(str(path))
    loaded.everyrank_reset.argtypes = loaded.everyrank_limit_memory.argtypes = (ctypes.c_int, ctypes.c_int64)
    loaded.everyrank_set_stream.argtypes = (ctypes.c_int, ctypes.c_int64)
    loaded.everyrank_resize_storage.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    loaded.everyrank_get_stream.restype = ctypes.c_int64
    loaded.everyrank_generator.restype = ctypes.py_object
    loaded.everyrank_register_pinned.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    loaded.everyrank_begin_capture.argtypes = (ctypes.c_int64, ctypes.c_int)
    loaded.everyrank_begin_capture.restype = ctypes.c_void_p
    return loaded


@functools.cache
def checker() -> Any:
    """The library as a module, which ``csrc/nccl.cpp`` defines."""
    loader = importlib.machinery.ExtensionFileLoader("_order", library()._name)
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
