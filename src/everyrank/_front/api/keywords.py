"""`run()`'s keywords, for type checkers. `make reference` writes this from the options."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from everyrank._core.model.faults import Fault


class Keywords(TypedDict, total=False):
    device: str | None
    backend: str | None
    engine: str | None
    timeout: float | None
    init: bool | None
    env: Mapping[str, str | os.PathLike[str]] | None
    nodes: int | None
    share_devices: bool | None
    faults: Fault | Sequence[Fault] | None
    check: str | None
    ignore: str | Sequence[str] | None
    require: bool | None
    trace: str | os.PathLike[str] | None
    seed: int | None
    same_seed: bool | None
    hash_seeds: int | None
    schedule: int | None
    virtual_gpus: int | None
    virtual_gpu_memory: int | str | None
    virtual_gpu_model: str | None
    virtual_gpu_compiler: str | None
    shared_gpus: int | None
