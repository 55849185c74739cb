"""Gives a rank the process-wide state that one started by torchrun would have."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Mapping

from everyrank._core.system import hidden_modules

# Modules that read the rank as they are imported: the variable that each keeps on `rank_zero_only`.
KEEPS_RANK = {
    "lightning_utilities.core.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
REPAIRED_READERS = (
    "lightning.fabric.utilities.rank_zero",
    "lightning_fabric.utilities.rank_zero",
    "torchmetrics.utilities.prints",
)


def change_environment(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    for name in old.keys() - new.keys():
        os.environ.pop(name, None)
    for name, value in new.items():
        if old.get(name) != value:
            os.environ[name] = value


def repair_frameworks() -> None:
    for name, variable in KEEPS_RANK.items():
        if name in sys.modules:
            sys.modules[name].rank_zero_only.rank = int(
                os.environ.get(variable) or os.environ.get("LOCAL_RANK") or 0
            )


def set_threads() -> None:
    """OpenMP read its variable when the fork server imported torch."""
    import torch

    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if wanted.isdigit() and 0 < int(wanted) != torch.get_num_threads():
        torch.set_num_threads(int(wanted))


def set_debug_level() -> None:
    """torch read this variable too as the fork server imported it."""
    import torch.distributed as dist

    if "TORCH_DISTRIBUTED_DEBUG" in os.environ:
        dist.set_debug_level_from_env()


def unseed_generators() -> None:
    """All forks of a server would draw the same numbers. `random` sees to that itself."""
    if torch := hidden_modules.peek("torch"):
        torch.default_generator.seed()
    if numpy := hidden_modules.peek("numpy.random"):
        numpy.seed()


def seed_generators(seed: int) -> None:
    import torch

    from everyrank._core.compat import torch_tensors

    random.seed(seed)
    if not torch_tensors.built_for_an_accelerator():
        # torch.manual_seed formats a stack trace for each absent accelerator, which takes milliseconds.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
