"""Makes groups on the in-memory backend, and tells the checker of them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from everyrank._launch.engines.thread.exchange import CallPart, Exchange
from everyrank._launch.engines.thread.memory_backend import MemoryGroup
from everyrank._launch.engines.thread.memory_operators import Request
from everyrank._launch.engines.thread.world import RankThread, here
from everyrank._rules.checker.calls import PATIENCE, UNCHECKED, Call, Group, Site


def make_group(
    make: Callable[..., Any],
    size: int,
    place: int | None,
    members: list[int],
    backend: str,
    store: Any,
    name: str,
    *more: Any,
    **named: Any,
) -> Any:
    made = group, _ = make(size, place, members, backend, store, name, *more, **named)
    rank, ours = here.rank, isinstance(group, MemoryGroup)
    if rank is None or (ours and group.exchange is not None):
        return made
    world = rank.world
    if not members:
        rank.default_group = _default_group_key(rank, store, size) if ours else None
        if ours and size == len(world.ranks):
            epoch = world.epochs.setdefault(rank.default_group, len(world.epochs))
            world.matcher.joined(rank.rank, epoch, group.place.rank, size)
    key = rank.default_group, name, tuple(members)
    if key not in world.exchanges:
        epoch = world.epochs.get(rank.default_group, UNCHECKED)
        world.exchanges[key] = Exchange(Group(epoch, name, key[2] or tuple(range(size)), "gloo", not members))
    exchange = world.exchanges[key]
    if ours:
        group.exchange = exchange
        rank.alive.append(group)
    if members:
        _wait_for_members(rank, exchange, place if ours else None, named.get("timeout"))
    elif ours and store is not world.stores.get("own"):
        _wait_for_members(rank, exchange, place, named.get("timeout"))
    return made


def for_meshes(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """DeviceMesh has every rank call `new_group` for every group: 98,304 calls on a mesh of 8x8x8.

    Where torch has already accepted the same call from another rank, an outsider only counts the group.
    """
    outsider = dist.GroupMember.NON_GROUP_MEMBER

    def quick(ranks: Any = None, *arguments: Any, group_desc: str | None = None, **options: Any) -> Any:
        __tracebackhide__ = True
        rank = here.rank
        plain = ranks and not arguments and not any(options.values())
        if rank is None or not plain or not _count_as_outsider(rank, tuple(ranks), group_desc):
            return new_group(ranks, *arguments, group_desc=group_desc, **options)
        return outsider

    return quick


def _count_as_outsider(rank: RankThread, members: tuple[int, ...], axis: str | None) -> bool:
    world, tables = rank.world, rank.tables
    exchange = world.exchanges.get((rank.default_group, str(tables["group_count"]), members))
    if exchange is None:
        return False
    # DeviceMesh builds the description anew for each axis, so the same object means the same loop.
    if axis is None or axis is not rank.mesh_axis[0]:
        if tables["default_pg"] is None or "TORCH_DIST_INIT_BARRIER" in os.environ:
            return False
        rank.mesh_axis = axis, tables["default_pg"].rank(), world.sites.here()[0]
    _, number, site = rank.mesh_axis
    if number in members:
        return False
    tables["group_count"] += 1
    world.matcher.completed(rank.rank, rank.issue(_creation(exchange, site, math.inf)))
    rank.raise_if_due()
    return True


def _creation(exchange: Exchange, site: Site, seconds: float) -> Call:
    """Shared where it can be: the checker keeps each rank's until all have made it."""
    call = exchange.creation
    if call is None or call.site != site or call.timeout != seconds:
        call = exchange.creation = Call("new_group", exchange.group, site, timeout=seconds)
    return call


def _default_group_key(rank: RankThread, store: Any, size: int) -> Hashable:
    """Ranks belong to one default group if they meet in one store, and each time that they do so."""
    if store is rank.world.stores.get("own"):
        return "own"
    founder = store.compare_set("everyrank/founder", "", f"{rank.rank}/{len(rank.alive)}")
    return bytes(founder), (store.add("everyrank/joined", 1) - 1) // size


def _wait_for_members(
    rank: RankThread, exchange: Exchange, place: int | None, timeout: timedelta | None
) -> None:
    """The members wait for each other, as they do while gloo connects them."""
    world = rank.world
    rank.raise_if_due()
    seconds = timeout.total_seconds() if timeout and timeout.total_seconds() < PATIENCE else math.inf
    call = _creation(exchange, world.sites.here()[0], seconds)
    number = -1 if exchange.group.default else rank.issue(call)
    if place is not None:
        part = CallPart(rank, place, Request(), call)
        if match := exchange.post(part, None):
            for each in match.parts:
                if each.owner.waiting:
                    world.scheduler.wake(each.owner)
            world.scheduler.give_way(rank)
        if not rank.wait_until(lambda: part.match is not None, [number], seconds):
            world.matcher.broke(rank.rank, [number])
            raise dist.DistStoreError(
                f"Timed out after {seconds:g} s, waiting for the group's other members."
            )
    world.matcher.completed(rank.rank, number)
    rank.raise_if_due()
