"""Compiles the native part against the installed torch, once, into the user's cache."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from everyrank._core.model.errors import UsageError

CACHE_VARIABLE = "EVERYRANK_CACHE_DIR"

_SOURCES = Path(__file__).with_name("csrc")
_COMPILE = ("-std=c++20", "-O1", "-fPIC", "-w", "-DNDEBUG", "-DUSE_DISTRIBUTED")
# The loader hands this library to whoever asks for NVIDIA's driver, so nothing can reach a real GPU.
_LINK = ("-shared", "-Wl,-soname,libcuda.so.1", "-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl", "-pthread")


def ensure_built(tell: Callable[[str], object] = lambda line: None) -> Path:
    """The library's path. `tell` gets a line of progress for each slow step, and none if it is cached."""
    if sys.platform != "linux":
        raise UsageError(f"Virtual GPUs need Linux, and this is {sys.platform}.")
    compiler, torch_folder = _compiler(), _torch_folder()
    folder = _cache() / _digest(
        (torch_folder / "version.py").read_bytes(),
        (torch_folder / "lib" / "libtorch_cpu.so").stat().st_size,
        sysconfig.get_config_var("SOABI"),
        compiler,
        os.stat(compiler[0]).st_mtime_ns,
        _COMPILE,
    )
    objects = {
        source: folder / f"{source.stem}-{_digest(_with_headers(source))}.o"
        for source in sorted(_SOURCES.glob("*.cpp"))
    }
    library = folder / f"virtual_gpu-{_digest([path.name for path in objects.values()], _LINK)}.so"
    if library.exists():
        return library
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise UsageError(
            f"Virtual GPUs are built in {folder}, which cannot be written ({error.strerror}). "
            f"Set {CACHE_VARIABLE} to a folder that can."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            tell("waiting for another process that is building the virtual GPUs")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _build(compiler, torch_folder, objects, library, tell)
    return library


def _build(
    compiler: list[str],
    torch_folder: Path,
    objects: dict[Path, Path],
    library: Path,
    tell: Callable[[str], object],
) -> None:
    import torch

    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise UsageError(
            f"Virtual GPUs are compiled on first use, and Python's headers are not in {python_headers}. "
            "Install them (on Debian and Ubuntu: apt install python3-dev)."
        )
    flags = [*_COMPILE, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
        if value := getattr(torch._C, f"_PYBIND11_{name}", None):
            flags.append(f'-DPYBIND11_{name}="{value}"')
    for headers in (
        torch_folder / "include",
        torch_folder / "include/torch/csrc/api/include",
        python_headers,
    ):
        flags += ["-isystem", str(headers)]
    # conda keeps pybind11, which a wheel of torch includes, among the environment's headers.
    flags += ["-idirafter", os.path.join(sys.base_prefix, "include")]

    missing = {target: [*compiler, *flags, "-c", str(source)] for source, target in objects.items()}
    missing = {target: command for target, command in missing.items() if not target.exists()}
    tell(f"building the virtual GPUs for torch {torch.__version__}, once, in {library.parent}")
    _make(missing, lambda done: tell(f"compiled {done} of {len(missing)} files"))
    link = [*compiler, *map(str, objects.values()), f"-L{torch_folder / 'lib'}", *_LINK]
    _make({library: link}, lambda done: None)


def _make(commands: dict[Path, list[str]], finished: Callable[[int], object]) -> None:
    """Runs as many at a time as there are cores. A target appears whole or not at all."""
    # Each compiler takes about a gigabyte.
    width = min(len(os.sched_getaffinity(0)), 4)
    waiting = list(commands)
    running: list[tuple[Path, Path, subprocess.Popen[bytes], IO[bytes]]] = []
    with ExitStack() as cleanup:
        for done in range(1, len(commands) + 1):
            while waiting and len(running) < width:
                target = waiting.pop(0)
                partial = target.with_suffix(f".{os.getpid()}.partial")
                cleanup.callback(partial.unlink, missing_ok=True)
                log: IO[bytes] = cleanup.enter_context(tempfile.TemporaryFile())
                process = subprocess.Popen(
                    [*commands[target], "-o", str(partial)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                cleanup.callback(_stop, process)
                running.append((target, partial, process, log))
            target, partial, process, log = running.pop(0)
            if process.wait():
                log.seek(0)
                raise UsageError(_failure(commands[target], log.read().decode(errors="replace")))
            partial.replace(target)
            finished(done)


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def _failure(command: Sequence[str], output: str) -> str:
    lines = output.splitlines()
    errors = [line for line in lines if "error" in line] or lines
    return "\n".join(
        (
            "The virtual GPUs did not compile. They need C++20 (g++ 10 or later); CXX names the compiler.",
            *errors[:10],
            f"The command was: {shlex.join(command)}",
        )
    )


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    for name, *arguments in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [path, *arguments]
    raise UsageError(
        "Virtual GPUs are compiled on first use, and "
        + (f"CXX names {chosen!r}, which was not found." if chosen else "no C++ compiler was found.")
        + " Install one (on Debian and Ubuntu: apt install g++), or name it in CXX."
    )


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError("Virtual GPUs need torch, which is not installed.")
    return Path(spec.origin).parent


def _cache() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).absolute() / "virtual-gpu"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "everyrank" / "virtual-gpu"


def _with_headers(source: Path) -> list[object]:
    text = source.read_bytes()
    headers = re.findall(rb'^#include "(.+)"', text, re.MULTILINE)
    return [text, *(_with_headers(source.with_name(header.decode())) for header in headers)]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
