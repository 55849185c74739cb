"""NVIDIA's tools for managing GPUs, ``nvidia-smi`` and NVML. They list all of a node's, and need no torch."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Mapping

DRIVER_VERSION = "580.65.06"
"""The first that runs CUDA 13, and so every build of torch."""
CUDA_VERSION = (13, 0)

_PROGRAMS = os.path.join(os.path.dirname(__file__), "bin")
_PYTHON = "EVERYRANK_VIRTUAL_PYTHON"


def identity(index: int) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, f"everyrank virtual GPU {index}")


def bus_id(index: int) -> str:
    return f"00000000:{index:02X}:00.0"


def variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ`, so that its ``nvidia-smi`` is ours."""
    others = [entry for entry in os.get_exec_path(environ) if entry != _PROGRAMS]
    # A descendant may be a Python in which everyrank is not installed.
    return {"PATH": os.pathsep.join([_PROGRAMS, *others]), _PYTHON: environ.get(_PYTHON, sys.executable)}
