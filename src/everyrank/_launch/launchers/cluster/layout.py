"""Which ranks of a world each node gets, what they are told, and what a node has for them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import psutil

from everyrank._core.model.spec import WorldSpec, derive_seed
from everyrank._core.model.variables import rank_variables
from everyrank._rank.platform import needs

# NCCL finds a network by itself, and may know a faster one.
_INTERFACES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


def network(address: str) -> dict[str, str]:
    """Points gloo at the interface with this address. It would offer whatever the machine's name means."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return {name: os.environ.get(name, interface) for name in _INTERFACES}
    return {}


def part(spec: WorldSpec, node: int, ranks: range) -> WorldSpec:
    """The world as this node's launcher and devices see it."""
    # A launcher gives out hash seeds by the ranks' places in its own part, which are the same on every node.
    seed = derive_seed(spec.seed, "node", node) if node and spec.hash_seeds > 1 else spec.seed
    return replace(spec, size=len(ranks), nodes=1, seed=seed)


def devices(spec: WorldSpec) -> int:
    return needs.device_count(spec)


def missing(spec: WorldSpec) -> str | None:
    return needs.missing(spec)


def assign_ranks(spec: WorldSpec, capacities: Sequence[int]) -> list[range]:
    """Each node's ranks: as even as its room allows, on as many nodes as possible. The world must fit."""
    if 1 < spec.nodes <= len(capacities) and min(capacities[: spec.nodes]) >= spec.local_size:
        capacities = [spec.local_size if node < spec.nodes else 0 for node in range(len(capacities))]
    slots = sorted(
        (turn, node) for node, capacity in enumerate(capacities) for turn in range(min(capacity, spec.size))
    )
    counts = [0] * len(capacities)
    for _, node in slots[: spec.size]:
        counts[node] += 1
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def variables(
    spec: WorldSpec, shares: Sequence[range], store: tuple[str, int], run_id: str
) -> list[dict[str, str]]:
    """Each rank's. They tell the truth about the nodes, unless the test has asked for a number of them."""
    told = [rank_variables(rank, spec.size, spec.local_size, store, run_id) for rank in range(spec.size)]
    used = [ranks for ranks in shares if ranks] if spec.nodes == 1 else []
    for node, ranks in enumerate(used):
        for local_rank, rank in enumerate(ranks):
            told[rank] |= {
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(len(ranks)),
                "GROUP_RANK": str(node),
                "GROUP_WORLD_SIZE": str(len(used)),
            }
    return told
