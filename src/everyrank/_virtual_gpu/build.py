"""Compiles the native part against the installed torch, once, into the user's cache."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from everyrank._core.model.errors import UsageError
from everyrank._virtual_gpu import cache

_SOURCES = Path(__file__).with_name("csrc")
_COMPILE = (
    *("-std=c++20", "-O1", "-fPIC", "-w", "-DNDEBUG", "-DUSE_DISTRIBUTED"),
    # Most of the time goes into reading torch's headers, and into collecting garbage while doing so.
    *("-DAT_PER_OPERATOR_HEADERS", "--param=ggc-min-heapsize=2097152"),
)
_NARROW_HEADERS = _SOURCES / "narrow"
# The loader hands this library to whoever asks for NVIDIA's driver, so nothing can reach a real GPU.
_LINK = ("-shared", "-Wl,-soname,libcuda.so.1", "-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl", "-pthread")


def key() -> str:
    """The same on every machine that would build the same library."""
    return str(_targets()[1].relative_to(cache.root()))


def ensure_built(tell: Callable[[str], object] = lambda line: None) -> Path:
    """The library's path. `tell` gets a line of progress for each slow step, and none if it is cached."""
    objects, library = _targets()
    if cache.is_whole(library):
        return library
    with cache.locked(
        library.parent, lambda: tell("waiting for another process that is building the virtual GPUs")
    ):
        try:
            if not cache.is_whole(library):
                _build(objects, library, tell)
        except cache.CompileError as error:
            raise error.explained(
                "The virtual GPUs did not compile. They need C++20 (g++ 10 or later); CXX names the compiler."
            ) from None
        finally:
            # Sources that changed meanwhile, as in an upgrade, were compiled under their old names.
            now, wanted = _targets()
            for stale in {*objects.values(), library} - {*now.values(), wanted}:
                stale.unlink(missing_ok=True)
    return library if library == wanted else ensure_built(tell)


def _targets() -> tuple[dict[Path, Path], Path]:
    """Each source's object file, and the library. Their names change with all that goes into them."""
    if sys.platform != "linux":
        raise UsageError(f"Virtual GPUs need Linux, and this is {sys.platform}.")
    compiler, torch_folder = _compiler(), _torch_folder()
    tools = cache.digest(
        (torch_folder / "version.py").read_bytes(),
        (torch_folder / "lib" / "libtorch_cpu.so").stat().st_size,
        sysconfig.get_config_var("SOABI"),
        compiler,
        # Not its time, which differs between machines that restore one cache.
        os.path.realpath(compiler[0]),
        os.path.getsize(compiler[0]),
        _COMPILE,
        [header.read_bytes() for header in sorted(_NARROW_HEADERS.rglob("*.h*"))],
    )
    folder = cache.root() / "virtual-gpu" / tools
    objects = {
        source: folder / f"{source.stem}-{cache.digest(_with_headers(source))}.o" for source in _units()
    }
    return objects, folder / f"virtual_gpu-{cache.digest([path.name for path in objects.values()], _LINK)}.so"


def _build(objects: dict[Path, Path], library: Path, tell: Callable[[str], object]) -> None:
    import torch

    compiler, torch_folder = _compiler(), _torch_folder()
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise UsageError(
            f"Virtual GPUs are compiled on first use, and Python's headers are not in {python_headers}. "
            "Install them (on Debian and Ubuntu: apt install python3-dev)."
        )
    flags = [*_COMPILE, f"-I{_NARROW_HEADERS}"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
        if value := getattr(torch._C, f"_PYBIND11_{name}", None):
            flags.append(f'-DPYBIND11_{name}="{value}"')
    for headers in (
        torch_folder / "include",
        torch_folder / "include/torch/csrc/api/include",
        python_headers,
    ):
        flags += ["-isystem", str(headers)]
    # conda keeps pybind11, and torch's own headers, among those of the environment.
    for folder in ("include", "include/torch/csrc/api/include"):
        flags += ["-idirafter", os.path.join(sys.base_prefix, folder)]

    missing = {target: [*compiler, *flags, "-c", str(source)] for source, target in objects.items()}
    missing = {target: command for target, command in missing.items() if not cache.is_whole(target)}
    tell(f"building the virtual GPUs for torch {torch.__version__}, once, in {library.parent}")
    cache.make(missing, lambda done: tell(f"compiled {done} of {len(missing)} files"))
    link = [*compiler, *map(str, objects.values()), f"-L{torch_folder / 'lib'}", *_LINK]
    cache.make({library: link})


def _compiler() -> list[str]:
    return cache.compiler("Virtual GPUs", "C++", "CXX", ("c++", "g++", "clang++"), "g++")


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError("Virtual GPUs need torch, which is not installed.")
    return Path(spec.origin).parent


def _units() -> list[Path]:
    """The sources that no other includes."""
    sources = set(_SOURCES.glob("*.cpp"))
    return sorted(sources.difference(*map(_included_by, sources)))


def _with_headers(source: Path) -> list[object]:
    return [source.read_bytes(), *map(_with_headers, _included_by(source))]


def _included_by(source: Path) -> list[Path]:
    names = re.findall(rb'^#include "(.+)"', source.read_bytes(), re.MULTILINE)
    return [source.with_name(name.decode()) for name in names]
