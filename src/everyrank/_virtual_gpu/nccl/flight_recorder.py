"""The last calls of this process, in the form of torch's Flight Recorder. It has no stacks and no times."""

from __future__ import annotations

import itertools
import json
import os
import pickle
from collections import deque
from typing import Any

from everyrank._virtual_gpu.nccl.plans import TransferPlan

_SIZES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_entries: deque[dict[str, Any]] = deque()
_numbers = itertools.count()


def record(name: str, group: str, sequence_number: int, plan: TransferPlan) -> dict[str, Any]:
    """Returns the entry, whose state the caller keeps up to date."""
    inputs, outputs = plan.reads or plan.writes, plan.writes or plan.reads
    entry = {
        "record_id": next(_numbers),
        "process_group": (str(group), "undefined"),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": sequence_number,
        "is_p2p": name in ("send", "recv"),
        "input_sizes": [list(tensor.shape) for tensor in inputs],
        "output_sizes": [list(tensor.shape) for tensor in outputs],
        "state": "scheduled",
    }
    _entries.append(entry)
    if len(_entries) > int(next(filter(None, map(os.environ.get, _SIZES)), 2000)):
        _entries.popleft()
    return entry


def dump(includeCollectives: bool = True, includeStackTraces: bool = True, onlyActive: bool = False) -> bytes:
    return pickle.dumps(_trace(includeCollectives, onlyActive))


def dump_json(includeCollectives: bool = True, onlyActive: bool = False) -> bytes:
    return json.dumps(_trace(includeCollectives, onlyActive)).encode()


def _trace(with_entries: bool, only_active: bool) -> dict[str, Any]:
    entries = [entry for entry in list(_entries) if not (only_active and entry["state"] == "completed")]
    return {"version": "2.4", **({"entries": entries} if with_entries else {})}
