"""What torchrun has told this process."""

from __future__ import annotations

import ipaddress
import math
from collections.abc import Mapping
from dataclasses import dataclass

from everyrank._core.model.errors import UsageError
from everyrank._core.model.variables import OUR_RUNS, RANK_VARIABLES

SECRET = "EVERYRANK_SECRET"
JOIN_SECONDS = "EVERYRANK_JOIN_SECONDS"

_SHORTEST_SECRET = 16
_MAKE_ONE = (
    'Make one with `python -c "import secrets; print(secrets.token_hex())"`, '
    "and export the same value on every node."
)


def under_torchrun(environment: Mapping[str, str]) -> bool:
    return not environment.get("TORCHELASTIC_RUN_ID", OUR_RUNS).startswith(OUR_RUNS)


def is_launchers(name: str) -> bool:
    """Whether a variable is about the launch, and so no business of the tests."""
    return name in RANK_VARIABLES or name.startswith("TORCHELASTIC_") or name == SECRET


@dataclass(frozen=True, repr=False)
class Launch:
    rank: int
    processes: int
    node: int
    nodes: int
    local_rank: int
    """0 in every process under torchrun's --virtual-local-rank."""
    local_processes: int
    store: tuple[str, int]
    store_is_served: bool
    secret: bytes
    """Empty only on a single node, where nobody sends code."""
    join_seconds: float

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Launch:
        def number(name: str, least: int = 0) -> int:
            if not environment.get(name, "").isdecimal() or int(environment[name]) < least:
                raise UsageError(
                    f"TORCHELASTIC_RUN_ID says that torchrun started pytest, but {name} is "
                    f"{environment.get(name)!r}. Pass all of torchrun's variables on, or unset that one."
                )
            return int(environment[name])

        nodes = number("GROUP_WORLD_SIZE")
        return cls(
            rank=number("RANK"),
            processes=number("WORLD_SIZE"),
            node=number("GROUP_RANK"),
            nodes=nodes,
            local_rank=number("LOCAL_RANK"),
            local_processes=number("LOCAL_WORLD_SIZE", least=1),
            store=(environment.get("MASTER_ADDR", "localhost"), number("MASTER_PORT")),
            store_is_served=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            secret=_secret(environment.get(SECRET, "")) if nodes > 1 else b"",
            join_seconds=_seconds(environment.get(JOIN_SECONDS) or "300"),
        )

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def speaks_for_node(self) -> bool:
        """True in one process of each node, the leader among them, since a node's ranks are consecutive."""
        return self.rank % self.local_processes == 0

    @property
    def serves(self) -> bool:
        """Whether this process starts its node's ranks for the leader."""
        return self.node > 0 and self.speaks_for_node

    @property
    def loopback(self) -> str | None:
        """Where the leader is if no other machine takes part."""
        host = self.store[0]
        if self.nodes == 1 or host == "localhost":
            return "127.0.0.1"
        try:
            return host if ipaddress.ip_address(host).is_loopback else None
        except ValueError:
            return None


def _secret(given: str) -> bytes:
    if not given:
        raise UsageError(
            f"Under torchrun with several nodes, {SECRET} must be set: the nodes run the code that node 0 "
            f"sends, and know it by this secret. {_MAKE_ONE}"
        )
    if len(given) < _SHORTEST_SECRET:
        raise UsageError(f"{SECRET} must have at least {_SHORTEST_SECRET} characters. {_MAKE_ONE}")
    return given.encode("utf-8", "surrogateescape")


def _seconds(given: str) -> float:
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e6:
        raise UsageError(f"{JOIN_SECONDS} must be a positive number of seconds, such as 600, not {given!r}.")
    return seconds
