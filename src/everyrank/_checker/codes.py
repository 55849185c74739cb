"""The stable name and the grade of each kind of finding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

CODES: Mapping[str, Literal["error", "warning"]] = {
    "collective-mismatch": "error",
    "argument-mismatch": "error",
    "group-mismatch": "error",
    "peer-finished": "error",
    "deadlock": "error",
    "group-out-of-step": "warning",
    "shape-differs": "warning",
    "written-in-flight": "warning",
    "never-awaited": "warning",
    "strided-tensor": "warning",
}
