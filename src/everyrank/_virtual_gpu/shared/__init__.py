"""Shared GPUs: a preloaded library that shows one real card as several. It needs no part of torch."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._core.model.variables import SHARED_GPUS
from everyrank._core.system import start_hook
from everyrank._virtual_gpu import cache

CARD = "EVERYRANK_SHARED_CARD"
"""The card's entry in CUDA_VISIBLE_DEVICES, as the machine knows it."""
LIBRARY = "EVERYRANK_SHARED_LIBRARY"
"""With this the start-up hook mends an LD_PRELOAD that a script has replaced."""
ON_CLUSTER = "EVERYRANK_SHARED_ON_CLUSTER"
"""Lets NCCL use the network, for a world that spans machines."""

_SOURCES = Path(__file__).with_name("csrc")
# Without the optimiser, our dlsym would not end in a jump.
_FLAGS = ("-std=gnu11", "-O2", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-ldl", "-pthread")
_FOR_DRIVER = 120


def ensure_built() -> Path:
    """The library's path. Compiling it takes a second."""
    compiler = cache.compiler("Shared GPUs", "C", "CC", ("cc", "gcc", "clang"), "gcc")
    sources = sorted(_SOURCES.iterdir())
    key = cache.digest(compiler, os.stat(compiler[0]).st_mtime_ns, _FLAGS, *map(Path.read_bytes, sources))
    library = cache.root() / "shared-gpu" / f"shared_gpu-{key}.so"
    if re.search(r"[\s:$]", str(library)):
        raise UsageError(
            f"LD_PRELOAD cannot name a file in {library.parent}. "
            f"Set {cache.CACHE_VARIABLE} to a folder with no space, colon or $ in its path."
        )
    if not cache.is_whole(library):
        with cache.locked(library.parent, lambda: None):
            try:
                cache.make(
                    {library: [*compiler, *(str(path) for path in sources if path.suffix == ".c"), *_FLAGS]}
                )
            except cache.CompileError as error:
                raise error.explained(
                    "The shared GPUs did not compile. They need glibc; CC names the compiler."
                ) from None
    return library


def preloading(library: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` for the library to be loaded. Alone, that changes nothing for a process."""
    others = [
        entry for entry in environ.get("LD_PRELOAD", "").replace(":", " ").split() if entry != str(library)
    ]
    return {"LD_PRELOAD": " ".join([str(library), *others])}


def is_loaded(library: Path) -> bool:
    return str(library.resolve()) in Path("/proc/self/maps").read_text(errors="replace")


def child_environment(library: Path, gpus: int, card: str, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ`, so that each process that is started with it has these GPUs."""
    ours = {SHARED_GPUS: str(gpus), CARD: card, LIBRARY: str(library)}
    return ours | preloading(library, environ) | start_hook.variables(environ)


def ask_driver(card: str | None = None) -> dict[str, Any]:
    """The `count` of visible cards, or what `card.py` says of one. This process stays fit to fork."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("card.py"))]
    environment = dict(os.environ)
    if card is not None:
        command.append("describe")
        environment |= {"CUDA_VISIBLE_DEVICES": card, SHARED_GPUS: ""}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_FOR_DRIVER)
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"NVIDIA's driver gave no answer in {_FOR_DRIVER} s. Does nvidia-smi work?"
        ) from None
    if done.returncode:
        why = done.stderr.strip() or "the driver crashed"
        raise UsageError(
            f"Shared GPUs need an NVIDIA card that is free to use, and {why}. Virtual GPUs need none."
        )
    return dict(json.loads(done.stdout))
