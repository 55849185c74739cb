"""``ProcessGroupNCCL.Options``. Those that tune NCCL are kept, and change nothing."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

DEFAULT_TIMEOUT = timedelta(minutes=10)
_UNSET = -(1 << 31)


@dataclass(slots=True)
class NCCLConfig:
    blocking: int = _UNSET
    cga_cluster_size: int = _UNSET
    min_ctas: int = _UNSET
    max_ctas: int = _UNSET
    net_name: str | None = None
    comm_name: str | None = None
    split_share: int = _UNSET
    traffic_class: int = _UNSET
    collnet_enable: int = _UNSET
    cta_policy: int = _UNSET
    nvls_ctas: int = _UNSET


class Options(torch._C._distributed_c10d.Backend.Options):
    def __init__(self, is_high_priority_stream: bool = False):
        super().__init__("nccl", DEFAULT_TIMEOUT)
        self.is_high_priority_stream = is_high_priority_stream
        self.config = NCCLConfig()
        self.split_from: Any = None
        self.split_color = 0
        self.global_ranks_in_group = []
        self.group_name: Any = ""

    def __copy__(self) -> Options:
        other = Options()
        vars(other).update(vars(self), config=copy.copy(self.config))
        other._timeout, other.group_name = self._timeout, self.group_name
        other.global_ranks_in_group = list(self.global_ranks_in_group)
        return other

    def __deepcopy__(self, memo: object) -> Options:
        return self.__copy__()
