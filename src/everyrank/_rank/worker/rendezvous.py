"""Lets `init_process_group()` work in a rank any number of times, with our address or another."""

from __future__ import annotations

import os
from collections import Counter
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from everyrank._core.compat import name_lookups, torch_groups
from everyrank._core.system import patching

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def direct_to(host: str, port: int, rendezvous_counts: Counter[int]) -> None:
    """`rendezvous_counts` go by size, so that a smaller world in between puts no rank out of step."""
    name_lookups.stop()
    module, name = torch_groups.store_seam()
    create = getattr(module, name)

    def create_store(
        hostname: str, asked_port: int, rank: int, size: int, timeout: timedelta, *more: Any, **named: Any
    ) -> Any:
        if asked_port == port:
            # A key left by an earlier group would send gloo to a port that is closed by now.
            rendezvous_counts[size] += 1
            client = dist.TCPStore(host, port, is_master=False, timeout=timeout, use_libuv=False)
            return dist.PrefixStore(f"everyrank/{size}/{rendezvous_counts[size]}", client)
        # The variable tells torch that somebody else serves the address, which holds for ours alone.
        served = os.environ.pop(_AGENT_STORE, None)
        try:
            return create(hostname, asked_port, rank, size, timeout, *more, **named)
        finally:
            if served is not None:
                os.environ[_AGENT_STORE] = served

    patching.replace(module, name, create_store)
