"""What an import can depend on. A function that takes a `Situation` is a `Condition` once it has the rest."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from stat import S_ISDIR

from everyrank._core.system.hidden_modules import Situation
from everyrank._core.system.import_log import in_group

# Reads by C code cannot be seen, so these count as read by each as it loads.
_MATHS = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_")
NATIVE = {
    "numpy": (*_MATHS, "NPY_"),
    "torch": (*_MATHS, "ONEDNN_", "DNNL_", "TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_"),
}
# Read when a group is made, or by Python code, whose reads we see.
_READ_LATER = (
    *("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_MP_", "TORCH_DIST_INIT_BARRIER"),
    *("PYTORCH_TEST_", "PYTORCH_NVML_"),
)
# What differs between any two tests, or is read again at each use.
IMMATERIAL = ("PYTEST_CURRENT_TEST", "PYTORCH_NVML_BASED_CUDA_CHECK", "TORCHINDUCTOR_CACHE_DIR")

LOOKS_AT_GROUP = "{} looks at the process group as it is imported"

Environment = Mapping[str, str]


def process_environment() -> dict[str, str]:
    """The C library's, which is what a child gets even where `os.environ` has been replaced or bypassed."""
    block = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    # In one call, so that no other Python thread can move the block meanwhile.
    entries = list(itertools.takewhile(bool, map(block.__getitem__, itertools.count()) if block else ()))
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def changed(then: Environment, now: Environment) -> list[str]:
    return sorted({name for name, _ in then.items() ^ now.items()}.difference(IMMATERIAL))


def read_natively(name: str, modules: Iterable[str] = NATIVE) -> bool:
    return any(name.startswith(NATIVE[module]) for module in modules) and not name.startswith(_READ_LATER)


def reason(module: str, what: str) -> str:
    return f"{what} changed, which {module} reads as it is imported"


def variables(
    module: str, unset: set[str], others: Mapping[str, set[str | None]], now: Situation
) -> str | None:
    """`others` has the values that make no difference."""
    wrong = unset & now.environment.keys()
    wrong.update(name for name, alike in others.items() if now.environment.get(name) not in alike)
    return reason(module, min(wrong)) if wrong else None


def native_variables(module: str, then: Environment, _: Situation) -> str | None:
    now = process_environment()
    for name in (name for name in changed(then, now) if read_natively(name, [module])):
        # A fork can set the number of threads, but cannot find out what the default would have been.
        if name != "OMP_NUM_THREADS" or not now.get(name, "").isdecimal():
            return f"{name} changed, which {module} may read as it is imported"
    return None


def copied_variables(module: str, files: Collection[str], then: Environment, now: Situation) -> str | None:
    """The use of a copy cannot be watched. It may concern a name whose first word the code spells."""
    for name in changed(then, now.environment):
        word = name.partition("_")[0]
        spelled = any(quote + word in source(file) for file in files for quote in "'\"")
        if spelled or word.lower() == module.partition(".")[0]:
            return f"{name} changed, which {module} may read from its copy of the environment"
    return None


@lru_cache
def source(file: str) -> str:
    return Path(file).read_text("latin-1") if file.endswith(".py") and os.path.isfile(file) else ""


def answer(ask: Callable[[str], object], path: str) -> object:
    with suppress(OSError, ValueError):
        return ask(path)
    return None


def stamp(path: str) -> object:
    status = os.stat(path)
    return S_ISDIR(status.st_mode) or (status.st_ino, status.st_ctime_ns, status.st_size)


def listing(path: str) -> set[str]:
    return set(os.listdir(path)) - {"__pycache__"}


def file(module: str, ask: Callable[[str], object], path: str, then: object, _: Situation) -> str | None:
    return None if answer(ask, path) == then else reason(module, path)


def directory(module: str, then: str, _: Situation) -> str | None:
    same = answer(os.path.abspath, "") == then
    return None if same else reason(module, "the working directory")


def arguments(module: str, then: tuple[str, ...], _: Situation) -> str | None:
    return None if tuple(sys.argv) == then else reason(module, "sys.argv")


def no_group(module: str, _: Situation) -> str | None:
    return LOOKS_AT_GROUP.format(module) if in_group() else None


_WRITTEN_ANEW = {"_remote_module_non_scriptable"}
"""Older torch writes the same module to a temporary folder in each process."""


def places(
    found: Mapping[str, str | None], path: tuple[str, ...], lenders: Mapping[str, str], now: Situation
) -> str | None:
    """`found` has the file, if any, that each top-level name led to when sys.path was `path`.

    `lenders` has the folders that outer imports had added, which a fork adds only after this one.
    """
    lent = [folder for folder, lender in lenders.items() if now.brings(lender)]
    for name in (found.keys() & now.unsettled_names(path)) - _WRITTEN_ANEW:
        search = [*(one for one in lent if one == path[0]), *sys.path, *lent]
        origin = getattr(PathFinder.find_spec(name, search), "origin", None)
        if origin != found[name]:
            return f"{origin} hides the preloaded {name}" if origin else f"{name} is not on the import path"
    return None
