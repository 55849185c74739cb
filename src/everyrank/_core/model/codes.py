"""The stable name and the grade of each kind of finding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

CODES: Mapping[str, Literal["error", "warning", "advice"]] = {
    "collective-mismatch": "error",
    "argument-mismatch": "error",
    "group-mismatch": "error",
    "peer-finished": "error",
    "deadlock": "error",
    "stream-race": "error",
    "freed-in-use": "error",
    "unfinished-copy": "error",
    "foreign-device": "warning",
    "group-out-of-step": "warning",
    "shape-differs": "warning",
    "written-in-flight": "warning",
    "never-awaited": "warning",
    "strided-tensor": "warning",
    "replicas-drift": "advice",
    "same-batches": "advice",
    "shards-overlap": "advice",
    "rows-left-out": "advice",
    "shuffle-repeats": "advice",
    "split-differs": "advice",
    "same-randomness": "advice",
    "inputs-differ": "advice",
    "file-race": "advice",
    "file-on-other-node": "advice",
    "folder-by-clock": "advice",
    "unused-parameters": "advice",
    "reduced-too-often": "advice",
    "not-finite": "advice",
    "checkpoint-key-differs": "advice",
    "tags-ignored": "advice",
    "uninitialised": "advice",
    "nothing-distributed": "advice",
    "not-observed": "advice",
}
ABOUT_NAMES = (
    "replicas-drift",
    "unused-parameters",
    "file-race",
    "file-on-other-node",
    "folder-by-clock",
    "checkpoint-key-differs",
)
"""These concern parameters, files or keys, and can be ignored for some of them alone, as ``code:pattern``."""
